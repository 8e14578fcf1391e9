from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as T
from activation import Activation
from judge import INF, check, leaf
from torch import nn

import torchnn
import torchnn.functional as F
from torchnn import _C


class TestLeakyReLU(Activation):
    ours, twin = staticmethod(F.leaky_relu), staticmethod(T.leaky_relu)
    takes_integers = False


SLOPES = [0, 1e-5, 0.2, -1.5, 3, np.float64(1 / 3)]


@pytest.mark.parametrize("slope", SLOPES)
def test_slopes(device, slope):
    x = torch.arange(-20.0, 20, device=device, requires_grad=True)
    check(F.leaky_relu, T.leaky_relu, x, slope)


def test_in_place(device):
    def through(leaky_relu, x):
        hidden = x * 2
        assert leaky_relu(hidden, 0.2, inplace=True) is hidden
        return hidden

    check(partial(through, F.leaky_relu), partial(through, T.leaky_relu), leaf(5, 9, device=device))


@pytest.mark.parametrize("compiles", [False, True])
def test_fusion_follows_a_change_of_slope(compiles):
    layers = nn.Linear(3, 9), nn.LeakyReLU(), nn.Linear(9, 4), nn.LeakyReLU(0.5)
    ours, twin = torchnn.Sequential(*layers).double(), nn.Sequential(*layers)
    call = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiles else ours
    x = leaf(5, 3, dtype=torch.float64)
    for slope in SLOPES[1:4] if compiles else SLOPES:
        layers[1].negative_slope = slope
        check(call, twin, x)
        assert ours(x).grad_fn.next_functions[0][0].variable is x  # one node
    layers[1].negative_slope = INF
    torch.testing.assert_close(ours(x), twin(x), equal_nan=True)


def test_a_bad_slope():
    with pytest.raises(TypeError, match="negative_slope must be a number, got str"):
        F.leaky_relu(leaf(3), "0.1")
    for name in "leaky_relu:", "leaky_relu:0,1", "leaky:0.1":
        with pytest.raises(ValueError, match="activation"):
            _C.sequential(leaf(2, 3), (leaf(3, 3), None), (name,), False)
