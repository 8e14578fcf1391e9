from functools import partial

import pytest
import torch
import torch.nn.functional as T
from activation import SHAPES
from judge import (
    FLOATS,
    REDUCTIONS,
    check,
    every_value,
    leaf,
    restrided,
)

import torchnn.functional as F


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_squared_error(device, shape, dtype, reduction):
    ours, twin = (partial(f, reduction=reduction) for f in (F.squared_error, T.mse_loss))
    x, target = (leaf(*shape, dtype=dtype, device=device, scale=0.5) for _ in range(2))
    check(ours, twin, x, target)
    check(ours, twin, restrided(x, "reversed"), restrided(target.detach(), "stepped"))


def test_squared_error_promotes_like_its_twin(plain_device):
    x, target = leaf(5, device=plain_device), leaf(5, dtype=torch.float64, device=plain_device)
    torch.testing.assert_close(F.squared_error(x, target), T.mse_loss(x, target))


def test_an_integer_target(plain_device):
    x = torch.tensor([-2, 0, 3], device=plain_device)
    torch.testing.assert_close(F.squared_error(x.float(), x + 2), torch.tensor(4.0).to(x.device))


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_every_half_precision_value(instruction_set, dtype):
    values = every_value(dtype)
    others = values[torch.randperm(2**16)] / 2**9
    expected = (values.float() - others.float()).square().to(dtype)
    got = F.squared_error(values, others, reduction="none")
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
