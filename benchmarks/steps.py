"""Whole training steps, optimizer included, by `TrainStep`, after `convert`, and by the peers."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from itertools import pairwise
from math import prod
from types import ModuleType
from typing import Any

import numpy as np
import torch
from harness import Case, Step
from torch import Tensor, nn

import torchnn

RATE = 1e-7  # so low that every peer goes on meeting the same weights
USUAL = None, nn.ReLU, nn.CrossEntropyLoss


def loop_of(forward: Callable[[], Tensor], optimizer: torch.optim.Optimizer) -> Step:
    def step() -> list[Tensor]:
        optimizer.zero_grad()
        loss = forward()
        loss.backward()
        optimizer.step()
        return [loss]

    return step


class OneByOne(nn.ModuleList):
    """A network with a hand-written `forward`, which nothing can fuse."""

    def forward(self, x: Tensor) -> Tensor:
        for layer in self:
            x = layer(x)
        return x


def _numpy_step(body: nn.Sequential, x: Tensor, target: Tensor) -> Step:
    """The textbook's loop by hand, for sigmoid layers, squared error, SGD and one sample."""
    layers = [(m.weight.detach().numpy().copy(), m.bias.detach().numpy().copy()) for m in body[::2]]
    x, target = x[0].numpy(), target[0].numpy()

    def step() -> list[Any]:
        outputs = [x]
        for weight, bias in layers:
            outputs.append(1 / (1 + np.exp(-(weight @ outputs[-1] + bias))))
        error = outputs[-1] - target
        grad = error * (2 * RATE / len(error))
        for i in reversed(range(len(layers))):
            (weight, bias), y = layers[i], outputs[i + 1]
            change = grad * y * (1 - y)
            grad = change @ weight if i else None
            weight -= np.outer(change, outputs[i])
            bias -= change
        return [error @ error / len(error)]

    return step


def _network_peers(
    body: nn.Module, criterion: nn.Module, x: Tensor, target: Tensor, is_textbook: bool
) -> dict[str, Callable[[], Step]]:
    optimizer_name = "SGD" if is_textbook else "Adam"

    def in_one_call() -> Step:
        model, loss = map(torchnn.convert, deepcopy((body, criterion)))
        optimizer = getattr(torchnn.optim, optimizer_name)(model.parameters(), RATE)
        step = torchnn.TrainStep(model, loss, optimizer)
        return lambda: [step(x, target)]

    def ordinary(is_ours: bool, compiles: bool) -> Step:
        model, loss = deepcopy((body, criterion))
        if is_ours:
            model, loss = torchnn.convert(model), torchnn.convert(loss)
        optimizers = torchnn.optim if is_ours else torch.optim
        optimizer = getattr(optimizers, optimizer_name)(model.parameters(), RATE, fused=True)

        def forward() -> Tensor:
            return loss(model(x), target)

        return loop_of(torch.compile(forward, dynamic=False) if compiles else forward, optimizer)

    def in_jax() -> Step:
        from jax_steps import jax_step

        return jax_step([*body], criterion, x, target, RATE, is_textbook)

    return {
        "module": partial(ordinary, True, False),
        "TrainStep": in_one_call,
        "eager": partial(ordinary, False, False),
        "compiled": partial(ordinary, False, True),
        "jax": in_jax,
    } | ({"numpy": partial(_numpy_step, body, x, target)} if is_textbook else {})


def network(
    batch: int,
    widths: Sequence[int],
    activation: type[nn.Module] = nn.ReLU,
    norm: type[nn.Module] | None = None,
    criterion: type[nn.Module] = nn.CrossEntropyLoss,
    one_by_one: bool = False,
) -> Case:
    """With a norm, each hidden layer has dropout too. A batch of 1 is the textbook's loop."""
    is_textbook = batch == 1

    def peers() -> dict[str, Callable[[], Step]]:
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(widths[:-1]):
            tail = [norm(outputs), activation(), nn.Dropout(0.1)] if norm else [activation()]
            layers += nn.Linear(inputs, outputs), *tail
        layers += nn.Linear(*widths[-2:]), *[activation()] * is_textbook
        body = OneByOne(layers) if one_by_one else nn.Sequential(*layers)
        x, target = torch.randn(batch, widths[0]), torch.rand(batch, widths[-1])
        target = target.argmax(1) if criterion is nn.CrossEntropyLoss else target
        return _network_peers(body, criterion(), x, target, is_textbook)

    kinds = [kind for kind in (norm, activation, criterion) if kind not in USUAL]
    notes = [kind.__name__.removesuffix("Loss") for kind in kinds]
    notes += ["SGD"] * is_textbook + ["one by one"] * one_by_one
    name = ", ".join([f"{batch:,}", "-".join(map(str, widths)), *notes])
    products = [2 * batch * a * b for a, b in pairwise(widths)]
    flops = 3 * sum(products) - products[0]
    # The peers' dropout masks differ.
    return Case(name, peers, flops=flops, is_compared=norm is None)


def optimizer_alone(name: str, shapes: Sequence[Sequence[int]], **options: float) -> Case:
    """`step` and `zero_grad`, beside the twin with `fused=True`."""

    def step_of(optimizers: ModuleType) -> Step:
        torch.manual_seed(0)
        parameters = [torch.randn(shape, requires_grad=True) for shape in shapes]
        grads = [torch.randn(shape) for shape in shapes]
        optimizer = getattr(optimizers, name)(parameters, 1e-3, fused=True, **options)

        def step() -> list[Tensor]:
            for parameter, grad in zip(parameters, grads):
                parameter.grad = grad
            optimizer.step()
            optimizer.zero_grad()
            return parameters[:1]

        return step

    peers = {"module": partial(step_of, torchnn.optim), "eager": partial(step_of, torch.optim)}
    return Case(f"{name}, {sum(map(prod, shapes)):,} in {len(shapes)} tensors", lambda: peers)


def suites() -> dict[str, list[Case]]:
    tabular = [
        (256, (54, 256, 256, 7), nn.GELU, nn.BatchNorm1d),
        (128, (30, 128, 1), nn.ReLU, nn.BatchNorm1d, nn.BCEWithLogitsLoss),
        (512, (100, 128, 128, 128, 3), nn.SiLU, nn.LayerNorm, nn.HuberLoss),
        (333, (71, 389, 201, 5), nn.LeakyReLU, nn.RMSNorm, nn.L1Loss),
        (1024, (512, 512, 512, 512, 10), nn.GELU, nn.LayerNorm),
    ]
    plain = [
        (300, (2, 64, 3)),
        (32, (64, 64, 64, 10)),
        (150, (30, 100, 50, 2), nn.Tanh),
        (256, (54, 128, 128, 7)),
        (128, (784, 256, 128, 10)),
        (333, (517, 389, 259, 31)),
        (1, (784, 200, 10), nn.Sigmoid, None, nn.MSELoss),
    ]
    small = [(64, 64), (64,), (64, 64), (64,), (10, 64), (10,)]
    large = [(50_257, 768), *[(768, 3072), (3072,), (768,)] * 26]
    optimizers = [("SGD", {"momentum": 0.9}), ("AdamW", {})]
    return {
        "steps": [network(*spec) for spec in plain + tabular]
        + [network(*spec, one_by_one=True) for spec in tabular[:3]],
        "optimizers": [
            optimizer_alone(name, shapes, **options)
            for shapes in (small, large)
            for name, options in optimizers
        ],
    }
