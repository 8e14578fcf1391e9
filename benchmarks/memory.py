"""Peak memory of a training step, beyond its inputs and their gradients. On the CPU, Linux only."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import cases
import torch
from harness import Case, hardware, markdown, peak_memory
from tqdm import tqdm


def memory_cases(device: str) -> list[Case]:
    if device != "cpu":
        return [case for suite in cases.suites(device).values() for case in suite]
    return [
        cases.loss((2048, 50_257), device=device),
        cases.network(1024, (1024, 1024, 1024, 100), device=device),
        cases.network(10_240, (256, 256, 256, 256, 10), device=device),
        *[cases.head(shape, device=device) for shape in cases.HEADS],
        cases.head((81_920, 256, 8000), device=device),
        cases.head((8192, 256, 8000), torch.bfloat16, device=device),
        *[
            make((rows, 256, 50_257), torch.float32, option, device=device)
            for make, option in [(cases.log_probs, "entropy"), (cases.divergence, 0.5)]
            for rows in (1024, 10_240)
        ],
    ]


def peak(number: int, peer: str, device: str) -> str:
    case = memory_cases(device)[number]
    build = case.peers().get(peer)
    # Without native half-precision products the peers would take many minutes.
    if build is None or (device == "cpu" and case.dtype.itemsize == 2 and peer != "module"):
        return ""
    step = build()
    step()  # compiles, and loads what a first call loads
    return f"{peak_memory(step, device) / 1e6:,.1f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument(
        "--peers", nargs="*", default=["eager"], help='also compiled, "chunked 512"'
    )
    parser.add_argument("--match", default="", help="only cases whose name contains this")
    args = parser.parse_args()
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that what is freed leaves the process

    rows = []
    for number, case in enumerate(tqdm(memory_cases(args.device), leave=False, disable=None)):
        if args.match not in case.name:
            continue
        rows.append([case.name])
        for peer in "module", *args.peers:
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                rows[-1].append(process.submit(peak, number, peer, args.device).result())
    print(hardware(args.device), markdown(["", "torchnn", *args.peers], rows), sep="\n\n")


if __name__ == "__main__":
    main()
