"""Backward leaves out the rows whose upstream gradient is zero, and gives the same."""

from copy import deepcopy

import pytest
import torch
from every_op import as_ours
from torch import nn
from torch.testing import assert_close

from torchnn.core import zero_rows
from torchnn.ops.feed_forward import FeedForwardFunction

MODELS = {
    "dense": lambda: nn.Linear(24, 19),
    "sequential": lambda: nn.Sequential(nn.Linear(24, 30), nn.GELU(), nn.Linear(30, 19), nn.ReLU()),
    "layer norm": lambda: nn.LayerNorm(24),
    "rms norm": lambda: nn.RMSNorm(24),
}
ZEROS = {
    "padding": lambda: torch.arange(70) >= torch.tensor([[3], [70], [41]]),
    "scattered": lambda: torch.rand(3, 70) < 0.5,
    "all": lambda: torch.ones(3, 70, dtype=torch.bool),
    "none": lambda: torch.zeros(3, 70, dtype=torch.bool),
}


@pytest.fixture
def always_pays(monkeypatch):
    monkeypatch.setattr(zero_rows, "COMPACTION_COST", 0)
    monkeypatch.setattr(zero_rows, "COMPACTION_COST_PER_ELEMENT", 0)


def chain():
    return nn.Sequential(nn.Linear(24, 30), nn.LayerNorm(30), nn.GELU(), nn.Linear(30, 19))


def gradients(model, x, upstream):
    leaves = [t for t in (x, *model.parameters()) if t.requires_grad]
    return torch.autograd.grad(model(x), leaves, upstream)


@pytest.mark.usefixtures("always_pays")
@pytest.mark.parametrize("frozen", [None, "input", "weight"])
@pytest.mark.parametrize("zeros", ZEROS)
@pytest.mark.parametrize("name", MODELS)
def test_gradients_are_the_twins(name, zeros, frozen, device):
    twin = MODELS[name]().to(device, torch.float64)
    next(twin.parameters()).requires_grad_(frozen != "weight")
    x = torch.randn(3, 70, 24, device=device).double().requires_grad_(frozen != "input")
    upstream = torch.randn_like(twin(x))
    upstream[..., :-1][:, ::2] = 0  # rows that only their last element shows not to be zero
    upstream[ZEROS[zeros]()] = 0
    assert_close(gradients(as_ours(deepcopy(twin)), x, upstream), gradients(twin, x, upstream))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize(("rows", "zeros"), [(128, range(64, 128)), (5, [1]), (4, [0, 3])], ids=str)
@pytest.mark.parametrize("name", [*MODELS, "chain"])
def test_such_rows_add_nothing_whatever_they_hold(
    name, rows, zeros, poison, dtype, instruction_set
):
    model, x = as_ours(MODELS.get(name, chain)().to(dtype)), torch.randn(rows, 24, dtype=dtype)
    upstream, zeros = torch.randn_like(model(x)), [*zeros]
    upstream[zeros] = 0
    expected = gradients(model, x.requires_grad_(), upstream)
    x.data[zeros, -1] = poison
    assert_close(got := gradients(model, x, upstream), expected)
    assert got[0].any() and not got[0][zeros].any()


@pytest.mark.parametrize("order", [(1, 0, 2, 3), (2, 1, 0, 3), (0, 3, 2, 1)], ids=str)
@pytest.mark.parametrize("name", [*MODELS, "chain"])
def test_they_are_found_in_any_layout(name, order):
    model, x = as_ours(MODELS.get(name, chain)()), torch.randn(2, 3, 4, 24, requires_grad=True)
    upstream = torch.randn_like(model(x)).permute(order).contiguous().permute(order)
    upstream[1, 2, 3] = 0
    expected = gradients(model, x, upstream)
    x.data[1, 2, 3] = torch.nan
    assert_close(gradients(model, x, upstream), expected)


@pytest.mark.parametrize("gates", [0, 1])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_feed_forward_block(is_transposed, gates):
    def weight(outputs, inputs):
        stored = torch.randn(inputs, outputs) if is_transposed else torch.randn(outputs, inputs)
        return (stored.t() if is_transposed else stored).double().requires_grad_()

    x, last, firsts = weight(40, 6), weight(6, 9), [weight(9, 6) for _ in range(1 + gates)]
    upstream = torch.randn(40, 6).double() * (torch.arange(40) % 3 == 0)[:, None]
    hidden = nn.functional.silu(x @ firsts[0].t()) * (x @ firsts[-1].t()) ** gates
    expected = torch.autograd.grad(hidden @ last.t(), [x, last, *firsts], upstream)
    x.data[1::3] = torch.nan
    output = FeedForwardFunction.apply("silu", x, *[t for w in (last, *firsts) for t in (w, None)])
    assert_close(torch.autograd.grad(output, [x, last, *firsts], upstream), expected)


def test_nan_spreads_from_a_row_whose_gradient_is_not_zero():
    x, upstream = torch.ones(9, 24), torch.ones(9, 19)
    x[4, 5], upstream[3] = torch.nan, 0
    assert gradients(as_ours(nn.Linear(24, 19)), x, upstream)[0][:, 5].isnan().all()


def test_a_row_of_nan_is_not_zero():
    upstream = torch.zeros(9, 19)
    upstream[4, 17] = torch.nan
    [grad, *_] = gradients(as_ours(nn.Linear(24, 19)), torch.ones(9, 24).requires_grad_(), upstream)
    assert grad[4].isnan().all() and not grad[:4].any()
