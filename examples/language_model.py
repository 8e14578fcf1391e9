"""Fine-tunes a causal language model on a text file, on the CPU, without ever holding its logits.

The stock model is trained too, from the same start and in a process of its own, to compare speed
and peak memory.
"""

import argparse
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchnn


def fused_loss(model: Any, tokens: Tensor) -> Tensor:
    head = torchnn.DenseCrossEntropy(
        1, 1, softcap=getattr(model.config, "final_logit_softcapping", None), device="meta"
    )
    # Given the layer and not just its weight, the head calls any adapter or hook that it has.
    head.linear = model.get_output_embeddings()
    hidden = model.get_decoder()(tokens).last_hidden_state
    return head(hidden[:, :-1], tokens[:, 1:])  # each position predicts the next token


def stock_loss(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens).loss


def train(name: str, args: argparse.Namespace) -> str:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text(encoding="utf-8", errors="replace")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < args.length:
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, fewer than --length {args.length}")
    windows = tokens.unfold(0, args.length, 1)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, use_cache=False)
    with torch.no_grad():
        losses = [loss(model, windows[:1, :16]).item() for loss in (fused_loss, stock_loss)]
    if abs(losses[0] - losses[1]) > 1e-3 * losses[1]:
        raise SystemExit(f"{args.model} changes its logits in some way: add that to fused_loss")

    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.train().parameters(), 5e-5, fused=True)
    loss_of, losses, seconds = fused_loss if name == "torchnn" else stock_loss, [], []
    for _ in trange(args.steps, desc=name, unit="step"):
        start = time.perf_counter()
        loss = loss_of(model, windows[torch.randint(len(windows), (args.batch,))])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    if args.save and name == "torchnn":
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    speed = args.batch * args.length / statistics.median(seconds)
    return (
        f"{name:>7}: loss {losses[0]:.3f} to {losses[-1]:.3f}, {speed:,.0f} tokens a second, "
        f"peak memory {peak / 1e6:,.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--save", type=Path, help="a folder for the fine-tuned model")
    args = parser.parse_args()
    if not args.text.is_file():
        parser.error(f"{args.text} is not a file")
    for name in "torchnn", "stock":
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            print(process.submit(train, name, args).result())


if __name__ == "__main__":
    main()
