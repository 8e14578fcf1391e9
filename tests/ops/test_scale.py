"""`logit_scale` as a tensor."""

import pickle

import judge
import pytest
import torch
from judge import FLOATS, INF, NAN, check, leaf
from torch import nn

import torchnn
import torchnn.functional as F

# Each takes x, W, labels, a bias and the scale.
PAIRS = {
    "loss": (
        lambda x, w, y, b, s: F.softmax_cross_entropy(x, y, logit_scale=s, softcap=5.0),
        lambda x, w, y, b, s: judge.cross_entropy(x, y, logit_scale=s, softcap=5.0),
    ),
    "head": (
        lambda x, w, y, b, s: F.dense_cross_entropy(x, w, y, linear_bias=b, logit_scale=s),
        lambda x, w, y, b, s: judge.dense_cross_entropy(x, w, y, b, logit_scale=s),
    ),
    "entropy": (
        lambda x, w, y, b, s: F.dense_log_probs(
            x, w, y, linear_bias=b, logit_scale=s, return_entropy=True
        )[1],
        lambda x, w, y, b, s: judge.dense_log_probs(x, w, y, b, logit_scale=s)[..., 1],
    ),
}


@pytest.mark.parametrize("value", [1.7, [-0.5], [[0.0]]], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", PAIRS)
def test_it_gets_its_gradient(head_route, plain_device, name, dtype, value):
    kind = {"dtype": dtype, "device": plain_device}
    x, labels = leaf(13, 9, **kind), torch.randint(9, (13,), device=plain_device)
    layer = [leaf(20, 9, scale=0.3, **kind), leaf(20, **kind)]
    weight, bias = (tensor.requires_grad_(name != "loss") for tensor in layer)
    scale = torch.tensor(value, **kind, requires_grad=True)
    check(*PAIRS[name], x, weight, labels, bias, scale, roundings=4, cancels=True)


@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("value", [100.0, -100.0])
@pytest.mark.parametrize("name", ["head", "entropy"])
def test_float16_does_not_overflow_where_a_number_would_not(head_route, name, value, autocasts):
    x, weight = (16 * torch.randn(13, 9)).half(), (2e-4 * torch.randn(20, 9)).half()
    x[:, 0], weight[:, 0] = 2000, 0
    labels, (ours, twin) = torch.randint(20, (13,)), PAIRS[name]
    scale = torch.tensor(value, requires_grad=True)
    layer = (x.float(), weight.float()) if autocasts else (x, weight)
    with torch.autocast("cpu", torch.float16, enabled=autocasts):
        got = ours(*layer, labels, None, scale).float()
    expected = twin(x.double(), weight.double(), labels, None, scale.double()).float()
    results = [(each, torch.autograd.grad(each.sum(), scale)) for each in (got, expected)]
    torch.testing.assert_close(*results, rtol=0.01, atol=1e-5)


@pytest.mark.parametrize("name", PAIRS)
def test_an_ignored_row_does_not_reach_it(head_route, plain_device, name):
    x, weight = torch.randn(5, 9, device=plain_device), torch.randn(9, 9, device=plain_device)
    labels, scale = torch.tensor([-100, 1, 2, 3, 4], device=plain_device), leaf()
    x[0] = NAN
    ours, twin = PAIRS[name]
    losses = ours(x, weight, labels, None, scale), twin(x[1:], weight, labels[1:], None, scale)
    torch.testing.assert_close(*[torch.autograd.grad(loss.sum(), scale) for loss in losses])


def test_a_masked_logit_does_not_reach_it():
    similarities, labels, scale = torch.randn(4, 4), torch.tensor([1, 0, 3, 2]), leaf().detach()
    scale = scale.abs().requires_grad_()
    ours = F.softmax_cross_entropy(
        similarities.clone().fill_diagonal_(-INF), labels, logit_scale=scale
    )
    twin = judge.cross_entropy((scale * similarities).masked_fill(torch.eye(4) == 1, -INF), labels)
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, scale)) for loss in (ours, twin)])


@pytest.mark.parametrize("is_set_later", [False, True])
def test_a_parameter_is_registered_stored_and_trained(is_set_later):
    scale = nn.Parameter(torch.tensor(2.0))
    criterion = torchnn.SoftmaxCrossEntropy(logit_scale=1.0 if is_set_later else scale)
    if is_set_later:
        criterion.logit_scale = scale
    assert pickle.loads(pickle.dumps(criterion)).state_dict() == {"logit_scale": 2}

    model, x, labels = nn.Linear(4, 3), torch.randn(8, 4), torch.randint(3, (8,))
    [grad] = torch.autograd.grad(judge.cross_entropy(model(x), labels, logit_scale=scale), scale)
    optimizer = torch.optim.SGD([*model.parameters(), *criterion.parameters()], lr=0.5)
    torchnn.TrainStep(model, criterion, optimizer)(x, labels)
    torch.testing.assert_close(scale.detach(), 2 - 0.5 * grad)


def test_bad_scales():
    x, labels = torch.randn(3, 4), torch.tensor([0, 1, 2])
    with pytest.raises(ValueError, match=r"logit_scale must have one element, got shape \(2,\)"):
        F.softmax_cross_entropy(x, labels, logit_scale=torch.ones(2))
    with pytest.raises(TypeError, match="logit_scale must be float32"):
        F.softmax_cross_entropy(x, labels, logit_scale=torch.tensor(2))
