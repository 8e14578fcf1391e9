from itertools import product

import pytest
import torch.nn.functional as T
from judge import FLOATS, assert_near, check, leaf
from norm import NormTests, dtypes
from torch import nn

import torchnn.functional as F


class TestRMSNorm(NormTests):
    module, vectors = nn.RMSNorm, 1
    ours = staticmethod(lambda x, weight: F.rms_norm(x, x.shape[1:], weight, 1e-5))
    twin = staticmethod(lambda x, weight: T.rms_norm(x, x.shape[1:], weight, 1e-5))


@dtypes
def test_the_default_eps_is_the_twins(dtype):
    x = leaf(4, 5, dtype=dtype, scale=1e-4)
    assert_near(F.rms_norm(x, (5,)), T.rms_norm(x, (5,)).detach().double(), roundings=2)


@pytest.mark.parametrize(("dtype", "of_weight"), list(product(FLOATS, FLOATS[:1] + FLOATS[2:])))
def test_the_weight_may_have_another_dtype(dtype, of_weight):
    def over(rms_norm):
        return lambda x, weight: rms_norm(x, (4, 5), weight, 0.1)

    x, weight = leaf(3, 4, 5, dtype=dtype), leaf(4, 5, dtype=of_weight)
    check(over(F.rms_norm), over(T.rms_norm), x, weight)


def test_half_precision_input_may_change_before_backward():
    x = leaf(4, 5, dtype=FLOATS[2])

    def residual(rms_norm):
        return lambda x: (hidden := x * 1).add_(rms_norm(hidden, (5,)))

    residual(T.rms_norm)(x).sum().backward()
    residual(F.rms_norm)(x).sum().backward()
