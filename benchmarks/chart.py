"""Draws the speed-ups that `run.py --json` saved: python benchmarks/chart.py FILE PICTURE"""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

TITLES = {
    "steps": "Whole step after convert\nbatch, widths",
    "loss": "Softmax loss, forward and backward\nrows × classes",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture")
    args = parser.parse_args()
    results = json.loads(args.results.read_text())

    figure, panels = plt.subplots(1, len(TITLES), figsize=(13, 3.8), layout="constrained")
    for panel, (suite, title) in zip(panels, TITLES.items()):
        ratios = results[suite]
        panel.bar_label(panel.barh(list(ratios), ratios.values()), fmt="%.1fx", padding=3)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(title, fontsize=10)
        panel.set(
            xticks=[], xlim=(0, 1.2 * max(3, *ratios.values())), ylim=(len(ratios) - 0.4, -0.6)
        )
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle("Speed-up over the fastest of PyTorch's own ways")
    figure.supxlabel(results["hardware"], fontsize=9, color="gray")
    figure.savefig(args.picture, dpi=110)


if __name__ == "__main__":
    main()
