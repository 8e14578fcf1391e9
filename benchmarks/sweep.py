"""Looks for slow corners: every op against its eager twin, on seeded random cases."""

import argparse
import math
import random
from collections.abc import Callable
from itertools import pairwise
from statistics import geometric_mean

import cases
import torch
from harness import Case, Result, hardware, markdown, measure
from tqdm import trange

LARGE = 100_000  # elements, from which Python's overhead should no longer decide


class Draw(random.Random):
    def size(self, low: float, high: float) -> int:
        return max(1, round(math.exp(self.uniform(math.log(low), math.log(max(low, high))))))

    def dtype(self) -> torch.dtype:
        return self.choice([torch.float32] * 3 + [torch.float64, torch.bfloat16, torch.float16])

    def scores(self, most: float) -> tuple[int, ...]:
        elements = self.size(100, most)
        classes = self.choice([2, self.size(2, 50), self.size(50, 5000), self.size(1e4, 1e6)])
        if classes < 200 and self.random() < 0.3:
            inner = self.size(2, elements / classes)
            return max(1, elements // classes // inner), classes, inner
        return max(1, elements // classes), classes

    def product(self, most: float, widest: float = 4096) -> tuple[int, int, int]:
        inputs, outputs = self.size(2, 4096), self.size(2, widest)
        return self.size(1, min(1e5, most / inputs / outputs)), inputs, outputs


def draw_case(op: str, draw: Draw, scale: float) -> tuple[Case, int]:
    """A case, and the number of elements in its largest tensor."""
    dtype, where = draw.dtype(), {"device": "cpu", "strided": draw.random() < 0.25}
    # PyTorch emulates half-precision products on many processors, a hundred times slower.
    work = scale * (2e9 if dtype.itemsize > 2 else 2e7)
    if op in ("dense", "head"):
        m, k, n = shape = draw.product(work, 4096 if op == "dense" else 2e4)
        if op == "dense":
            case = cases.dense(shape, dtype, backward=draw.random() < 0.7, **where)
        else:
            case = cases.head(shape, dtype, draw.choice(["", "", "none", "half ignored"]), **where)
        return case, max(m * k, k * n, m * n)
    if op == "network":
        widths = [draw.size(2, 1500) for _ in range(draw.randint(3, 5))]
        weights = [a * b for a, b in pairwise(widths)]
        batch = draw.size(1, min(2e4, work / sum(weights)))
        case = cases.network(batch, widths, dtype, device="cpu", backward=draw.random() < 0.7)
        return case, max(batch * max(widths), *weights)
    shape = draw.scores(scale * 2e7)
    if op == "loss":
        kind = draw.choice(["", "", "all options", "probabilities"])
        return cases.loss(shape, dtype, kind, **where), math.prod(shape)
    return cases.unary(op, shape, dtype, 1 if op == "softmax" else -1, **where), math.prod(shape)


def summary(op: str, results: list[tuple[Result, int]]) -> list[str]:
    def mean(ours: str, keep: Callable[[int], bool]) -> str:
        ratios = [
            r.speedup(ours, ["eager"]) for r, size in results if keep(size) and ours in r.seconds
        ]
        return f"{geometric_mean(ratios):.2f}x" if ratios else ""

    def worst(keep: Callable[[int], bool]) -> str:
        kept = [(r.speedup(peers=["eager"]), r.case.name) for r, size in results if keep(size)]
        return "{:.2f}x ({})".format(*min(kept)) if kept else ""

    small, large, every = (lambda n: n < LARGE), (lambda n: n >= LARGE), (lambda n: True)
    return [
        *[op, mean("module", every), mean("function", every)],
        *[
            mean("ours compiled", every),
            worst(small).split()[0] if worst(small) else "",
        ],
        *[mean("module", large), worst(large)],
    ]


def main() -> None:
    ops = ["loss", "softmax", "relu", "sigmoid", "squared_error", "dense", "network", "head"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=ops)
    parser.add_argument("--cases", type=int, default=100, help="for each op")
    parser.add_argument("--compile-every", type=int, default=4, help="0 for never")
    parser.add_argument("--scale", type=float, default=1, help="of the largest cases")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show-below", type=float, default=0, help="list large cases this slow")
    args = parser.parse_args()

    print(hardware("cpu"))
    rows = []
    for op in args.ops:
        results = []
        for number in trange(args.cases, desc=op, leave=False, disable=None):
            draw = Draw(f"{op} {args.seed} {number}")
            case, size = draw_case(op, draw, args.scale)
            torch.set_num_threads(draw.choice([1, 2]))
            case.name += f", {torch.get_num_threads()} thr."
            # At these sizes PyTorch's own float16 sums overflow, and its gradients underflow.
            case.is_compared = case.dtype is not torch.float16
            peers = ["module", "function", "eager"]
            if args.compile_every and number % args.compile_every == 0:
                peers.append("ours compiled")
            result = measure(case, peers, "cpu", 0.02, most_rounds=5)
            results.append((result, size))
            if size >= LARGE and result.speedup(peers=["eager"]) < args.show_below:
                print(f"{result.speedup(peers=['eager']):.2f}x: {case.name}", flush=True)
        rows.append(summary(op, results))
    header = ["", "module", "function", "compiled", "worst, small", "mean, large", "worst, large"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
