"""Looks for slow corners: every op against its eager twin, on seeded random cases."""

import argparse
import math
import random
from itertools import pairwise
from statistics import geometric_mean
from typing import NamedTuple

import cases
import torch
from harness import Case, hardware, markdown, measure
from tqdm import trange

NORMS = ["LayerNorm", "RMSNorm", "BatchNorm1d"]
HEADS = ["head", "log_probs", "divergence"]
PRODUCTS = ["dense", "network", *HEADS]
OPS = ["loss", "categorical", "softmax", "step", *cases.ELEMENTWISE, *NORMS, "attention", *PRODUCTS]
WAYS = ["module", "function", "converted", "ours compiled"]
LARGE = 100_000  # elements, from which Python's overhead should no longer decide
SCORES = 512 * 32_000  # the usual size in the suites of run.py, in elements
PRODUCT = 2 * 1024**3  # and in multiply-adds


class Draw(random.Random):
    def size(self, low: float, high: float) -> int:
        return max(1, round(math.exp(self.uniform(math.log(low), math.log(max(low, high))))))

    def dtype(self) -> torch.dtype:
        return self.choice([torch.float32] * 3 + [torch.float64, torch.bfloat16, torch.float16])

    def scores(self, elements: int) -> tuple[int, ...]:
        classes = self.choice([2, self.size(2, 50), self.size(50, 5000), self.size(1e4, 1e6)])
        if 2 * classes < elements and self.random() < 0.3:
            inner = self.size(2, elements / classes)
            return max(1, elements // classes // inner), classes, inner
        return max(1, elements // classes), classes

    def features(self, elements: int, has_positions: bool) -> tuple[int, ...]:
        features, positions = self.size(2, 8192), [self.size(2, 500)] * has_positions
        return max(2, elements // features // math.prod(positions)), features, *positions

    def heads(self, multiply_adds: float) -> tuple[int, int, int, int]:
        """Batch, heads, length and head size."""
        size = self.choice([16, 32, 40, 64, 64, 128])
        length = self.size(8, min(4096, math.sqrt(multiply_adds / size)))
        count = max(1, round(multiply_adds / size / length**2))
        count = min(count, SCORES // size // length)
        heads = self.size(1, min(count, 32))
        return count // heads, heads, length, size


def draw_case(op: str, draw: Draw, is_tenfold: bool) -> tuple[Case, int]:
    """A case, and the number of elements in its largest tensor."""
    where = {"device": "cpu", "layout": draw.choice(["transposed", "sliced"] + [""] * 4)}
    dtype = torch.float32 if is_tenfold else draw.dtype()
    # PyTorch emulates half-precision products on many processors, up to a hundred times slower.
    multiply_adds = PRODUCT / (100 if dtype.itemsize == 2 else 1)
    if op == "attention":
        shape = draw.heads(10 * multiply_adds if is_tenfold else draw.size(1e4, multiply_adds))
        kind = draw.choice(["", "causal", "causal, dropout"][: 2 if is_tenfold else 3])
        return cases.attention(shape, kind, dtype), math.prod(shape)
    if op not in PRODUCTS:
        elements = 10 * SCORES if is_tenfold else draw.size(100, SCORES)
        if op in NORMS:
            shape = draw.features(elements, op == "BatchNorm1d" and draw.random() < 0.4)
            return cases.norm(op, shape, dtype, device="cpu"), math.prod(shape)
        shape = draw.scores(elements)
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
    widths.append(draw.size(narrowest, 2e4 if op in HEADS else 4096))
    weights = [a * b for a, b in pairwise(widths)]
    most = multiply_adds / sum(weights)
    rows = round(10 * most) if is_tenfold else draw.size(1, min(most, SCORES / max(widths)))
    backward = draw.random() < 0.7
    if op == "dense":
        case = cases.dense((rows, *widths), dtype, backward=backward, **where)
    elif op == "network":
        case = cases.network(rows, widths, dtype, device="cpu", backward=backward)
    elif op == "log_probs":
        kind = draw.choice(["", "entropy", "frozen"])
        case = cases.log_probs((rows, *widths), dtype, kind, device="cpu")
    elif op == "divergence":
        case = cases.divergence((rows, *widths), dtype, draw.choice([0, 0.5, 1]), device="cpu")
    else:
        kind = draw.choice(["", "", "none", "half ignored"])
        case = cases.head((rows, *widths), dtype, kind, **where)
    return case, max(rows * max(widths), *weights)


class Outcome(NamedTuple):
    name: str
    is_large: bool
    speedups: dict[str, float]  # by interface
    confirmed: dict[str, float]  # some of those, from a longer measurement if they came out slow


def run_case(op: str, seed: int, number: int, compiles: bool, is_tenfold: bool) -> Outcome:
    draw = Draw(f"{op} {seed} {number}")
    case, size = draw_case(op, draw, is_tenfold)
    torch.set_num_threads(draw.choice([1, 2]))
    # At these sizes PyTorch's own float16 sums overflow, and its gradients underflow.
    case.is_compared &= case.dtype is not torch.float16
    ways = WAYS if compiles else WAYS[:-1]
    result = measure(case, [*ways, "eager"], "cpu", 0.02, most_rounds=5)
    speedups = {way: result.speedup(way) for way in ways if way in result.seconds}
    confirmed = {way: speedups[way] for way in ("module", "converted") if way in speedups}
    if min(confirmed.values()) < 0.95:  # the worst of many short measurements is mostly noise
        result = measure(case, [*confirmed, "eager"], "cpu", 0.1)
        confirmed = {way: result.speedup(way) for way in confirmed}
    name = f"{case.name.removeprefix(op + ' ')}, {torch.get_num_threads()} thr."
    return Outcome(name, size >= LARGE, speedups, confirmed)


def summary(op: str, outcomes: list[Outcome]) -> list[str]:
    def mean(way: str) -> str:
        ratios = [outcome.speedups[way] for outcome in outcomes if way in outcome.speedups]
        return f"{geometric_mean(ratios):.2f}x" if ratios else ""

    def worst(way: str, is_large: bool) -> str:
        group = [o for o in outcomes if o.is_large is is_large and way in o.confirmed]
        return (
            "{:.2f}x ({})".format(*min((o.confirmed[way], o.name) for o in group)) if group else ""
        )

    return [
        op,
        *map(mean, WAYS),
        worst("module", False),
        worst("module", True),
        worst("converted", True),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=OPS)
    parser.add_argument("--cases", type=int, default=200, help="for each op")
    parser.add_argument("--compile-every", type=int, default=1, help="0 for never")
    parser.add_argument("--tenfold-every", type=int, default=50, help="0 for never")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show-below", type=float, default=0, help="list large cases this slow")
    args = parser.parse_args()

    print(hardware("cpu"))
    rows = []
    for op in args.ops:
        outcomes = []
        for number in trange(args.cases, desc=op, leave=False, disable=None):
            compiles, is_tenfold = (
                every > 0 and (number + 1) % every == 0
                for every in (args.compile_every, args.tenfold_every)
            )
            outcomes.append(last := run_case(op, args.seed, number, compiles, is_tenfold))
            for way, speedup in last.confirmed.items():
                if last.is_large and speedup < args.show_below:
                    print(f"{speedup:.2f}x: {op} {last.name}, {way}", flush=True)
        rows.append(summary(op, outcomes))
    header = ["", *WAYS, "worst module, small", "worst module, large", "worst converted, large"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
