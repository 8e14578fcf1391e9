import math
from functools import partial
from itertools import product

import judge
import pytest
import torch
from judge import FLOATS, INF, LAYOUTS, NAN, assert_near, check, leaf, restrided

from torchnn.functional import dense_log_probs

EXTRAS = {"logit_scale": 1.5, "softcap": 4.0}


def ours(x, weight, target, bias=None, **options):
    results = dense_log_probs(x, weight, target, linear_bias=bias, return_entropy=True, **options)
    return torch.stack(results, -1)


def alone(x, weight, target, bias=None, **options):
    return dense_log_probs(x, weight, target, linear_bias=bias, **options)


def check_both(*args, **options):
    oracle = partial(judge.dense_log_probs, **options)
    check(partial(ours, **options), oracle, *args, roundings=4, cancels=True)
    check(partial(alone, **options), lambda *a: oracle(*a)[..., 0], *args, roundings=4)


def operands(batch=(13,), features=9, classes=70, **kind):
    labels = torch.randint(classes, batch).to(kind.get("device", "cpu"))
    x, weight = leaf(*batch, features, **kind), leaf(classes, features, scale=0.3, **kind)
    return [x, weight, labels, leaf(classes, **kind)]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dtypes_and_options(head_route, loss_device, chunks_of, dtype):
    chunks_of(5)
    x, weight, labels, bias = operands(dtype=dtype, device=loss_device)
    check_both(x, weight, labels)
    labels[::3] = 7
    check_both(x, weight, labels, bias, ignore_index=7, **EXTRAS)


@pytest.mark.parametrize(("rows", "classes"), [(3, 9001), (300, 3), (70, 130), (1, 1)])
def test_long_rows_and_short_ones(head_route, loss_device, rows, classes):
    x, weight, labels, bias = operands((rows,), 4, classes, device=loss_device)
    labels[0], labels[-1] = 0, classes - 1
    check_both(x, weight, labels, bias)


@pytest.mark.parametrize("batch", [(), (0,), (3, 4), (2, 0)], ids=str)
def test_any_rank(head_route, device, batch):
    x, weight, labels, bias = operands(batch, device=device)
    check_both(x, weight, labels.int(), bias)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(head_route, plain_device, chunks_of, layout):
    chunks_of(7)
    args = [restrided(t, layout) for t in operands((4, 5), device=plain_device)]
    check(ours, judge.dense_log_probs, *args, roundings=4, cancels=True)


@pytest.mark.parametrize("used", [0, 1], ids=["log-probabilities", "entropy"])
def test_one_result_alone_and_every_frozen_mix(head_route, plain_device, used):
    x, weight, labels, bias = operands(device=plain_device)
    for trainable in product([False, True], repeat=3):
        a, w, b = (t.detach().requires_grad_(r) for t, r in zip((x, weight, bias), trainable))
        check(
            lambda a, w, t, b: dense_log_probs(a, w, t, linear_bias=b, return_entropy=True)[used],
            lambda *args: judge.dense_log_probs(*args)[..., used],
            *(a, w, labels, b),
            roundings=4,
        )
        check(alone, lambda *args: judge.dense_log_probs(*args)[..., 0], a, w, labels, b)


def test_a_masked_class_counts_for_nothing(head_route, loss_device):
    x, weight, labels, bias = operands((3,), 4, 9001, device=loss_device)
    masked = torch.arange(9001, device=loss_device) < 8990
    labels = labels % 11
    got = ours(x, weight, labels + 8990, bias.masked_fill(masked, -INF))
    expected = judge.dense_log_probs(
        x.double(), weight[8990:].double(), labels, bias[8990:].double()
    )
    for mine, theirs in zip(
        *[(r, *torch.autograd.grad(r.sin().sum(), (x, weight, bias))) for r in (got, expected)]
    ):
        assert_near(mine, theirs.detach().double(), terms=1)


def test_a_large_shared_offset(head_route, loss_device):
    x, weight = torch.ones(1, 1, device=loss_device), torch.full((3, 1), 1e8, device=loss_device)
    got = ours(x, weight, torch.tensor([1], device=loss_device))
    assert_near(got, torch.tensor([[-math.log(3), math.log(3)]], dtype=torch.float64))


@pytest.mark.parametrize("function", [ours, alone])
def test_ignored_rows_are_zero_whatever_they_hold(head_route, loss_device, function):
    x, weight, labels, bias = operands(device=loss_device)
    labels[3:9] = -100
    dirty = x.detach().masked_fill((labels == -100)[:, None], NAN).requires_grad_()
    results = []
    for rows in dirty, x:
        output = function(rows, weight, labels, bias)
        results.append((output, torch.autograd.grad(output.sum(), [rows, weight, bias])))
        assert not output[3:9].any() and not output[3:9].signbit().any()
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("function", [ours, alone])
def test_rows_with_no_upstream_add_nothing(heads_fused, plain_device, function, is_frozen):
    x, weight, labels, _ = operands(device=plain_device)
    leaves, results = [weight.requires_grad_(not is_frozen)][is_frozen:], []
    for rows in x.detach().index_fill(0, labels.new_tensor([0]), NAN).requires_grad_(), x:
        loss = function(rows, weight, labels)[1:].sum()
        results.append(torch.autograd.grad(loss, [rows, *leaves]))
    torch.testing.assert_close(*results)


def test_work_is_only_what_was_asked_for(heads_fused, products):
    x, weight, labels, _ = operands((200,), 90, 2000)

    def count(function, weight, used=200):
        products.clear()
        function(x, weight, labels)[:used].sum().backward()
        return sum(products) / (200 * 90 * 2000)

    assert count(ours, weight) == count(alone, weight) == 4
    assert count(ours, weight, 100) == count(alone, weight, 100) == 2.5
    assert (count(ours, weight.detach()), count(alone, weight.detach())) == (3, 2)


@pytest.mark.parametrize("return_entropy", [False, True])
def test_bad_input(head_route, return_entropy):
    x, weight, labels, _ = operands()
    function = partial(dense_log_probs, x, weight, return_entropy=return_entropy)
    with pytest.raises(IndexError, match="target 70 at index 4 is out of range for 70 classes"):
        function(labels.index_fill(0, torch.tensor([4]), 70))
    with pytest.raises(ValueError, match=r"target must hold labels of shape \(13,\)"):
        function(torch.rand(13, 70))
    with pytest.raises(TypeError, match="must be integer"):
        function(labels.float())
    with pytest.raises(ValueError, match="softcap must be positive"):
        function(labels, softcap=0)
    with pytest.raises(ValueError, match="target must hold labels"):
        dense_log_probs(x[0], weight[:1], labels[:1].float(), return_entropy=return_entropy)


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_weight():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    (x, _, labels, _), layer = operands(), torch.nn.Linear(9, 70)
    quantize_(layer, Int8WeightOnlyConfig())
    args = x.detach(), layer.weight, labels, layer.bias
    expected = judge.dense_log_probs(*args)
    torch.testing.assert_close((ours(*args), alone(*args)), (expected, expected[:, 0]))


@pytest.mark.filterwarnings("ignore")
def test_equals_trl(head_route):
    from trl.trainer.utils import entropy_from_logits, selective_log_softmax

    x, weight, labels, bias = operands((3, 5))
    logits = torch.nn.functional.linear(x, weight, bias) / 0.7
    theirs = torch.stack([selective_log_softmax(logits, labels), entropy_from_logits(logits)], -1)
    results = ours(x, weight, labels, bias, logit_scale=1 / 0.7), theirs
    torch.testing.assert_close(
        *[(r, torch.autograd.grad(r.sin().sum(), (x, weight, bias))) for r in results]
    )


@pytest.mark.parametrize("function", [ours, alone])
def test_the_labels_may_be_refilled_before_backward(head_route, function):
    x, weight, labels, _ = operands()
    expected = judge.dense_log_probs(x, weight, labels.clone())
    expected = expected if function is ours else expected[..., 0]
    got = function(x, weight, labels)
    labels.zero_()
    grads = [torch.autograd.grad(each.sum(), (x, weight)) for each in (got, expected)]
    torch.testing.assert_close(*grads)
