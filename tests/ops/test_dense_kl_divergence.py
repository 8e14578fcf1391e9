import math
from functools import partial
from itertools import product

import judge
import pytest
import torch
from judge import FLOATS, INF, LAYOUTS, NAN, REDUCTIONS, assert_near, check, leaf, restrided

from torchnn.functional import dense_kl_divergence

each_beta = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])


def ours(x, weight, teacher_x, teacher_weight, bias=None, teacher_bias=None, mask=None, **options):
    more = {"linear_bias": bias, "teacher_bias": teacher_bias, "mask": mask}
    return dense_kl_divergence(x, weight, teacher_x, teacher_weight, **more, **options)


def check_head(*args, upstream=None, **options):
    functions = (partial(f, **options) for f in (ours, judge.dense_kl_divergence))
    check(*functions, *args, upstream=upstream, roundings=4, cancels=True)


def operands(batch=(13,), classes=70, **kind):
    def layer(features):
        weight = leaf(classes, features, scale=0.4, **kind)
        return leaf(*batch, features, **kind), weight, leaf(classes, **kind)

    student, teacher = layer(9), [tensor.detach() for tensor in layer(6)]
    return [*student[:2], *teacher[:2], student[2], teacher[2]]


def with_grads(loss, *leaves):
    return loss, *torch.autograd.grad(loss.sum(), leaves)


@each_beta
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_dtypes_and_options(head_route, loss_device, chunks_of, dtype, beta):
    chunks_of(5)
    args = operands(dtype=dtype, device=loss_device)
    check_head(*args[:4], beta=beta)
    mask = torch.arange(13, device=loss_device) % 3 > 0
    for reduction in REDUCTIONS:
        check_head(*args, mask, beta=beta, temperature=0.6, reduction=reduction)


@each_beta
@pytest.mark.parametrize(("rows", "classes"), [(3, 9001), (300, 3), (70, 130)])
def test_long_rows_and_short_ones(head_route, loss_device, rows, classes, beta):
    check_head(*operands((rows,), classes, device=loss_device), beta=beta, reduction="none")


@pytest.mark.parametrize("batch", [(), (0,), (3, 4), (2, 0)], ids=str)
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_any_rank(head_route, device, batch, reduction):
    mask = torch.randint(2, batch, device=device)  # as a tokenizer gives it
    check_head(*operands(batch, device=device), mask, reduction=reduction)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(head_route, plain_device, chunks_of, layout):
    chunks_of(7)
    check_head(*[restrided(t, layout) for t in operands((4, 5), device=plain_device)], beta=0.5)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_frozen_mix_and_any_upstream(head_route, plain_device, chunks_of, reduction):
    chunks_of(4)
    args = operands((6,), device=plain_device)
    upstream = torch.tensor([0, 2, -1, 0.5, 1, 3] if reduction == "none" else -65536.0)
    for trainable in product([False, True], repeat=3):
        for place, is_trainable in zip((0, 1, 4), trainable):
            args[place].requires_grad_(is_trainable)
        check_head(*args, upstream=upstream.to(plain_device), reduction=reduction)


@pytest.mark.parametrize("beta", [0.0, 0.1, 0.3, 0.7, 1.0])
@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_equal_distributions_give_exactly_zero(head_route, loss_device, dtype, beta):
    x, weight, *_, bias, _ = operands((5,), 1001, dtype=dtype, device=loss_device)
    losses = ours(x, weight, x, weight, bias, bias, beta=beta, temperature=0.7, reduction="none")
    assert not any(result.any() for result in with_grads(losses, x, weight, bias))


@each_beta
def test_a_class_that_both_mask_counts_for_nothing(head_route, loss_device, beta):
    x, weight, teacher_x, teacher_weight, *biases = operands((3,), 9001, device=loss_device)
    masked = torch.arange(9001, device=loss_device) < 8990
    got = ours(
        *(x, weight, teacher_x, teacher_weight),
        *[bias.masked_fill(masked, -INF) for bias in biases],
        beta=beta,
    )
    rest = x, weight[8990:], teacher_x, teacher_weight[8990:], *[bias[8990:] for bias in biases]
    expected = judge.dense_kl_divergence(*[t.double() for t in rest], beta=beta)
    for mine, theirs in zip(*[with_grads(loss, x, weight, biases[0]) for loss in (got, expected)]):
        assert_near(mine, theirs.detach().double(), terms=1)


@pytest.mark.parametrize("gap", [200.0, INF])
def test_distributions_with_nothing_in_common(head_route, loss_device, gap):
    zeros, bias = torch.zeros(2, 1, device=loss_device), torch.tensor([0, -gap], device=loss_device)
    args = zeros, zeros, zeros, zeros, bias.requires_grad_(), bias.detach().flip(0)
    assert ours(*args) == ours(*args, beta=1) == gap
    loss, grad = with_grads(ours(*args, beta=0.5), bias)
    assert loss.item() == pytest.approx(math.log(2)) and not grad.any()
    assert with_grads(ours(*args), bias)[1].tolist() == [1, -1]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("dirty", [(0,), (2,), (0, 2)], ids=str)
def test_masked_rows_count_for_nothing(head_route, loss_device, dirty, reduction):
    args, mask = operands(device=loss_device), torch.arange(13, device=loss_device) % 4 > 0
    spoiled = [a.masked_fill(~mask[:, None], NAN) if i in dirty else a for i, a in enumerate(args)]
    got, expected = (ours(*each, mask, beta=0.4, reduction=reduction) for each in (spoiled, args))
    torch.testing.assert_close(*[with_grads(loss, *args[:2], args[4]) for loss in (got, expected)])


def test_with_every_row_masked_the_mean_is_nan_and_the_gradient_zero(head_route, device):
    args, mask = operands(device=device), torch.zeros(13, dtype=torch.bool, device=device)
    loss, *grads = with_grads(ours(*args, mask), *args[:2], args[4])
    assert loss.isnan() and ours(*args, mask, reduction="sum") == 0
    assert not any(grad.any() for grad in grads)


def test_work_is_only_what_was_asked_for(heads_fused, products):
    args = operands((200,), 20_000)[:4]

    def count(*args, **options):
        products.clear()
        ours(*args, **options).sum().backward()
        return sum(products) / (200 * 20_000)

    assert count(*args) == 3 * 9 + 6
    assert count(*args, mask=torch.arange(200) < 100) == (3 * 9 + 6) / 2
    assert count(*args, reduction="none") == 4 * 9 + 2 * 6


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_teacher_gets_no_gradient_and_may_come_from_inference_mode(
    head_route, plain_device, reduction
):
    x, weight, *teacher = operands(device=plain_device)[:4]
    expected = with_grads(judge.dense_kl_divergence(x, weight, *teacher, reduction=reduction), x)
    with torch.inference_mode():
        inferred = [tensor.clone() for tensor in teacher]
    loss = ours(x, weight, *inferred, reduction=reduction)
    torch.testing.assert_close(with_grads(loss, x), expected)
    ours(x, weight, *[t.requires_grad_() for t in teacher], reduction=reduction).sum().backward()
    assert [t.grad for t in teacher] == [None, None]


@pytest.mark.parametrize("dtypes", [(0, 2), (2, 0), (0, 1), (1, 3)], ids=str)
def test_the_teacher_may_have_another_dtype(head_route, device, dtypes):
    student, teacher = (operands(dtype=FLOATS[i], device=device) for i in dtypes)
    args = *student[:2], *teacher[2:4], student[4], teacher[5]
    expected = judge.dense_kl_divergence(*[t.double() for t in args])
    assert ours(*args).dtype is args[0].dtype
    assert ours(*args).item() == pytest.approx(expected.item(), rel=0.02)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast_saves_no_copy_of_the_teachers_weight(heads_fused, plain_device, reduction):
    args = operands(device=plain_device)
    with torch.autocast(plain_device, torch.bfloat16):
        loss = ours(*args, reduction=reduction)
    expected = judge.dense_kl_divergence(
        *[t.bfloat16().double() for t in args], reduction=reduction
    )
    for got, wanted in zip(with_grads(loss, *args[:2]), with_grads(expected, *args[:2])):
        assert (got - wanted).norm() < 0.02 * wanted.norm()

    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda _: None)
    with torch.autocast(plain_device, torch.bfloat16), hooks:
        ours(*args, reduction=reduction)
    assert {t.data_ptr() for t in saved if t.shape == args[3].shape} == {args[3].data_ptr()}


def test_autocast_casts_the_teachers_weight_once(head_route):
    args = operands()
    with torch.profiler.profile(record_shapes=True) as profile, torch.autocast("cpu"):
        loss = ours(*args)
    casts = [event.input_shapes[0] for event in profile.events() if event.name == "aten::_to_copy"]
    assert casts.count([*args[3].shape]) == 1
    expected = judge.dense_kl_divergence(*[t.bfloat16().double() for t in args])
    assert loss.item() == pytest.approx(expected.item(), rel=0.02)


BAD = {
    "vocabularies must be equal, but linear_weight has 70 classes and teacher_weight has 69": (
        lambda x, w, tx, tw: ours(x, w, tx, tw[1:])
    ),
    r"teacher_input must have input's positions \(13,\)": lambda x, w, tx, tw: ours(
        x, w, tx[1:], tw
    ),
    r"teacher_weight must have shape \(outputs, 6\)": lambda x, w, tx, tw: ours(x, w, tx, w),
    r"mask must have shape \(13,\)": lambda *args: ours(*args, mask=torch.ones(12)),
    "mask must hold only 0 and 1, got -100": lambda *args: ours(
        *args, mask=torch.full((13,), -100)
    ),
    "temperature must be positive": lambda *args: ours(*args, temperature=0),
    "beta must be between 0 and 1": lambda *args: ours(*args, beta=NAN),
    "reduction must be": lambda *args: ours(*args, reduction="batchmean"),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(ValueError, match=message):
        BAD[message](*operands()[:4])


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_teacher():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    (x, weight, teacher_x, *_), teacher = operands(), torch.nn.Linear(6, 70)
    quantize_(teacher, Int8WeightOnlyConfig())
    args = x, weight, teacher_x, teacher.weight, None, teacher.bias, torch.arange(13) > 2
    losses = (f(*args, beta=0.5) for f in (ours, judge.dense_kl_divergence))
    torch.testing.assert_close(*[with_grads(loss, x, weight) for loss in losses])


@pytest.mark.filterwarnings("ignore")
@each_beta
def test_equals_trl(beta):
    from trl.experimental.gkd import GKDTrainer

    x, weight, teacher_x, teacher_weight = operands((3, 5))[:4]
    labels, options = torch.randint(2, (3, 5)) * -100, {"beta": beta, "temperature": 2.0}
    theirs = GKDTrainer.generalized_jsd_loss(
        x @ weight.t(), teacher_x @ teacher_weight.t(), labels, **options
    )
    mine = ours(x, weight, teacher_x, teacher_weight, mask=labels != -100, **options)
    torch.testing.assert_close(with_grads(mine, x, weight), with_grads(theirs, x, weight))
