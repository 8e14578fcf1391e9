from functools import partial

import pytest
import torch
import torch.nn.functional as T
from cases import Case
from elementwise_loss import ElementwiseLoss
from hypothesis import given
from hypothesis import strategies as st
from judge import FLOATS, REDUCTIONS, check, leaf

import torchnn.functional as F

BOTH = F.sigmoid_cross_entropy, T.binary_cross_entropy_with_logits


class TestSigmoidCrossEntropy(ElementwiseLoss):
    ours, twin = map(staticmethod, BOTH)
    targets, cancels = staticmethod(torch.rand), True


def check_weighted(reduction, *tensors):
    def call(function, x, target, weight, pos_weight):
        return function(x, target, weight, reduction=reduction, pos_weight=pos_weight)

    check(*[partial(call, f) for f in BOTH], *tensors, cancels=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_weights(device, dtype):
    x, target = leaf(6, 3, 19, dtype=dtype, device=device), torch.rand(6, 3, 19).to(device, dtype)
    for reduction, shape in zip(2 * REDUCTIONS, [(), (1,), (19,), (3, 1), (6, 1, 19), x.shape]):
        for weight_dtype in dtype, torch.float64, torch.int64:
            weight = torch.randint(1, 5, shape).to(device, weight_dtype)
            check_weighted(reduction, x, target.requires_grad_(), weight, None)
            check_weighted(reduction, x, target, None, weight)


@given(st.data(), st.sampled_from(REDUCTIONS))
def test_weights_at_random(data, reduction):
    case = Case(data)
    x = case.tensor(*case.shape())

    def weight():
        shape = [case.pick([size, 1]) for size in x.shape[case.pick(range(x.dim() + 1)) :]]
        return case.tensor(*shape, values=lambda s: 3 * torch.rand(s), trainable=False)

    check_weighted(reduction, x, case.tensor(*x.shape, values=torch.rand), weight(), weight())


def with_slope(function, x, target):
    loss = function(x.requires_grad_(), target, reduction="none")
    return torch.stack([loss, *torch.autograd.grad(loss.sum(), x)])


@pytest.mark.parametrize("label", [0, 1])
@pytest.mark.parametrize(("dtype", "far"), [(torch.float32, 87), (torch.float64, 700)])
def test_the_stated_error(instruction_set, dtype, far, label):
    x = torch.cat([torch.linspace(-far, far, 50_000, dtype=dtype), torch.randn(50_000)])
    sign = 1 - 2 * label
    z = sign * x.double()
    exact = torch.stack([-T.logsigmoid(-z), sign * z.sigmoid()])
    got = with_slope(F.sigmoid_cross_entropy, x, torch.full_like(x, label))
    torch.testing.assert_close(got.double(), exact, rtol=4 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.parametrize("scale", [1e-20, 0.01, 1, 30])
def test_error_is_within_twice_pytorchs(instruction_set, scale):
    x, target = scale * torch.randn(20_000), torch.rand(20_000)
    exact = with_slope(BOTH[1], x.double(), target.double())
    ours, theirs = ((with_slope(f, x, target) - exact).abs().amax(1) for f in BOTH)
    assert (ours <= 2 * theirs).all()


@pytest.mark.parametrize("name", ["weight", "pos_weight"])
def test_bad_weights(name):
    for error, message, weight in [
        (ValueError, r"must broadcast to input's shape \(4, 1\), got \(4,\)", torch.ones(4)),
        (ValueError, "must broadcast", torch.ones(1, 4, 1)),
        (ValueError, "has no gradient", leaf(1)),
        (ValueError, "is on meta", torch.ones(1, device="meta")),
        (TypeError, "must be a Tensor, got float", 2.0),
    ]:
        with pytest.raises(error, match=f"^{name} {message}"):
            F.sigmoid_cross_entropy(leaf(4, 1), leaf(4, 1), **{name: weight})
