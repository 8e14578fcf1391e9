import math
from functools import partial

import pytest
import torch
import torch.nn.functional as T
from judge import (
    FLOATS,
    INF,
    LAYOUTS,
    NAN,
    REDUCTIONS,
    assert_near,
    check,
    cross_entropy,
    labels_for,
    leaf,
    restrided,
    run_with_grads,
)
from routes import take_route

import torchnn
from torchnn.functional import softmax_cross_entropy

# Between them: both directions of the lanes, every kind of tail, several windows, both threads.
SHAPES = [(7,), (1, 1), (5, 3), (131, 10), (67, 33), (70, 101), (9, 256), (3, 9001)]
SHAPES += [(2, 5, 3), (3, 21, 9, 8), (2, 150, 37), (12, 70, 11), (40, 6, 2, 1, 2)]
OPTIONS = [
    {},
    {"label_smoothing": 0.2},
    {"label_smoothing": 1.0},
    {"logit_scale": -0.7},
    {"softcap": 3.0},
    {"z_loss": 0.1},
    {"label_smoothing": 0.1, "logit_scale": 2.0, "softcap": 5.0, "z_loss": 0.01},
]


def check_loss(logits, target, weight=None, upstream=None, **options):
    ours, oracle = partial(softmax_cross_entropy, **options), partial(cross_entropy, **options)
    check(ours, oracle, logits, target, weight, upstream=upstream)


def loss_and_grad(logits, target, weight=None, **options):
    logits = logits.detach().requires_grad_()
    loss = softmax_cross_entropy(logits, target, weight, **options)
    return loss.detach(), torch.autograd.grad(loss.sum(), logits)[0]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(loss_device, shape, dtype):
    logits = leaf(*shape, dtype=dtype, device=loss_device, scale=3)
    check_loss(logits, labels_for(logits))
    check_loss(logits, torch.rand_like(logits), reduction="none")


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("shape", [(70, 11), (4, 4200), (2, 70, 9)], ids=str)
def test_options(loss_device, shape, reduction, options):
    logits = leaf(*shape, device=loss_device, scale=2)
    weight, labels = torch.rand(shape[1], device=loss_device) + 0.1, labels_for(logits)
    labels.view(-1)[1::3] = -100
    for target in labels, torch.rand_like(logits):
        check_loss(logits, target, weight, reduction=reduction, **options)
    check_loss(logits, labels, reduction=reduction, **options)


@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_all_options_in_other_dtypes(loss_device, dtype):
    logits = leaf(33, 75, dtype=dtype, device=loss_device)
    check_loss(logits, labels_for(logits), torch.rand(75).to(logits.detach()), **OPTIONS[-1])


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("shape", [(37, 5), (18, 130), (3, 70, 5, 7)], ids=str)
def test_strides(loss_device, shape, layout):
    logits = leaf(*shape, device=loss_device)
    labels, weight = labels_for(logits), torch.rand(shape[1], device=loss_device)
    upstream = restrided(torch.randn(labels.shape, device=loss_device), layout)
    strided = [restrided(t, layout) for t in (logits, labels, weight, torch.rand_like(logits))]
    check_loss(*strided[:3], upstream=upstream, reduction="none")
    check_loss(logits, strided[3])


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_probabilities_and_weight_get_gradients(loss_device, reduction):
    logits = leaf(6, 5, 2, device=loss_device)
    target, weight = torch.rand_like(logits), torch.rand(5, device=loss_device)
    check_loss(logits, target.requires_grad_(), weight.requires_grad_(), reduction=reduction)
    check_loss(logits.detach(), target, weight, label_smoothing=0.3, softcap=2.0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.bool])
def test_integer_labels_and_one_hot(loss_device, dtype):
    logits = leaf(20, 2, device=loss_device)
    labels = labels_for(logits)
    check_loss(logits, labels.to(dtype))
    for one_hot in T.one_hot(labels, 2).to(dtype), T.one_hot(labels, 2):
        check_loss(logits, one_hot)


@pytest.mark.parametrize("other", FLOATS, ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_target_and_weight_of_another_dtype(device, dtype, other):
    logits = leaf(9, 6, dtype=dtype, device=device)
    check_loss(logits, torch.rand(9, 6).to(device, other), torch.rand(6).to(device, other))


def test_one_row_takes_a_label_in_a_list(plain_device):
    logits, label = leaf(4, device=plain_device), torch.tensor([2], device=plain_device)
    torch.testing.assert_close(softmax_cross_entropy(logits, label), T.cross_entropy(logits, label))


def test_ignore_index_may_be_a_class(loss_device):
    logits = leaf(30, 4, device=loss_device)
    check_loss(logits, labels_for(logits), ignore_index=1, label_smoothing=0.1)


@pytest.mark.parametrize("rows", [0, 70])
@pytest.mark.parametrize("classes", [3, 200])
def test_empty_or_wholly_ignored_batch(loss_device, rows, classes):
    logits = leaf(rows, classes, device=loss_device)
    labels = torch.full((rows,), -100, device=loss_device)
    for reduction, expected in ("mean", NAN), ("sum", 0.0):
        loss, grad = loss_and_grad(logits, labels, reduction=reduction)
        assert_near(loss, torch.tensor(expected).double())
        assert torch.equal(grad, torch.zeros_like(logits))


@pytest.mark.parametrize("shape", [(0, 0), (3, 0), (2, 4, 0), (0, 4, 3)], ids=str)
def test_empty_probabilities(device, shape):
    logits = leaf(*shape, device=device)
    for reduction in "sum", "none":
        check_loss(logits, torch.rand_like(logits), reduction=reduction)


@pytest.mark.parametrize("options", [{}, OPTIONS[-1]], ids=["plain", "options"])
@pytest.mark.parametrize("junk", [NAN, INF, -INF])
@pytest.mark.parametrize("classes", [5, 300])
def test_an_ignored_row_counts_for_nothing(loss_device, classes, junk, options):
    clean = leaf(9, classes, device=loss_device)
    labels, dirty = labels_for(clean), clean.detach().clone()
    labels[4], dirty[4] = -100, junk
    for got, expected in zip(*[loss_and_grad(x, labels, **options) for x in (dirty, clean)]):
        assert torch.equal(got, expected)
    upstream = torch.where(labels == -100, NAN, 1.0)
    ours = partial(softmax_cross_entropy, reduction="none", **options)
    [grad] = run_with_grads(ours, (dirty.requires_grad_(), labels), upstream)[1]
    assert grad.isfinite().all() and not grad[4].any()


@pytest.mark.parametrize("classes", [5, 300, 9000])
def test_infinite_and_nan_logits(loss_device, classes):
    logits = torch.randn(9, classes, device=loss_device)
    logits[0, 2] = logits[1, 0] = logits[4] = -INF
    logits[2, -1], logits[3, -1], logits[5, 0] = NAN, INF, NAN
    labels = torch.zeros(9, dtype=torch.int64, device=loss_device)
    for smoothing in 0.0, 0.1:
        check_loss(logits.requires_grad_(), labels, reduction="none", label_smoothing=smoothing)
    losses, grad = loss_and_grad(logits, labels, reduction="none")
    assert losses[0].isfinite() and losses[1] == INF and losses[2:6].isnan().all()
    assert grad[:2].isfinite().all()


def test_zero_probability_silences_minus_infinity(loss_device):
    logits = torch.tensor([[1.0, -INF, 2.0]] * 9, device=loss_device)
    target = torch.tensor([[0.5, 0.0, 0.5]] * 9, device=loss_device)
    loss, grad = loss_and_grad(logits, target)
    expected, expected_grad = loss_and_grad(logits[:, ::2], target[:, ::2])
    torch.testing.assert_close((loss, grad[:, ::2]), (expected, expected_grad))
    assert not grad[:, 1].any()


@pytest.mark.parametrize("place", [0, 10_000, 19_999])
def test_long_masked_row(loss_device, place):
    logits = torch.full((2, 20_000), -INF, device=loss_device)
    logits[:, place] = 1e35
    labels = torch.full((2,), place, device=loss_device)
    for target in labels, T.one_hot(labels, 20_000):
        loss, grad = loss_and_grad(logits, target)
        assert loss == 0 and not grad.any()


@pytest.mark.parametrize("offset", [1e8, -1e8, torch.finfo(torch.float32).min])
def test_large_shared_offset(loss_device, offset):
    logits = torch.full((1, 3), offset, device=loss_device)
    loss, grad = loss_and_grad(logits, torch.tensor([0], device=loss_device))
    assert loss.item() == pytest.approx(math.log(3))
    assert grad[0].tolist() == pytest.approx([-2 / 3, 1 / 3, 1 / 3])


def test_denormal_gaps(loss_device):
    logits = torch.linspace(-103, -80, 600, device=loss_device).reshape(2, 300)
    logits[:, 0] = 0
    check_loss(logits.requires_grad_(), torch.tensor([0, 7], device=loss_device))
    assert (torch.tensor(1e-38) / 4).item() > 0  # flushing ended with the kernel


def test_any_upstream(loss_device):
    logits = leaf(6, 70, device=loss_device)
    labels = labels_for(logits)
    rows = torch.tensor([0, 2, -1, 0.5, 1, 3], device=loss_device)
    check_loss(logits, labels, upstream=rows, reduction="none")
    for scale in 0.0, -1.0, 65536.0:
        check_loss(logits, labels, upstream=torch.tensor(scale, device=loss_device))


def test_float16_range(device):
    logits = torch.tensor([[0.0, 10.0]] * 8192, device=device).half().requires_grad_()
    labels = torch.zeros(8192, dtype=torch.int64, device=device)
    assert softmax_cross_entropy(logits, labels) == 10
    wide = leaf(8192, 500, dtype=torch.float16, device=device)
    check_loss(wide, labels, upstream=torch.tensor(32768.0, device=device))


@pytest.mark.parametrize("label", [5, -1, 2**32 + 1, 2**32 - 100, -(2**63)])
@pytest.mark.parametrize("row", [0, 12, 19_999])
@pytest.mark.parametrize("dtype", FLOATS[:2], ids=str)
def test_label_out_of_range(instruction_set, dtype, row, label):
    labels = torch.zeros(20_000, dtype=torch.int64)
    labels[row] = label
    message = f"target {label} at index {row} is out of range for 5 classes"
    with pytest.raises(IndexError, match=message):
        softmax_cross_entropy(torch.zeros(20_000, 5, dtype=dtype), labels, torch.ones(5))
    with pytest.raises(IndexError, match=message):
        softmax_cross_entropy(torch.zeros(2, 5, 100, 100, dtype=dtype), labels.view(2, 100, 100))


@pytest.mark.parametrize("shape", [(5000, 10), (301, 1000), (5, 30_000), (3, 21, 50, 50)], ids=str)
def test_bits_do_not_depend_on_threads(instruction_set, shape):
    logits = leaf(*shape)
    labels, weight, results = labels_for(logits), torch.rand(shape[1]), []
    for threads in 1, 2, 3, 2:
        torch.set_num_threads(threads)
        results.append(loss_and_grad(logits, labels, weight, label_smoothing=0.1))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)


@pytest.mark.parametrize("scale", [0.1, 1, 10])
@pytest.mark.parametrize("kind", ["labels", "smoothed", "probabilities", "transposed"])
@pytest.mark.parametrize("shape", [(2000, 3), (500, 100), (48, 32_000), (2, 21, 900)], ids=str)
def test_error_is_within_twice_pytorchs(instruction_set, shape, kind, scale):
    logits = restrided(
        leaf(*shape, scale=scale), "reversed" if kind == "transposed" else "contiguous"
    )
    target = torch.randn(shape).softmax(1) if kind == "probabilities" else labels_for(logits)
    options = {"reduction": "none", "label_smoothing": 0.1 * (kind == "smoothed")}
    upstream = torch.ones(shape[0], *shape[2:])

    def results(function, dtype):
        x = logits.detach().to(dtype).requires_grad_()
        t = target.to(dtype) if target.is_floating_point() else target
        loss, grads, _ = run_with_grads(partial(function, **options), (x, t), upstream)
        return loss.detach(), grads[0]

    ours, theirs = (results(f, torch.float32) for f in (softmax_cross_entropy, T.cross_entropy))
    for mine, twin, exact in zip(ours, theirs, results(T.cross_entropy, torch.float64)):
        assert (mine - exact).norm() <= 2 * (twin - exact).norm()


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_keeps_one_buffer_and_returns_the_gradient_in_it(dtype):
    logits, saved = leaf(50, 1000, dtype=dtype), []
    labels = labels_for(logits)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = torchnn.SoftmaxCrossEntropy()(logits, labels)
    assert sum(t.numel() for t in saved if t is not labels) <= 50 * (1000 + 5)
    (3 * loss).backward()
    assert logits.grad.data_ptr() == saved[0].data_ptr() and not logits.grad.requires_grad


@pytest.mark.slow
def test_offsets_beyond_32_bits(plain_device):
    logits = torch.zeros(16_400, 131_072, dtype=torch.bfloat16, device=plain_device)
    logits[-20:].normal_()
    labels = labels_for(logits)
    losses, grad = loss_and_grad(logits, labels, reduction="none")
    alone = loss_and_grad(logits[-20:].clone(), labels[-20:], reduction="none")
    torch.testing.assert_close((losses[-20:], grad[-20:]), alone, rtol=0, atol=0)


def test_a_device_without_a_kernel_makes_as_few_passes_as_pytorch(monkeypatch):
    take_route("eager", monkeypatch)
    logits = leaf(64, 1000)
    labels, passes = labels_for(logits), []
    for loss in softmax_cross_entropy, T.cross_entropy:
        with torch.profiler.profile(record_shapes=True) as profile:
            torch.autograd.grad(loss(logits, labels), logits)
        # These read or write all of a tensor of the logits' size, unlike views and indexing.
        skipped = "detach", "gather", "scatter", "empty", "resize", "to", "as_strided", "nll_loss"
        leaves = [e for e in profile.events() if e.name.startswith("aten::") and not e.cpu_children]
        leaves += [e for e in profile.events() if e.name.startswith("aten::_") and e.cpu_children]
        full = [e.name[6:] for e in leaves if [64, 1000] in e.input_shapes]
        passes.append([name for name in full if not name.startswith(skipped)])
    assert 3 <= len(passes[0]) <= len(passes[1]) + 1, passes


def test_second_derivatives_for_targets_that_sum_to_nothing():
    logits, advantages = leaf(50, 6), torch.randn(50, 6)
    advantages -= advantages.mean(1, keepdim=True)
    results = []
    for loss in softmax_cross_entropy, T.cross_entropy:
        [grad] = torch.autograd.grad(loss(logits, advantages), logits, create_graph=True)
        results.append((grad, *torch.autograd.grad(grad.square().sum(), logits)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-8)
