"""Trains Dense-ReLU-Dense on three interleaved spirals, and draws what it has learnt."""

import argparse

import numpy as np
import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from nnfs.datasets import spiral_data
from torch import Tensor
from tqdm import trange

import torchnn
from torchnn.functional import accuracy


def spirals(points_a_class: int) -> tuple[Tensor, Tensor]:
    x, labels = spiral_data(points_a_class, 3)
    return torch.tensor(x, dtype=torch.float32), torch.tensor(labels)


def draw(model: torch.nn.Module, x: Tensor, labels: Tensor, losses: list[float], path: str) -> None:
    figure = Figure(figsize=(11, 5), layout="constrained")
    regions, curve = figure.subplots(1, 2)
    axis, colors = torch.linspace(-1.1, 1.1, 400), ListedColormap(["C0", "C1", "C2"])
    grid = torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)
    regions.pcolormesh(axis, axis, model(grid).argmax(-1), cmap=colors, vmin=0, vmax=2, alpha=0.25)
    regions.scatter(*x.t(), c=labels, cmap=colors, s=4)
    regions.set(title="Decision regions and held-out points", aspect="equal")
    curve.plot(losses)
    curve.set(title="Training loss", xlabel="step", ylim=(0, None))
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=1000, help="for each class")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--picture", default="spiral.png")
    args = parser.parse_args()

    np.random.seed(0)
    torch.manual_seed(0)
    training, held_out = spirals(args.points), spirals(args.points)
    model = torchnn.Sequential(torchnn.Dense(2, 64), torchnn.ReLU(), torchnn.Dense(64, 3))
    criterion = torchnn.SoftmaxCrossEntropy()
    step = torchnn.TrainStep(model, criterion, torchnn.optim.Adam(model.parameters(), lr=0.02))

    print("Kernels: {instruction_set}, {threads} threads".format(**torchnn.build_info()))
    losses = [step(*training).item() for _ in trange(args.steps, desc="training", unit="step")]

    with torch.no_grad():
        for name, (x, labels) in ("training", training), ("held out", held_out):
            loss, score = criterion(model(x), labels), accuracy(model(x), labels)
            print(f"{name}: loss {loss:.3f}, accuracy {score:.3f}")
        draw(model, *held_out, losses, args.picture)
    print(f"Saved {args.picture}")


if __name__ == "__main__":
    main()
