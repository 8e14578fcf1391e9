"""The promise of `convert` as an assertion: a program gives the same with it as without."""

import torch
from torch import nn

import torchnn
from torchnn.adopt.logits import DeferredLogits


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


def is_unread(logits):
    """Whether these logits were deferred, and their product has not been computed."""
    return isinstance(logits, DeferredLogits) and logits.buffer.product.operands is not None


def assert_near(got, expected, tolerance=1e-4):
    """Each tensor is within `tolerance` of its own size. The gradients in a dict may also be off
    by a thousandth of that for the largest, as some are zero but for rounding.
    """
    if isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_near(*pair, tolerance)
        return
    if not isinstance(expected, dict):
        got, expected = {"": got}, {"": expected}
    sizes = {name: t.detach().double().norm() for name, t in expected.items() if t is not None}
    assert {name for name in got if got[name] is not None} == set(sizes)
    floor = 1e-3 * max(sizes.values(), default=0)
    for name, size in sizes.items():
        a, b = got[name].detach(), expected[name].detach()
        assert (a.shape, a.dtype) == (b.shape, b.dtype), name
        error = (a.double() - b.double()).norm()
        assert error <= tolerance * (size + floor), f"{name}: off by {error:.2g} of {size:.2g}"
