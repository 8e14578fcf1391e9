"""Times torchnn beside its peers: python benchmarks/run.py [SUITE ...]"""

import argparse
import json
from pathlib import Path

import torch
from cases import suites
from harness import OURS, PYTORCH_PEERS, Result, duration, hardware, markdown, measure
from limits import copy_bandwidth, product_peak
from tqdm import tqdm

OTHER_PEERS = "unfused", "jax", "numpy"


def fastest_way_in(result: Result) -> str:
    return "TrainStep" if "TrainStep" in result.seconds else "module"


def share_of_limit(result: Result, device: str) -> str:
    """Of the product peak for ops that multiply matrices, and else of the copy bandwidth."""
    case, seconds = result.case, result.seconds[fastest_way_in(result)]
    if case.flops:
        return f"{case.flops / seconds / product_peak(device, case.dtype):.0%}"
    # What fits the caches is not held to the speed of memory.
    return f"{case.traffic / seconds / copy_bandwidth(device):.0%}" if case.traffic > 64e6 else ""


def table(results: list[Result], device: str) -> str:
    """Times, with the fastest variant standing for each peer, and then speed-ups over PyTorch."""

    def ratio(value: float | None) -> str:
        return f"{value:.2f}x" if value else ""

    def time_of(result: Result, peer: str) -> str:
        times = [time for name, time in result.seconds.items() if name.startswith(peer)]
        return duration(min(times)) if times else ""

    columns = {"torchnn": [time_of(result, "module") for result in results]}
    for peer in ("TrainStep", *PYTORCH_PEERS, *OTHER_PEERS):
        columns[peer] = [time_of(result, peer) for result in results]
    for ours in OURS:
        label = ours.replace("ours ", "") + " speed-up"
        columns[label] = [ratio(result.speedup(ours)) for result in results]
    for peer in "jax", "numpy":
        columns[f"over {peer}"] = [ratio(r.speedup(fastest_way_in(r), [peer])) for r in results]
    columns["of limit"] = [share_of_limit(result, device) for result in results]
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return markdown(["", *columns], zip([r.case.name for r in results], *columns.values()))


def main() -> None:
    everyone = [*OURS, *PYTORCH_PEERS, *OTHER_PEERS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(suites('cpu'))}")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--peers", nargs="+", default=everyone, choices=everyone)
    parser.add_argument("--match", default="", help="only cases whose name contains this")
    parser.add_argument("--seconds", type=float, default=0.6, help="for each peer in each case")
    parser.add_argument("--json", type=Path, help="add the speed-ups to this file, for chart.py")
    args = parser.parse_args()
    available = suites(args.device)
    if unknown := set(args.suites) - set(available):
        parser.error(f"no suite {', '.join(unknown)} for {args.device}")

    print(hardware(args.device))
    peak = product_peak(args.device, torch.float32)
    print(
        f"Float32 peak {peak / 1e9:.0f} GFLOP/s, copy {copy_bandwidth(args.device) / 1e9:.1f} GB/s"
    )
    for name in args.suites or available:
        cases = [case for case in available[name] if args.match in case.name]
        results = [
            measure(case, ["module", *args.peers], args.device, args.seconds)
            for case in tqdm(cases, desc=name, leave=False, disable=None)
        ]
        if results:
            print(f"\n{name}\n\n{table(results, args.device)}", flush=True)
        if args.json:
            saved = json.loads(args.json.read_text()) if args.json.exists() else {}
            saved[name] = {
                ours: {result.case.name: result.speedup(ours) for result in results}
                for ours in OURS
            }
            args.json.write_text(json.dumps(saved | {"hardware": hardware(args.device)}))


if __name__ == "__main__":
    main()
