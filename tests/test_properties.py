"""Random shapes, strides, dtypes, options and non-finite values, against the float64 oracles.

TORCHNN_EXAMPLES sets the number of cases a test.
"""

from functools import partial

import judge
import torch
import torch.nn.functional as T
from cases import JUNK, Case, sizes
from hypothesis import given
from hypothesis import strategies as st
from judge import FLOATS, NAN, REDUCTIONS, check

import torchnn.functional as F
from torchnn import ops
from torchnn.heads import plan

options = st.fixed_dictionaries(
    {"reduction": st.sampled_from(REDUCTIONS)},
    optional={
        "label_smoothing": st.sampled_from([0.1, 0.5]),
        "logit_scale": st.sampled_from([0.5, 2.0]),
        "softcap": st.sampled_from([1.0, 30.0]),
        "z_loss": st.sampled_from([1e-4, 0.1]),
    },
)


@given(st.data(), options)
def test_softmax_cross_entropy(data, options):
    case = Case(data)
    logits = case.tensor(*case.shape(), junk=JUNK)
    target, weight = case.target(logits), case.class_weight(logits.shape[1])

    def oracle(x, t, w):
        if t.dim() < x.dim():  # an ignored row counts for nothing, whatever it holds
            x = torch.where(t.unsqueeze(1) == -100, 0, x)
        return judge.cross_entropy(x, t, w, **options)

    if "z_loss" in options and not logits.isfinite().all():
        logits = logits.detach().nan_to_num(0, 0, 0)  # the oracle's logsumexp has its own NaNs
    check(partial(F.softmax_cross_entropy, **options), oracle, logits, target, weight, cancels=True)


@given(st.data(), options)
def test_dense_cross_entropy(head_route, monkeypatch, data, options):
    case = Case(data)
    rows, classes = case.shape()[:2]
    x, linear_weight, bias = layer(case, rows, classes)
    target = case.target(torch.empty(rows, classes))

    def ours(x, linear_weight, target, bias, weight):
        return F.dense_cross_entropy(
            x, linear_weight, target, linear_bias=bias, weight=weight, **options
        )

    oracle = partial(judge.dense_cross_entropy, **options)
    monkeypatch.setattr(plan, "CHUNK_BYTES", case.pick([2000, 50_000, 1 << 26]))
    check(
        ours,
        oracle,
        x,
        linear_weight,
        target,
        bias,
        case.class_weight(classes),
        roundings=3,
        cancels=True,
    )


def layer(case, rows, classes):
    features = case.draw(sizes)
    weight = case.tensor(classes, features, values=lambda s: torch.randn(s) / features**0.5)
    return case.tensor(rows, features), weight, case.pick([None, case.tensor(classes)])


@given(st.data(), options)
def test_dense_log_probs(head_route, monkeypatch, data, options):
    case = Case(data)
    rows, classes = case.shape()[:2]
    x, weight, bias = layer(case, rows, classes)
    labels = torch.randint(-1, classes, (rows,))
    options = {name: options[name] for name in options.keys() & {"logit_scale", "softcap"}}

    def ours(x, weight, labels, bias):
        more = {"linear_bias": bias, "ignore_index": -1, "return_entropy": True}
        return torch.stack(F.dense_log_probs(x, weight, labels, **more, **options), -1)

    oracle = partial(judge.dense_log_probs, ignore_index=-1, **options)
    monkeypatch.setattr(plan, "CHUNK_BYTES", case.pick([2000, 50_000, 1 << 26]))
    check(ours, oracle, x, weight, labels, bias, roundings=3, cancels=True)


@given(st.data(), st.sampled_from(REDUCTIONS), st.sampled_from([0, 0.1, 0.5, 0.9, 1]))
def test_dense_kl_divergence(monkeypatch, data, reduction, beta):
    case = Case(data)
    rows, classes = case.shape()[:2]
    x, weight, bias = layer(case, rows, classes)
    teacher = [t if t is None else t.detach() for t in layer(case, rows, classes)]
    mask = case.pick([None, torch.rand(rows) < 0.7])
    options = {"temperature": case.pick([0.5, 1, 3]), "beta": beta, "reduction": reduction}

    def ours(x, weight, teacher_x, teacher_weight, bias, teacher_bias, mask):
        more = {"linear_bias": bias, "teacher_bias": teacher_bias, "mask": mask}
        return F.dense_kl_divergence(x, weight, teacher_x, teacher_weight, **more, **options)

    oracle = partial(judge.dense_kl_divergence, **options)
    monkeypatch.setattr(plan, "CHUNK_BYTES", case.pick([2000, 50_000, 1 << 26]))
    check(ours, oracle, x, weight, *teacher[:2], bias, teacher[2], mask, roundings=3, cancels=True)


@given(st.data())
def test_dense(data):
    case = Case(data)
    (rows, inputs, *more), outputs = case.shape(), case.draw(sizes)
    x, weight = case.tensor(*more, rows, inputs, junk=(NAN,)), case.tensor(outputs, inputs)
    bias = case.pick([None, case.tensor(outputs)])
    check(F.dense, T.linear, x, weight, bias, roundings=2, cancels=True)


@given(st.data(), st.lists(st.sampled_from(["none", "sigmoid"]), min_size=1, max_size=4))
def test_sequential(data, activations):
    case = Case(data)
    rows, width = case.shape()[:2]
    args = [case.tensor(rows, width)]
    for _ in activations:
        inputs, width = width, case.draw(sizes)
        args += (
            case.tensor(width, inputs, values=lambda s: torch.randn(s) / s[1]),
            case.tensor(width),
        )

    def oracle(x, *parameters):
        for activation, weight, bias in zip(activations, parameters[::2], parameters[1::2]):
            x = T.linear(x, weight, bias)
            x = x.sigmoid() if activation == "sigmoid" else x
        return x

    ours = partial(ops.SequentialFunction.apply, tuple(activations))
    # A loss scale, without which float16's hidden gradients underflow, as they do in PyTorch.
    upstream = (64 * torch.randn(rows, width)).to(case.dtype)
    check(ours, oracle, *args, upstream=upstream, roundings=3, cancels=True)


@given(st.data())
def test_softmax(data):
    case = Case(data)
    x = case.tensor(*case.shape(), junk=JUNK)
    dim = case.draw(st.integers(-x.dim(), x.dim() - 1))
    check(partial(F.softmax, dim=dim), lambda x: x.softmax(dim), x, roundings=2, cancels=True)


@given(st.data(), st.sampled_from(REDUCTIONS))
def test_squared_error(data, reduction):
    case = Case(data)
    shape = case.shape()
    ours, twin = (partial(f, reduction=reduction) for f in (F.squared_error, T.mse_loss))
    check(ours, twin, case.tensor(*shape, junk=JUNK), case.tensor(*shape, junk=JUNK))


@given(st.data(), st.sampled_from(REDUCTIONS))
def test_categorical_cross_entropy_and_accuracy(data, reduction):
    case = Case(data)
    p = case.tensor(*case.shape(), values=lambda s: 0.9 * torch.rand(s) + 0.01, junk=(0.0, 1.0))
    target = case.target(p)
    if target.dim() < p.dim():
        predicted = p.argmax(1) if p.shape[1] > 1 else p[:, 0] > 0
        expected = (predicted == target)[target != -100].float().mean()
        torch.testing.assert_close(F.accuracy(p, target), expected, equal_nan=True)
        target = target.clamp_min(0)
    ours, oracle = (
        partial(f, reduction=reduction, eps=2**-12)
        for f in (F.categorical_cross_entropy, judge.categorical_cross_entropy)
    )
    check(ours, oracle, p, target)


@given(st.data())
def test_arguments_at_random_give_a_result_or_a_clear_error(data):
    def anything():
        shape = data.draw(st.lists(st.integers(0, 3), max_size=3))
        dtype = data.draw(st.sampled_from([*FLOATS, torch.int64, torch.uint8, torch.bool]))
        return torch.randint(-1, 4, shape).to(dtype)

    counts = {"dense": 3, "dense_cross_entropy": 3, "softmax_cross_entropy": 2, "accuracy": 2}
    counts |= {"squared_error": 2, "categorical_cross_entropy": 2}
    counts |= {"absolute_error": 2, "huber_error": 2, "sigmoid_cross_entropy": 3, "batch_norm": 5}
    counts |= {"scaled_dot_product_attention": 4, "dense_log_probs": 3, "dense_kl_divergence": 4}
    name = data.draw(st.sampled_from(F.__all__))
    args = [anything() for _ in range(counts.get(name, 1))]
    if name in ("layer_norm", "rms_norm"):
        args += anything().shape, anything()
    try:
        result = getattr(F, name)(*args)
    except (TypeError, ValueError, IndexError) as error:
        names = "input", "target", "weight", "bias", "running"
        names = ("query", "key", "value", "attn_mask") if "attention" in name else names
        assert any(word in str(error) for word in names)
    else:
        assert isinstance(result, torch.Tensor)
