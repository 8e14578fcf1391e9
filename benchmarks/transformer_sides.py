"""A transformer's training step, with each side in a process of its own (Linux only).

"library" is the converted model with its large products left to torch, as on Arm.
"""

import argparse
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from harness import hardware, markdown
from limits import product_peak
from transformer_steps import DISTILBERT, WEIGHTS, flops_of, shape_of, short, training

import torchnn
from torchnn.core import product

SIDES = "module", "library", "eager", "compiled"
DISCARDED_STEPS = 3  # which grow the heap


def length_of(name: str, args: argparse.Namespace) -> int:
    return min(args.length, 512) if name == DISTILBERT else args.length  # it has no more positions


def measure(name: str, side: str, args: argparse.Namespace) -> tuple[float, float]:
    """The median step's seconds and page faults."""
    if not args.default_allocator:
        torchnn.keep_memory()
    if side == "library":
        product.set_limits(product.limits | {args.dtype: product.SMALL_PRODUCT})
    shape, variant = shape_of(name, length_of(name, args)), "half padding" * args.padded
    peer = side.replace("library", "module")
    step = training(name, shape, variant, peer, args.dtype is torch.bfloat16)
    seconds, faults = [], []
    for _ in range(DISCARDED_STEPS + args.steps):
        start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        step()
        seconds.append(time.perf_counter() - start)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    return statistics.median(seconds[DISCARDED_STEPS:]), statistics.median(faults[DISCARDED_STEPS:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only models whose name contains this")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--sides", nargs="+", default=SIDES, choices=SIDES)
    parser.add_argument("--steps", type=int, default=3, help="how many are timed")
    parser.add_argument("--default-allocator", action="store_true", help="no keep_memory()")
    parser.add_argument("--autocast", action="store_true", help="to bfloat16")
    parser.add_argument("--padded", action="store_true", help="about half of each batch")
    args = parser.parse_args()
    args.dtype = torch.bfloat16 if args.autocast else torch.float32

    rows, peak = [], product_peak("cpu", args.dtype)
    for name in filter(lambda name: args.match in name, WEIGHTS):
        length = length_of(name, args)
        label = f"{short(name)}, {length:,} tokens a sequence"
        for side in args.sides:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                seconds, faults = process.submit(measure, name, side, args).result()
            # Padding makes an unknown part of the work needless.
            share = "" if args.padded else f"{flops_of(name, length) / seconds / peak:.0%}"
            rows.append([label, side, f"{seconds:.2f} s", share, f"{faults:,.0f}"])
    header = ["", "side", "step", "of peak", "page faults"]
    print(f"{hardware('cpu')}, peak {peak / 1e9:.0f} GFLOP/s", markdown(header, rows), sep="\n\n")


if __name__ == "__main__":
    main()
