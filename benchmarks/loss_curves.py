"""Fine-tunes distilgpt2 on the same batches: converted, stock, and stock with another seed.

The text is the Python reference that `help()` shows, in padded paragraphs. To keep the runs short,
the vocabulary is cut down to the tokens that occur in it.
"""

import argparse
from pydoc_data.topics import topics

import torch
import transformers
from harness import hardware, markdown
from torch import Tensor
from tqdm import tqdm
from transformer_steps import DISTILGPT2, load

import torchnn

BATCH, LENGTH, HELD_OUT = 3, 128, 30
RUNS = {"stock": (False, 0), "stock, another seed": (False, 1), "converted": (True, 0)}


def paragraphs() -> tuple[Tensor, Tensor]:
    """Their tokens and attention masks, shuffled."""
    parts = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    prose = sorted(part for part in parts if len(part.split()) >= 25)
    tokenizer = transformers.AutoTokenizer.from_pretrained(DISTILGPT2)
    tokenizer.pad_token = tokenizer.eos_token
    text = tokenizer(
        prose, padding="max_length", truncation=True, max_length=LENGTH, return_tensors="pt"
    )
    order = torch.randperm(len(prose), generator=torch.Generator().manual_seed(0))
    return text.input_ids[order], text.attention_mask[order]


def train(name: str, steps: int) -> tuple[Tensor, float]:
    """Each step's loss, and the loss on held-out paragraphs after the last."""
    (converts, seed), (tokens, mask) = RUNS[name], paragraphs()
    vocabulary, tokens = tokens.unique(return_inverse=True)
    model = load(DISTILGPT2, converts=False)
    table = model.get_input_embeddings().weight
    table.data[: len(vocabulary)] = table.data[vocabulary]
    model.resize_token_embeddings(len(vocabulary))
    model = torchnn.convert(model) if converts else model
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-4, fused=True)

    def loss_of(rows: Tensor) -> Tensor:
        labels = tokens[rows].masked_fill(mask[rows] == 0, -100)
        return model(tokens[rows], attention_mask=mask[rows], labels=labels).loss

    torch.manual_seed(seed)
    rows, losses = HELD_OUT + torch.arange(steps * BATCH) % (len(tokens) - HELD_OUT), []
    for batch in tqdm(rows.split(BATCH), desc=name, leave=False, disable=None):
        optimizer.zero_grad()
        (loss := loss_of(batch)).backward()
        optimizer.step()
        losses.append(loss.detach())
    model.eval()
    with torch.no_grad():
        return torch.stack(losses), loss_of(torch.arange(HELD_OUT)).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    steps = parser.parse_args().steps
    results = {name: train(name, steps) for name in RUNS}
    rows = [
        [name]
        + [f"{quarter.mean():.3f}" for quarter in losses.chunk(4)]
        + [f"{held_out:.3f}", f"{(losses - results['stock'][0]).square().mean().sqrt():.3f}"]
        for name, (losses, held_out) in results.items()
    ]
    header = ["", "first quarter", "second", "third", "last", "held out", "RMS distance from stock"]
    print(hardware("cpu"), markdown(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
