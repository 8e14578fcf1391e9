import pytest
import torch
from activation import Activation
from judge import FLOATS, INF, NAN, assert_keeps_denormals, denormal_logarithms

import torchnn.functional as F


class TestSigmoid(Activation):
    ours, twin = staticmethod(F.sigmoid), staticmethod(torch.sigmoid)
    roundings = 4


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_sigmoid_is_accurate_in_both_tails(device, dtype):
    x = torch.cat([torch.linspace(-87, 87, 20_001), torch.tensor([-INF, INF, NAN, -1e30])])
    got, eps = F.sigmoid(x.to(device, dtype)).cpu(), torch.finfo(dtype).eps
    torch.testing.assert_close(
        got.double(), x.double().sigmoid(), rtol=6 * eps, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_denormal_outputs_are_kept(instruction_set, dtype):
    x = denormal_logarithms(dtype)
    assert_keeps_denormals(F.sigmoid(x), x.double().exp())
