from functools import partial
from math import pi, sqrt

import pytest
import torch
import torch.nn.functional as T
from activation import Activation
from judge import FLOATS, every_value, leaf
from torch import nn

import torchnn
import torchnn.functional as F


class Checks(Activation):
    """PyTorch's negative tail cancels even in float64, so there the oracle is `exact`."""

    takes_integers = False
    exponent = None  # its rounding adds to the error in that tail

    @pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
    def test_every_half_precision_value(self, instruction_set, dtype):
        values, info = every_value(dtype), torch.finfo(dtype)
        got, expected = self.ours(values).double(), self.exact(values.double())
        # An exponential below the normal numbers counts as 0, and x is then above -14.
        tolerances = {
            "rtol": 0.51 * info.eps,
            "atol": 14 * torch.finfo().tiny + info.tiny * info.eps,
        }
        torch.testing.assert_close(got, expected, **tolerances, equal_nan=True)

    @pytest.mark.parametrize(("dtype", "lowest"), [(torch.float32, -9), (torch.float64, -20)])
    def test_the_stated_error(self, instruction_set, dtype, lowest):
        x = torch.linspace(lowest, 9, 200_000, dtype=dtype)
        exact = self.exact(x.double())
        ulps = 4 + torch.where(x < -1, self.exponent(x), 0)
        assert ((self.ours(x) - exact).abs() <= ulps * torch.finfo(dtype).eps * exact.abs()).all()

    @pytest.mark.parametrize("start", range(-8, 8))
    def test_errors_are_within_twice_pytorchs_in_each_range(self, instruction_set, start):
        def with_slope(f, x):
            return torch.stack([y := f(x.requires_grad_()), *torch.autograd.grad(y.sum(), x)])

        x = start + torch.rand(20_000)
        exact = with_slope(self.exact, x.double())
        ours, theirs = ((with_slope(f, x) - exact).abs().amax(1) for f in (self.ours, self.twin))
        assert (ours <= 2 * theirs).all()

    def test_huge_input(self, instruction_set):
        self.check(torch.tensor([-3e38, -1e20, 1e20, 3e38], requires_grad=True))


class TestGELU(Checks):
    ours, twin = staticmethod(F.gelu), staticmethod(T.gelu)
    exact = staticmethod(lambda x: x * torch.erfc(-x / sqrt(2)) / 2)
    exponent = staticmethod(torch.square)


def u(x):
    return sqrt(2 / pi) * (x + 0.044715 * x**3)


class TestTanhForm(Checks):
    ours, twin = (staticmethod(partial(f, approximate="tanh")) for f in (F.gelu, T.gelu))
    exact = staticmethod(lambda x: x * torch.sigmoid(2 * u(x)))
    exponent = staticmethod(lambda x: 5 * u(x).abs())


def test_an_unknown_form():
    for call in partial(F.gelu, leaf(3)), torchnn.GELU:
        with pytest.raises(ValueError, match="approximate must be 'none' or 'tanh', got 'fast'"):
            call("fast")
    with pytest.raises(RuntimeError, match="approximate"):  # the twin's own error
        torchnn.Sequential(nn.Linear(3, 3), nn.GELU("fast"))(leaf(3))


def test_fusion_follows_a_change_of_form():
    model, x = torchnn.Sequential(nn.Linear(3, 9), nn.GELU()).double(), leaf(5, 3).double()
    for form in "none", "tanh":
        model[1].approximate = form
        assert model(x).grad_fn.name() == "SequentialFunctionBackward"
        torch.testing.assert_close(model(x), T.gelu(model[0](x), approximate=form))
