"""ReLU, Sigmoid, Step and SquaredError, which share one kernel."""

from functools import partial

import pytest
import torch
import torch.nn.functional as T
from judge import FLOATS, INF, LAYOUTS, NAN, REDUCTIONS, check, leaf, restrided, step

import torchnn
import torchnn.functional as F

SHAPES = [(), (0, 3), (1,), (37,), (70_001,), (90, 130), (3, 4, 5, 6)]
UNARY = [(F.relu, T.relu), (F.sigmoid, torch.sigmoid), (F.step, step)]
unary = pytest.mark.parametrize(("ours", "twin"), UNARY, ids=["relu", "sigmoid", "step"])


@unary
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(device, shape, dtype, ours, twin):
    # Sigmoid's backward reads its rounded output, as the twin's does.
    roundings = 4 if ours is F.sigmoid else 1
    check(ours, twin, leaf(*shape, dtype=dtype, device=device), roundings=roundings)


@unary
@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("shape", [*SHAPES[-2:], (3, 1461)], ids=str)
def test_strides(device, shape, layout, ours, twin):
    x = leaf(*shape, device=device)
    check(ours, twin, restrided(x, layout))
    check(ours, twin, x, upstream=restrided(torch.randn_like(x), layout))
    assert ours(restrided(x, layout)).stride() == T.relu(restrided(x, layout)).stride()


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_every_half_precision_value_survives(instruction_set, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    torch.testing.assert_close(F.relu(values), T.relu(values), rtol=0, atol=0, equal_nan=True)
    others = values[torch.randperm(2**16)] / 2**9
    expected = (values.float() - others.float()).square().to(dtype)
    got = F.squared_error(values, others, reduction="none")
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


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


@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_sigmoid_is_accurate_in_both_tails(device, dtype):
    x = torch.cat([torch.linspace(-87, 87, 20_001), torch.tensor([-INF, INF, NAN, -1e30])])
    got, eps = F.sigmoid(x.to(device, dtype)).cpu(), torch.finfo(dtype).eps
    torch.testing.assert_close(
        got.double(), x.double().sigmoid(), rtol=6 * eps, atol=0, equal_nan=True
    )


def test_integers(plain_device):
    x = torch.tensor([-2, 0, 3], device=plain_device)
    torch.testing.assert_close(F.relu(x), T.relu(x))
    torch.testing.assert_close(F.sigmoid(x), x.sigmoid())
    torch.testing.assert_close(F.step(x), (x > 0).long())
    torch.testing.assert_close(F.squared_error(x.float(), x + 2), torch.tensor(4.0).to(x.device))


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
