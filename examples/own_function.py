"""Writing your own Function: a sigmoid network that shares out its error in proportion to weights.

An old rule of thumb sends each node's error back along its links in proportion to their weights.
The true gradient is the same without the division by the weights' sum. This trains one network by
plain gradient descent on squared error with each rule, and draws what the division does.
"""

import argparse
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import Tensor

import torchnn.functional as F


class ProportionalDense(torch.autograd.Function):
    """y = x Wᵀ, with a backward pass that is *not* its derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.dense(x, weight)

    @staticmethod
    def backward(ctx: Any, error: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        shares = weight / weight.sum(1, keepdim=True)  # the true gradient uses `weight` itself
        return error @ shares, error.t() @ x


RULES = {"true gradient": F.dense, "proportional split": ProportionalDense.apply}


def train(output_layer: Callable[..., Tensor], steps: int) -> tuple[list[float], float]:
    """The loss at each step, and the accuracy at the end."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    x, target = pixels / 16, torch.nn.functional.one_hot(labels).double()
    torch.manual_seed(0)
    weights = [
        (torch.randn(n, m).double() / m**0.5).requires_grad_() for n, m in [(30, 64), (10, 30)]
    ]
    losses = []
    for _ in range(steps):
        output = F.sigmoid(output_layer(F.sigmoid(F.dense(x, weights[0])), weights[1]))
        loss = F.squared_error(output, target)
        with torch.no_grad():
            for weight, grad in zip(weights, torch.autograd.grad(loss, weights)):
                weight -= 20 * grad
        losses.append(loss.item())
    return losses, F.accuracy(output, labels).item()


def error_sent_back(layer: Callable[..., Tensor], second_weight: float) -> float:
    """What the first of a node's two inputs gets of an error of 1, when its own weight is 1."""
    x = torch.ones(1, 2, requires_grad=True)
    layer(x, torch.tensor([[1.0, second_weight]])).backward(torch.ones(1, 1))
    return x.grad[0, 0].item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--picture", default="own_function.png")
    args = parser.parse_args()

    figure, (curves, shares) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    sums = torch.linspace(-2, 2, 201)
    sums[100] = torch.nan  # a gap at the pole
    for name, layer in RULES.items():
        x, weight = (torch.randn(n, 4).double().requires_grad_() for n in (3, 2))
        is_gradient = torch.autograd.gradcheck(layer, (x, weight), raise_exception=False)
        losses, accuracy = train(layer, args.steps)
        print(f"{name}: gradcheck {'passes' if is_gradient else 'fails'}, accuracy {accuracy:.3f}")
        share = error_sent_back(layer, -0.999)
        print(f"  weights 1 and -0.999 send back {share:.0f} of an error of 1")
        curves.semilogy(losses, label=name)
        shares.plot(sums, [error_sent_back(layer, total - 1) for total in sums.tolist()])
    curves.set(title="Training on digits", xlabel="step", ylabel="squared error")
    curves.legend()
    shares.set(title="Error sent back along a link of weight 1", ylim=(-10, 10))
    shares.set(xlabel="sum of the node's weights")
    figure.savefig(args.picture)
    print(f"Saved {args.picture}")


if __name__ == "__main__":
    main()
