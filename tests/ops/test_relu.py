from functools import partial

import pytest
import torch
import torch.nn.functional as T
from activation import Activation
from judge import (
    FLOATS,
    INF,
    NAN,
    check,
    every_value,
    leaf,
)

import torchnn
import torchnn.functional as F


class TestReLU(Activation):
    ours, twin = staticmethod(F.relu), staticmethod(T.relu)


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_every_half_precision_value_survives(instruction_set, dtype):
    values = every_value(dtype)
    torch.testing.assert_close(F.relu(values), T.relu(values), rtol=0, atol=0, equal_nan=True)


def test_relu_keeps_nan_and_its_gradient_selects(device):
    x = torch.tensor([NAN, -INF, -1, 0, 2, INF], device=device, requires_grad=True)
    for upstream in torch.full_like(x, NAN), torch.ones_like(x):
        check(F.relu, T.relu, x, upstream=upstream)


def test_relu_in_place(device):
    def through(relu, x):
        hidden = x * 2
        assert relu(hidden, inplace=True) is hidden
        hidden = hidden - 1
        relu(hidden[1:], inplace=True)
        return hidden

    check(partial(through, F.relu), partial(through, T.relu), leaf(5, 9, device=device))


def test_relu_in_place_changes_nothing_that_it_may_not():
    x = leaf(6)
    before = x.detach().clone()
    for refused in x, x[:3]:
        with pytest.raises(RuntimeError, match="leaf"):
            torchnn.ReLU(inplace=True)(refused)
    assert torch.equal(x, before)
    squared = x.square()
    with torch.no_grad():
        F.relu(x, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        squared.sum().backward()
