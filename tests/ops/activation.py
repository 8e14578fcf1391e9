"""The checks that every activation gets. Its test file subclasses `Activation`."""

import pytest
import torch
from cases import JUNK, Case
from hypothesis import given
from hypothesis import strategies as st
from judge import FLOATS, LAYOUTS, check, every_value, leaf, restrided

SHAPES = [(), (0, 3), (1,), (37,), (70_001,), (90, 130), (3, 4, 5, 6)]


class Activation:
    ours = twin = None  # the two functions, each as a staticmethod
    roundings = 1  # more if backward reads the rounded output
    takes_integers = True

    def exact(self, x):
        return self.twin(x)

    def check(self, x, **more):
        check(self.ours, self.twin, x, **more)

    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    @pytest.mark.parametrize("shape", SHAPES, ids=str)
    def test_shapes(self, device, shape, dtype):
        self.check(leaf(*shape, dtype=dtype, device=device), roundings=self.roundings)

    @pytest.mark.parametrize("layout", LAYOUTS[1:])
    @pytest.mark.parametrize("shape", [*SHAPES[-2:], (3, 1461)], ids=str)
    def test_strides(self, device, shape, layout):
        x = leaf(*shape, device=device)
        self.check(restrided(x, layout))
        self.check(x, upstream=restrided(torch.randn_like(x), layout))
        assert self.ours(restrided(x, layout)).stride() == restrided(x, layout).relu().stride()

    @given(st.data())
    def test_at_random(self, data):
        case = Case(data)
        x = case.tensor(*case.shape(), junk=JUNK)
        self.check(x, roundings=min(self.roundings, 2), cancels=self.roundings > 1)

    @pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
    def test_every_half_precision_value(self, instruction_set, dtype):
        values, info = every_value(dtype), torch.finfo(dtype)
        got, expected = self.ours(values).double(), self.twin(values.double()).double()
        torch.testing.assert_close(
            got, expected, rtol=0.51 * info.eps, atol=info.smallest_normal, equal_nan=True
        )

    def test_integers(self, plain_device):
        x = torch.tensor([-2, 0, 3], device=plain_device)
        if self.takes_integers:
            torch.testing.assert_close(self.ours(x), self.twin(x))
        else:
            with pytest.raises(TypeError, match="int64"):
                self.ours(x)

    @pytest.mark.parametrize("scale", [1e-20, 0.01, 1, 30])
    def test_error_is_within_twice_pytorchs(self, instruction_set, scale):
        x = scale * torch.randn(20_000)
        exact = self.exact(x.double())
        ours, theirs = (
            (f(x) - exact).abs() / exact.abs().clamp_min(1e-37) for f in (self.ours, self.twin)
        )
        assert ours.max() <= 2 * theirs.max()
