"""Draws the speed-ups that `run.py --json` saved: python benchmarks/chart.py FILE PICTURE"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

WAYS = {"TrainStep": "TrainStep", "module": "convert and torchnn.optim"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture")
    args = parser.parse_args()
    results = json.loads(args.results.read_text())

    figure, panels = plt.subplots(
        1, len(WAYS), figsize=(11, 4.2), sharey=True, layout="constrained"
    )
    for panel, (way, title) in zip(panels, WAYS.items()):
        ratios = {name: r for name, r in results["steps"][way].items() if "one by one" not in name}
        panel.bar_label(panel.barh(list(ratios), ratios.values()), fmt="%.1fx", padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(title, fontsize=10)
        panel.set(xticks=[], xlim=(0, 1.2 * max(ratios.values())), ylim=(len(ratios) - 0.4, -0.6))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("A whole training step (batch, widths): speed-up over PyTorch's fastest way")
    figure.supxlabel(results["hardware"], fontsize=9, color="gray")
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
