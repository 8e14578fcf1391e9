"""The promise of `convert` as an assertion: a program gives the same with it as without."""

import torch
from torch import nn

import torchnn


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.Sigmoid(), nn.Linear(8, 3))


def is_ours(output):
    return output.grad_fn.name().endswith("FunctionBackward")


def unchanged(model):
    return model


def assert_same(program, **tolerances):
    """`program(convert)` gives the same as `program(unchanged)`. Returns that."""
    results = []
    for convert in unchanged, torchnn.convert:
        torch.manual_seed(0)
        results.append(program(convert))
    torch.testing.assert_close(results[1], results[0], **tolerances)
    return results[0]


def trained(model, *args):
    """The output, and the gradient that it gives each parameter."""
    output = model(*args)
    output.sin().real.sum().backward()
    return output, [parameter.grad for parameter in model.parameters()]
