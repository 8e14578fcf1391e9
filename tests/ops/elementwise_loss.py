"""The checks that every elementwise loss gets. Its test file subclasses `ElementwiseLoss`."""

from functools import partial

import pytest
import torch
from cases import JUNK, Case
from hypothesis import given
from hypothesis import strategies as st
from judge import FLOATS, REDUCTIONS, check, leaf, restrided


class ElementwiseLoss:
    ours = twin = None  # the two functions, each as a staticmethod
    targets = staticmethod(torch.randn)
    cancels = False

    def check(self, x, target, **options):
        ours, twin = (partial(f, **options) for f in (self.ours, self.twin))
        check(ours, twin, x, target, cancels=self.cancels)

    def options(self, case):
        return {}

    @pytest.mark.parametrize("reduction", REDUCTIONS)
    @pytest.mark.parametrize("dtype", FLOATS, ids=str)
    def test_shapes_and_strides(self, device, dtype, reduction):
        for shape in (), (0, 3), (37,), (33_001,), (3, 4, 5, 6):
            x = leaf(*shape, dtype=dtype, device=device)
            target = self.targets(shape).to(device, dtype).requires_grad_()
            self.check(x, target, reduction=reduction)
        self.check(restrided(x, "reversed"), restrided(target, "stepped"), reduction=reduction)

    @given(st.data(), st.sampled_from(REDUCTIONS))
    def test_at_random(self, data, reduction):
        case = Case(data)
        x = case.tensor(*case.shape(), junk=JUNK)
        target = case.tensor(*x.shape, values=self.targets)
        self.check(x, target, reduction=reduction, **self.options(case))

    def test_dtypes_are_promoted(self, plain_device):
        x, target = leaf(5, device=plain_device), torch.arange(5, device=plain_device) % 2
        torch.testing.assert_close(self.ours(x, target), self.twin(x, target.float()))
        assert self.ours(x, target.double()).dtype is torch.float64

    def test_unequal_shapes(self):
        with pytest.raises(ValueError, match=r"target must have input's shape \(4, 1\)"):
            self.ours(leaf(4, 1), leaf(4))
