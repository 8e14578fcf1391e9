"""Fine-tunes a causal language model on a text file: the ordinary loop, plus `torchnn.convert`.

Run it again with --stock to compare speed and peak memory.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import psutil
import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchnn


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError as error:
        raise SystemExit(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        where = f"byte {error.object[error.start]:#x} at offset {error.start}"
        raise SystemExit(f"{path} is not UTF-8: {where}. Convert it, as with iconv.") from None


def peak_memory() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--save", type=Path, help="a folder for the fine-tuned model")
    parser.add_argument("--stock", action="store_true", help="train without torchnn")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")

    text = read_text(args.text)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < args.length:
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, fewer than --length {args.length}")
    windows = tokens.unfold(0, args.length, 1)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    if not args.stock:
        torchnn.convert(model)  # the one line
        print(torchnn.explain(model))

    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    losses, seconds = [], []
    for _ in trange(args.steps, unit="step"):
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (args.batch,))]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)

    speed = args.batch * args.length / statistics.median(seconds)
    print(
        f"loss {losses[0]:.3f} to {losses[-1]:.3f}, {speed:,.0f} tokens a second, "
        f"peak memory {peak_memory() / 1e6:,.0f} MB"
    )


if __name__ == "__main__":
    main()
