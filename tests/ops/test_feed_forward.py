"""The feed-forward node, and Dense for a transposed weight, against their formulas in float64."""

from itertools import product

import pytest
import torch
import torch.nn.functional as T
from judge import leaf

from torchnn.ops.feed_forward import FeedForwardFunction
from torchnn.ops.transposed_dense import TransposedDenseFunction

TWINS = {"silu": T.silu, "gelu": T.gelu, "relu": T.relu, "tanh": torch.tanh}


def formula(activation, x, *parameters):
    last, first, *gate = zip(parameters[::2], parameters[1::2])
    hidden = TWINS[activation](T.linear(x, *first))
    return T.linear(hidden * T.linear(x, *gate[0]) if gate else hidden, *last)


def operands(is_gated, is_transposed=False, **options):
    tensors = [leaf(2, 3, 4, **options)]
    for outputs, inputs in [(5, 6), (6, 4), (6, 4)][: 2 + is_gated]:
        weight = leaf(inputs, outputs, **options).detach().t()
        tensors += (weight if is_transposed else weight.contiguous()), leaf(outputs, **options)
    return [tensor.requires_grad_() for tensor in tensors]


def results(function, activation, tensors):
    y = function(activation, *tensors)
    wanted = [tensor for tensor in tensors if tensor.requires_grad]
    upstream = torch.linspace(-1, 2, y.numel()).view(y.shape).to(y)
    return y, *torch.autograd.grad(y, wanted, upstream)


def assert_right(activation, tensors):
    wide = [t.detach().double().requires_grad_(t.requires_grad) for t in tensors]
    got = results(FeedForwardFunction.apply, activation, tensors)
    expected = [each.float() for each in results(formula, activation, wide)]
    torch.testing.assert_close([*got], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", TWINS)
@pytest.mark.parametrize(("is_gated", "is_transposed"), [*product([False, True], repeat=2)])
def test_values_and_gradients(device, activation, is_gated, is_transposed):
    assert_right(activation, operands(is_gated, is_transposed, device=device))


@pytest.mark.parametrize("activation", ["silu", "relu"])
@pytest.mark.parametrize(("is_gated", "is_transposed"), [*product([False, True], repeat=2)])
def test_every_mix_of_frozen_operands(activation, is_gated, is_transposed):
    tensors = operands(is_gated, is_transposed)
    for needs in filter(any, product([False, True], repeat=len(tensors))):
        assert_right(activation, [t.requires_grad_(need) for t, need in zip(tensors, needs)])


@pytest.mark.parametrize("activation", ["silu", "tanh"])
@pytest.mark.parametrize(("is_gated", "is_transposed"), [(True, False), (False, True)])
def test_first_second_and_batched_derivatives(activation, is_gated, is_transposed):
    tensors = operands(is_gated, is_transposed, dtype=torch.float64, scale=0.5)
    args = lambda *each: FeedForwardFunction.apply(activation, *each), tensors
    assert torch.autograd.gradcheck(*args, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(*args, fast_mode=True)


def test_the_example_in_the_derivation():
    x, v, w, u = (torch.tensor([[value]], requires_grad=True) for value in (2.0, 0.5, 3.0, -1.0))
    y = FeedForwardFunction.apply("relu", x, v, None, w, None, u, None)
    values = y, *torch.autograd.grad(y, [x, w, u, v])
    assert [each.item() for each in values] == [-6, -6, -2, 6, -12]


def test_a_retained_graph_gives_the_same_twice():
    tensors = operands(True)
    y = FeedForwardFunction.apply("tanh", *tensors).sum()
    first, second = (torch.autograd.grad(y, tensors, retain_graph=True) for _ in range(2))
    assert first[0].any() and all(map(torch.equal, first, second))


def test_a_transposed_weights_gradient_has_its_layout(device):
    x, stored, bias = (
        leaf(2, 3, 4, device=device),
        leaf(4, 5, device=device),
        leaf(5, device=device),
    )
    got, expected = (
        torch.autograd.grad(dense(x, stored.t(), bias).sin().sum(), [x, stored, bias])
        for dense in (TransposedDenseFunction.apply, T.linear)
    )
    torch.testing.assert_close(got, expected)
    assert got[1].is_contiguous()
