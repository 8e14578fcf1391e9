"""Looks for slow corners: every op against its eager twin, on seeded random cases."""

import argparse
import math
import random
from itertools import pairwise
from statistics import geometric_mean
from typing import NamedTuple

import cases
import torch
from harness import OURS, Case, hardware, markdown, measure
from tqdm import trange

OPS = [
    "loss",
    "softmax",
    "relu",
    "sigmoid",
    "step",
    "squared_error",
    "categorical",
    "dense",
    "network",
    "head",
]
LARGE = 100_000  # elements, from which Python's overhead should no longer decide
SCORES = 512 * 32_000  # the usual size in the suites of run.py, in elements
PRODUCT = 2 * 1024**3  # and in multiply-adds
TENFOLD_EVERY = 50  # such a case takes as long as all the others between


class Draw(random.Random):
    def size(self, low: float, high: float) -> int:
        return max(1, round(math.exp(self.uniform(math.log(low), math.log(max(low, high))))))

    def dtype(self) -> torch.dtype:
        return self.choice([torch.float32] * 3 + [torch.float64, torch.bfloat16, torch.float16])

    def scores(self, elements: int) -> tuple[int, ...]:
        classes = self.choice([2, self.size(2, 50), self.size(50, 5000), self.size(1e4, 1e6)])
        if classes < 200 and self.random() < 0.3:
            inner = self.size(2, elements / classes)
            return max(1, elements // classes // inner), classes, inner
        return max(1, elements // classes), classes


def draw_case(op: str, draw: Draw, is_tenfold: bool) -> tuple[Case, int]:
    """A case, and the number of elements in its largest tensor."""
    where = {"device": "cpu", "layout": draw.choice(["transposed", "sliced"] + [""] * 4)}
    dtype = torch.float32 if is_tenfold else draw.dtype()
    if op not in ("dense", "network", "head"):
        shape = draw.scores(10 * SCORES if is_tenfold else draw.size(100, SCORES))
        if op == "loss":
            kind = draw.choice(["", "", "all options", "probabilities"])
            case = cases.loss(shape, dtype, kind, **where)
        elif op == "categorical":
            case = cases.categorical(shape, dtype, draw.choice(["", "probabilities"]), **where)
        else:
            case = cases.unary(op, shape, dtype, 1 if op == "softmax" else -1, **where)
        return case, math.prod(shape)

    layers, narrowest = draw.randint(2, 4) if op == "network" else 1, 256 if is_tenfold else 2
    widths = [draw.size(narrowest, 1500 if op == "network" else 4096) for _ in range(layers)]
    widths.append(draw.size(narrowest, 2e4 if op == "head" else 4096))
    weights = [a * b for a, b in pairwise(widths)]
    # PyTorch emulates half-precision products on many processors, up to a hundred times slower.
    most = PRODUCT / sum(weights) / (100 if dtype.itemsize == 2 else 1)
    rows = round(10 * most) if is_tenfold else draw.size(1, min(most, SCORES / max(widths)))
    backward = draw.random() < 0.7
    if op == "dense":
        case = cases.dense((rows, *widths), dtype, backward=backward, **where)
    elif op == "network":
        case = cases.network(rows, widths, dtype, device="cpu", backward=backward)
    else:
        kind = draw.choice(["", "", "none", "half ignored"])
        case = cases.head((rows, *widths), dtype, kind, **where)
    return case, max(rows * max(widths), *weights)


class Outcome(NamedTuple):
    name: str
    is_large: bool
    speedups: dict[str, float]  # by interface
    confirmed: float  # the module's, from a longer measurement if the first found it slow


def run_case(op: str, seed: int, number: int, compiles: bool) -> Outcome:
    draw = Draw(f"{op} {seed} {number}")
    case, size = draw_case(op, draw, number % TENFOLD_EVERY == TENFOLD_EVERY - 1)
    torch.set_num_threads(draw.choice([1, 2]))
    # At these sizes PyTorch's own float16 sums overflow, and its gradients underflow.
    case.is_compared = case.dtype is not torch.float16
    ours = OURS if compiles else OURS[:2]
    result = measure(case, [*ours, "eager"], "cpu", 0.02, most_rounds=5)
    speedups = {name: result.speedup(name) for name in ours if name in result.seconds}
    confirmed = speedups["module"]
    if confirmed < 1:  # the worst of many short measurements would be mostly noise
        confirmed = measure(case, ["module", "eager"], "cpu", 0.1).speedup()
    name = f"{case.name.removeprefix(op + ' ')}, {torch.get_num_threads()} thr."
    return Outcome(name, size >= LARGE, speedups, confirmed)


def summary(op: str, outcomes: list[Outcome]) -> list[str]:
    def mean(group: list[Outcome], ours: str) -> str:
        ratios = [outcome.speedups[ours] for outcome in group if ours in outcome.speedups]
        return f"{geometric_mean(ratios):.2f}x" if ratios else ""

    def worst(group: list[Outcome], form: str) -> str:
        return form.format(*min((o.confirmed, o.name) for o in group)) if group else ""

    small, large = ([o for o in outcomes if o.is_large is wanted] for wanted in (False, True))
    return [
        *[op, *(mean(outcomes, ours) for ours in OURS), worst(small, "{:.2f}x")],
        *[mean(large, "module"), worst(large, "{:.2f}x ({})")],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=OPS)
    parser.add_argument("--cases", type=int, default=200, help="for each op")
    parser.add_argument("--compile-every", type=int, default=1, help="0 for never")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show-below", type=float, default=0, help="list large cases this slow")
    args = parser.parse_args()

    print(hardware("cpu"))
    rows = []
    for op in args.ops:
        outcomes = []
        for number in trange(args.cases, desc=op, leave=False, disable=None):
            compiles = args.compile_every > 0 and number % args.compile_every == 0
            outcomes.append(last := run_case(op, args.seed, number, compiles))
            if last.is_large and last.confirmed < args.show_below:
                print(f"{last.confirmed:.2f}x: {op} {last.name}", flush=True)
        rows.append(summary(op, outcomes))
    header = ["", "module", "function", "compiled", "worst, small", "mean, large", "worst, large"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
