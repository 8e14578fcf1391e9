"""A tour by hand: a neuron, a layer, a batch, the activations, and what a derivative is."""

import argparse

import matplotlib.pyplot as plt
import torch
from torch import Tensor

import torchnn.functional as F


def from_neuron_to_batch() -> None:
    x, weights, bias = [1.0, 2.0, 3.0], [0.2, 0.8, -0.5], 2.0
    by_hand = sum(value * weight for value, weight in zip(x, weights)) + bias
    neuron = F.dense(torch.tensor(x), torch.tensor([weights]), torch.tensor([bias]))
    print(
        f"A neuron is a weighted sum plus a bias: {by_hand:.1f}, and by dense {neuron.item():.1f}"
    )

    weight = torch.tensor(
        [[0.2, 0.8, -0.5, 1], [0.5, -0.91, 0.26, -0.5], [-0.26, -0.27, 0.17, 0.87]]
    )
    biases = torch.tensor([2, 3, 0.5])
    batch = torch.tensor([[1, 2, 3, 2.5], [2, 5, -1, 2], [-1.5, 2.7, 3.3, -0.8]])
    print("\nA layer has one row of weights for each neuron:")
    print(F.dense(batch[0], weight, biases).numpy())
    print("\nA batch has one row for each sample:")
    print(F.dense(batch, weight, biases).numpy())


def ramp(x: Tensor) -> tuple[Tensor, Tensor]:
    """Two ReLU neurons in a chain: the output of each."""
    first = F.relu(F.dense(x[:, None], torch.tensor([[-1.0]]), torch.tensor([0.5])))
    return first, F.relu(F.dense(first, torch.tensor([[-2.0]]), torch.tensor([1.0])))


def parabola(x: Tensor) -> Tensor:
    """2x², through an op with a hand-written backward pass."""
    return 2 * F.squared_error(x, torch.zeros_like(x), reduction="none")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", default="tour.png")
    args = parser.parse_args()
    from_neuron_to_batch()
    figure, (curves, chain, slopes) = plt.subplots(1, 3, figsize=(14, 4.5), layout="constrained")

    x = torch.linspace(-4, 4, 801)
    curves.plot(x, x, ":", color="gray", label="linear")
    for activation in F.step, F.sigmoid, F.relu:
        curves.plot(x, activation(x), label=activation.__name__)
    curves.set(title="Activations", ylim=(-0.5, 2))

    x = torch.linspace(-1, 1.5, 251)
    for output, name in zip(ramp(x), ["relu(0.5 - x)", "relu(1 - 2 × that)"]):
        chain.plot(x, output, label=name)
    chain.set(title="Two ReLU neurons make a ramp")

    points, step = torch.arange(5.0, dtype=torch.float64, requires_grad=True), 1e-4
    [analytical] = torch.autograd.grad(parabola(points).sum(), points)
    points = points.detach()
    numerical = (parabola(points + step) - parabola(points)) / step
    print("\nThe slope of 2x², by a small step and by backward. gradcheck makes this comparison.")
    x, reach = torch.linspace(-1, 5, 200), torch.tensor([-0.9, 0.9])
    slopes.plot(x, parabola(x), color="black", label="2x²")
    for at, height, rough, exact in zip(points, parabola(points), numerical, analytical):
        print(f"  x = {at:.0f}: {rough:8.4f} {exact:8.4f}")
        label = f"numerical {rough:.4f}, backward {exact:.0f}"
        slopes.plot(at + reach, height + rough * reach, label=label)
        slopes.plot(at, height, ".", color="black")
    slopes.set(title="Tangents")

    for axes in figure.axes:
        axes.set_xlabel("x")
        axes.legend()
    figure.savefig(args.picture)
    print(f"\nSaved {args.picture}")


if __name__ == "__main__":
    main()
