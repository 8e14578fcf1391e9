from functools import partial

import judge
import pytest
import torch
import torch.nn.functional as T
from judge import FLOATS, LAYOUTS, NAN, REDUCTIONS, check, labels_for, restrided

from torchnn.functional import categorical_cross_entropy


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "shape", [(5,), (0, 3), (300, 7), (3, 9001), (3, 4, 5, 8), (2, 70, 19)], ids=str
)
def test_against_the_formula(device, shape, dtype, reduction):
    p = (0.9 * torch.rand(shape) + 0.05).to(device, dtype).requires_grad_()
    ours, oracle = (
        partial(f, reduction=reduction)
        for f in (categorical_cross_entropy, judge.categorical_cross_entropy)
    )
    labels = labels_for(p)
    one_hot = T.one_hot(labels, shape[len(shape) > 1]).movedim(-1, int(len(shape) > 1))
    for target in labels, labels.byte(), one_hot.bool():
        check(ours, oracle, p, target)
    check(ours, oracle, p, torch.rand_like(p).requires_grad_())


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("shape", [(37, 5), (18, 130), (3, 2, 64)], ids=str)
def test_strides(device, shape, layout):
    p = restrided(torch.rand(shape, device=device).requires_grad_(), layout)
    for target in labels_for(p), torch.rand_like(p):
        target = restrided(target, layout)
        check(categorical_cross_entropy, judge.categorical_cross_entropy, p, target)


def test_nan_counts_only_where_it_is_read(device):
    p = torch.tensor([[NAN, 0.5], [NAN, 0.5], [0.2, 0.8]], device=device, requires_grad=True)
    losses = categorical_cross_entropy(p, torch.tensor([0, 1, 1]).to(device), reduction="none")
    losses.sum().backward()
    expected = torch.tensor([NAN, 0.5, 0.8]), torch.tensor([[NAN, 0], [0, -2], [0, -1.25]])
    torch.testing.assert_close(((-losses).exp().cpu(), p.grad.cpu()), expected, equal_nan=True)


def test_the_gradient_is_zero_where_the_clip_holds(device):
    p = torch.tensor([[0.0, 1.0], [0.01, 0.99], [0.5, 0.5]], device=device)
    ours = partial(categorical_cross_entropy, eps=0.1)
    oracle = partial(judge.categorical_cross_entropy, eps=0.1)
    for target in torch.tensor([0, 1, 1], device=device), torch.ones_like(p):
        check(ours, oracle, p.requires_grad_(), target)


@pytest.mark.parametrize("label", [-100, -1, 3])
def test_bad_label(label):
    with pytest.raises(IndexError, match=f"target {label} at index 1 is out of range for 3"):
        categorical_cross_entropy(torch.rand(2, 3), torch.tensor([0, label]))


@pytest.mark.parametrize("other", [0.5, float("nan")])
@pytest.mark.parametrize("logit", [-0.3, 2.0])
@pytest.mark.parametrize("shape", [(1, 2), (20_000, 3), (4, 9001)], ids=str)
def test_logits_are_refused(instruction_set, shape, logit, other):
    p = torch.full(shape, other)
    p[-1, -1] = logit
    with pytest.raises(ValueError, match=f"holds {logit:g}. For logits, use softmax_cross_entropy"):
        categorical_cross_entropy(p, labels_for(p))
