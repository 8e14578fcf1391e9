"""Whole training steps, optimizer included, before and after `convert`."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from itertools import pairwise

import torch
from harness import Case, Step
from torch import Tensor, nn

import torchnn

LossOf = Callable[[nn.Module], Tensor]


def _peers(build: Callable[[], tuple[nn.Module, LossOf]]) -> dict[str, Callable[[], Step]]:
    stock, loss_of = build()

    def step_of(converts: bool, compiles: bool) -> Step:
        model = torchnn.convert(deepcopy(stock)) if converts else deepcopy(stock)
        # The rate is so low that every peer goes on meeting the same weights.
        optimizer = torch.optim.AdamW(model.parameters(), 1e-7, fused=True)
        forward = torch.compile(loss_of, dynamic=False) if compiles else loss_of

        def step() -> list[Tensor]:
            optimizer.zero_grad()
            loss = forward(model)
            loss.backward()
            optimizer.step()
            return [loss]

        return step

    kinds = {"module": (True, False), "eager": (False, False), "compiled": (False, True)}
    return {name: partial(step_of, *kind) for name, kind in kinds.items()}


class OneByOne(nn.ModuleList):
    """A network with a hand-written `forward`, which nothing can fuse."""

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = layer(x)
        return x


def network(
    batch: int,
    widths: Sequence[int],
    activation: type[nn.Module] = nn.ReLU,
    norm: type[nn.Module] | None = None,
    criterion: type[nn.Module] = nn.CrossEntropyLoss,
    one_by_one: bool = False,
) -> Case:
    """With a norm, each hidden layer has dropout too."""

    def build() -> tuple[nn.Module, LossOf]:
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths[:-1]):
            tail = [norm(outputs), activation(), nn.Dropout(0.1)] if norm else [activation()]
            layers += nn.Linear(inputs, outputs), *tail
        layers.append(nn.Linear(*widths[-2:]))
        body = OneByOne(layers) if one_by_one else nn.Sequential(*layers)
        x, target = torch.randn(batch, widths[0]), torch.rand(batch, widths[-1])
        target = target.argmax(1) if criterion is nn.CrossEntropyLoss else target
        model = nn.ModuleDict({"body": body, "criterion": criterion()})
        return model, lambda model: model.criterion(model.body(x), target)

    kinds = [norm, activation, criterion] if norm else []
    notes = [kind.__name__.removesuffix("Loss") for kind in kinds] + ["one by one"] * one_by_one
    name = ", ".join([f"{batch:,}", "-".join(map(str, widths)), *notes])
    products = [2 * batch * a * b for a, b in pairwise(widths)]
    flops = 3 * sum(products) - products[0]
    # The peers' dropout masks differ.
    return Case(name, partial(_peers, build), flops=flops, is_compared=norm is None)


def suites() -> dict[str, list[Case]]:
    tabular = [
        (256, (54, 256, 256, 7), nn.GELU, nn.BatchNorm1d),
        (128, (30, 128, 1), nn.ReLU, nn.BatchNorm1d, nn.BCEWithLogitsLoss),
        (512, (100, 128, 128, 128, 3), nn.SiLU, nn.LayerNorm, nn.HuberLoss),
        (333, (71, 389, 201, 5), nn.LeakyReLU, nn.RMSNorm, nn.L1Loss),
        (1024, (512, 512, 512, 512, 10), nn.GELU, nn.LayerNorm),
    ]
    plain = [(300, (2, 64, 3)), (256, (54, 128, 128, 7)), (128, (784, 256, 128, 10))]
    return {
        "steps": [network(*spec) for spec in plain + tabular]
        + [network(*spec, one_by_one=True) for spec in tabular[:3]],
    }
