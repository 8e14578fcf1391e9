from copy import deepcopy
from functools import partial
from itertools import product

import judge
import pytest
import torch
from judge import FLOATS, LAYOUTS, NAN, REDUCTIONS, assert_near, check, leaf, restrided
from routes import limit_products
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchnn
import torchnn.functional as F
from torchnn.core.product import ANY_PRODUCT
from torchnn.functional import dense_cross_entropy
from torchnn.heads import plan

EVERYTHING = {"label_smoothing": 0.1, "logit_scale": 1.5, "softcap": 4.0, "z_loss": 0.02}


def ours(x, linear_weight, target, linear_bias=None, weight=None, **options):
    return dense_cross_entropy(
        x, linear_weight, target, linear_bias=linear_bias, weight=weight, **options
    )


def check_head(*args, upstream=None, cancels=False, **options):
    # Half precision may round the logits and their gradient, as Dense and the loss would.
    oracle = partial(judge.dense_cross_entropy, **options)
    check(partial(ours, **options), oracle, *args, upstream=upstream, roundings=4, cancels=cancels)


def operands(batch=(23,), features=9, classes=70, **kind):
    labels = torch.randint(max(classes, 1), batch).to(kind.get("device", "cpu"))
    x, linear_weight = leaf(*batch, features, **kind), leaf(classes, features, scale=0.3, **kind)
    return [x, linear_weight, labels, leaf(classes, **kind)]


@pytest.mark.parametrize("rows", [5, 1000], ids=["chunks", "whole"])
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_targets_and_options(head_route, loss_device, chunks_of, dtype, reduction, rows):
    chunks_of(rows)
    x, linear_weight, labels, bias = operands((13,), dtype=dtype, device=loss_device)
    weight, ignoring = torch.rand(70).to(x.detach()), labels.masked_fill(labels % 3 == 0, -100)
    check_head(x, linear_weight, labels, reduction=reduction)
    for target in ignoring, torch.rand(13, 70).softmax(1).to(x.detach()):
        check_head(x, linear_weight, target, bias, weight, reduction=reduction, **EVERYTHING)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_large_enough_for_blocks_and_threads(head_route, device, chunks_of, dtype):
    chunks_of(70)
    args = operands((150,), 270, 1100, dtype=dtype, device=device)
    check_head(*args)
    args[2][1::3] = -100  # enough to be worth leaving out
    check_head(*args)


@pytest.mark.parametrize("batch", [(), (1,), (0,), (3, 4), (2, 0), (2, 3, 2)], ids=str)
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_any_rank(head_route, device, batch, reduction):
    x, linear_weight, labels, bias = operands(batch, device=device)
    for target in labels, labels.int(), nn.functional.one_hot(labels, 70).bool():
        check_head(x, linear_weight, target, bias, reduction=reduction)


@pytest.mark.parametrize(("features", "classes"), [(0, 4), (1, 4), (4, 1)])
def test_degenerate_layers(head_route, device, features, classes):
    check_head(*operands((5,), features, classes, device=device))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(head_route, device, chunks_of, layout):
    chunks_of(7)
    for batch in (23,), (4, 5):
        check_head(*[restrided(t, layout) for t in operands(batch, device=device)], cancels=True)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_every_frozen_mix(head_route, device, chunks_of, reduction):
    chunks_of(10)
    x, linear_weight, _, bias = operands(device=device)
    tensors = x, linear_weight, torch.rand(23, 70, device=device), bias, torch.rand_like(bias)
    for trainable in product([False, True], repeat=5):
        check_head(
            *[t.detach().requires_grad_(r) for t, r in zip(tensors, trainable)], reduction=reduction
        )


def test_any_upstream(head_route, device, chunks_of):
    chunks_of(4)
    args = operands((6,), device=device)
    check_head(*args, upstream=torch.tensor([0, 2, -1, 0.5, 1, 3]).to(device), reduction="none")
    for scale in 1.0, 0.0, -1.0, 65536.0:
        check_head(*args, upstream=torch.tensor(scale, device=device))


@pytest.mark.parametrize("counts_rows", [True, False], ids=["compacted", "masked"])
@pytest.mark.parametrize("ignored", [slice(3, 9), slice(None)], ids=["some", "all"])
def test_ignored_rows_count_for_nothing(head_route, device, monkeypatch, counts_rows, ignored):
    monkeypatch.setattr(plan, "may_wait_for", lambda *_: counts_rows)
    x, linear_weight, labels, bias = operands(device=device)
    labels[ignored] = -100
    dirty = x.detach().masked_fill((labels == -100)[:, None], NAN).requires_grad_()
    got, expected = (
        torch.autograd.grad(
            f(rows, linear_weight, labels, bias).square(), [rows, linear_weight, bias]
        )
        for f, rows in ((ours, dirty), (judge.dense_cross_entropy, x))
    )
    torch.testing.assert_close(got, expected)


def test_work_is_only_what_was_asked_for(heads_fused, products):
    x, linear_weight, labels, _ = operands((200,), 90, 2000)

    def count(*args, **options):
        products.clear()
        loss = ours(*args, **options)
        if loss.requires_grad:
            loss.sum().backward()
        return sum(products) / (200 * 90 * 2000)

    assert count(x, linear_weight, labels) == 3
    assert count(x, linear_weight, labels, reduction="none") == 4
    assert count(x, linear_weight.detach(), labels) == 2
    assert count(x, linear_weight.detach(), labels, reduction="none") == 2
    assert count(x, linear_weight, labels.masked_fill(torch.arange(200) < 100, -100)) == 1.5
    with torch.no_grad():
        assert count(x, linear_weight, labels) == 1


@pytest.mark.parametrize("rows", [2048, 20_480])
def test_chunks_fit_the_budget_at_any_size(rows):
    x = torch.empty(rows, 768, device="meta")
    assert 40e6 < plan.chunk_rows(x, rows, 50_257, 4, 50_257 * 768 * 4) * 50_257 * 4 < 60e6


@pytest.mark.parametrize(("needs_weight", "most"), [(True, 150_000 * 900 * 2), (False, 56 << 20)])
def test_a_chunk_may_take_the_room_of_the_rounded_weight_gradient(needs_weight, most):
    x = torch.empty(9000, 900, dtype=torch.bfloat16, device="meta")
    rows = plan.chunk_rows(x, 9000, 150_000, 4, needs_weight * 150_000 * 900 * 2)
    assert 0.9 * most < rows * 600_000 < most


@pytest.mark.parametrize("scale", [1.0, -1.0])
def test_predictions(heads_fused, loss_device, chunks_of, scale):
    chunks_of(5)
    x, linear_weight, labels, bias = operands((3, 6), device=loss_device)
    labels[1, :4] = -100
    loss, predicted = ours(
        x, linear_weight, labels, bias, logit_scale=scale, return_predictions=True
    )
    expected = (scale * (x @ linear_weight.t() + bias)).argmax(-1).masked_fill(labels < 0, -100)
    assert torch.equal(predicted, expected)
    assert torch.equal(loss, ours(x, linear_weight, labels, bias, logit_scale=scale))


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64], ids=str)
def test_wide_unsigned_one_hot_targets(head_route, dtype):
    x, linear_weight, labels, _ = operands()
    one_hot, logits = nn.functional.one_hot(labels, 70).to(dtype), x @ linear_weight.t()
    results = [
        (
            ours(x, linear_weight, target),
            torch.autograd.grad(ours(x, linear_weight, target, reduction="none")[3], x),
            F.softmax_cross_entropy(logits, target),
            F.categorical_cross_entropy(logits.softmax(1), target),
            F.accuracy(logits, target),
        )
        for target in (one_hot, labels)
    ]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(results[0][0], judge.cross_entropy(logits, labels))
    with pytest.raises(ValueError, match="one-hot"):
        ours(x, linear_weight[:2], torch.tensor([[-1, 2]] * len(x)).to(dtype))


def test_rounding_does_not_pile_up_over_chunks(heads_fused, device, chunks_of):
    x, linear_weight, labels, _ = operands((512,), 16, 40, dtype=torch.bfloat16, device=device)
    exact = linear_weight.detach().double().requires_grad_()
    judge.dense_cross_entropy(x.detach().double(), exact, labels).backward()
    errors = []
    for chunks in 1, 16, 512:
        chunks_of(512 // chunks)
        [grad] = torch.autograd.grad(ours(x.detach(), linear_weight, labels), linear_weight)
        errors.append((grad - exact.grad).norm())
    assert max(errors) < 1.5 * errors[0]


def test_float16_gradients_wait_for_the_loss_scale(head_route, device):
    x, linear_weight, labels, _ = operands((8192,), 8, 300, dtype=torch.float16, device=device)
    small = (linear_weight.detach() / 300).requires_grad_()
    check_head(x, small, labels, upstream=torch.tensor(32768.0, device=device))


def test_a_bad_label_is_reported_at_its_own_index(head_route, chunks_of):
    chunks_of(4)
    x, linear_weight, labels, _ = operands()
    labels[0], labels[17] = -100, 70
    with pytest.raises(IndexError, match="target 70 at index 17 is out of range for 70 classes"):
        ours(x, linear_weight, labels)


@pytest.mark.parametrize("probabilities", [False, True])
def test_a_hook_on_the_layer_is_obeyed(head_route, probabilities):
    head = torchnn.DenseCrossEntropy(9, 70, reduction="none")
    x, _, labels, _ = operands((3, 4))
    labels[0, 0] = -100
    x = x if probabilities else x.masked_fill((labels == -100)[..., None], NAN)
    target = torch.rand(3, 4, 70) if probabilities else labels
    doubled = deepcopy(head)
    doubled.logit_scale = 2.0
    head.linear.register_forward_hook(lambda _, args, logits: 2 * logits)
    got, expected = (module(x, target, return_predictions=True) for module in (head, doubled))
    torch.testing.assert_close(got, expected)
    assert torch.autograd.grad(got[0].sum(), head.linear.weight)[0].isfinite().all()


def head_with(hooks, classes=70, **options):
    head = torchnn.DenseCrossEntropy(9, classes, **options)
    for hook in hooks:
        head.linear.register_forward_hook(hook)
    return head


each_layer = pytest.mark.parametrize("hooks", [[], [lambda *_: None]], ids=["plain", "hooked"])


def test_a_hooked_layer_can_be_traced():
    head, (x, _, labels, _) = head_with([lambda _, args, logits: 2 * logits]), operands()
    labels[0] = -100
    traced = torch.fx.symbolic_trace(head)
    torch.testing.assert_close(traced(x, labels), judge.cross_entropy(head.linear(x), labels))


@each_layer
@pytest.mark.parametrize("shape", [(), (1,)], ids=str)
def test_a_single_ignored_row(head_route, hooks, shape):
    head, x = head_with(hooks, reduction="sum"), torch.full((9,), NAN)
    loss, predicted = head(x, torch.full(shape, -100), return_predictions=True)
    assert (loss.item(), predicted.tolist()) == (0, -100)
    assert not torch.autograd.grad(loss, head.linear.weight)[0].any()


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@each_layer
@pytest.mark.parametrize(
    "target", [torch.ones(0).long(), torch.ones(0, 0), torch.ones(3, 0)], ids=str
)
def test_no_class_cannot_be_predicted(head_route, hooks, target):
    with pytest.raises(ValueError, match="return_predictions needs at least one class"):
        head_with(hooks, 0)(leaf(len(target), 9), target, return_predictions=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_equals_hugging_face_with_tied_weights_padding_and_accumulation(head_route):
    from transformers import GPT2Config, GPT2LMHeadModel

    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = GPT2Config(vocab_size=211, n_embd=16, n_layer=1, n_head=2, **dropouts)
    stock = GPT2LMHeadModel(config)
    body, head = deepcopy(stock.transformer), torchnn.DenseCrossEntropy(16, 211, reduction="sum")
    head.linear.weight = body.wte.weight

    batches = [torch.randint(211, shape) for shape in [(3, 12), (1, 5)]]
    masks = [torch.ones_like(ids) for ids in batches]
    masks[0][1, 7:] = 0
    count = sum(mask[:, 1:].sum() for mask in masks)
    for ids, mask in zip(batches, masks):
        labels = ids.masked_fill(mask == 0, -100)
        expected = stock(ids, attention_mask=mask, labels=labels, num_items_in_batch=count).loss
        hidden = body(ids, attention_mask=mask).last_hidden_state
        loss = head(hidden[:, :-1], labels[:, 1:]) / count
        assert_near(loss, expected.detach().double())
        (loss + expected).backward()
    for mine, theirs in zip(body.parameters(), stock.transformer.parameters(), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad)


def test_no_weight_gradient_is_held_for_few_rows_or_under_checkpointing(heads_fused):
    assert ours(*operands((40,), 64)).grad_fn.early_grads is not None
    assert ours(*operands((8,), 64)).grad_fn.early_grads is None
    assert checkpoint(ours, *operands((40,), 64), use_reentrant=False).grad_fn.early_grads is None


def test_second_derivatives_do_not_round_the_logits(head_route, monkeypatch):
    limit_products(ANY_PRODUCT, torch.bfloat16)  # as our kernel does not
    x, linear_weight, labels, _ = operands((64,), 32, dtype=torch.bfloat16)
    loss = ours(8 * x, linear_weight, labels)
    grads = [
        torch.autograd.grad(loss, linear_weight, retain_graph=True, create_graph=graph)
        for graph in (False, True)
    ]
    assert_near(grads[1][0], grads[0][0].double(), roundings=2)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("ignored", [0, 2, 20])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_small_heads_take_the_unfused_route(ignored, reduction, dtype):
    x, linear_weight, labels, bias = operands(dtype=dtype)
    labels[:ignored] = -100
    check_head(x, linear_weight, labels, bias, reduction=reduction, **EVERYTHING)
    with torch.autocast("cpu", dtype, enabled=dtype.itemsize == 2):  # keeps the loss unrounded
        assert ours(x, linear_weight, labels).grad_fn.name().startswith("SoftmaxCrossEntropy")
    dirty = x.detach().masked_fill((labels == -100)[:, None], NAN)
    assert (
        torch.autograd.grad(ours(dirty, linear_weight, labels), linear_weight)[0].isfinite().all()
    )


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_a_small_half_precision_head_has_all_derivatives(dtype):
    def derivatives(head, x, linear_weight, labels, bias):
        losses = head(x, linear_weight, labels, bias, reduction="none")
        rows = torch.eye(len(losses), dtype=losses.dtype)
        [jacobian] = torch.autograd.grad(losses, x, rows, retain_graph=True, is_grads_batched=True)
        [slope] = torch.autograd.grad(losses.sum(), x, create_graph=True)
        return jacobian, *torch.autograd.grad(slope.sum(), (linear_weight, bias))

    args = operands(dtype=dtype)
    wide = [a.detach().double().requires_grad_() if a.requires_grad else a for a in args]
    for got, expected in zip(
        derivatives(ours, *args), derivatives(judge.dense_cross_entropy, *wide)
    ):
        assert_near(got, expected, roundings=4)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("frozen", [(0,), (1,), (0, 1)], ids=str)
def test_a_small_head_saves_only_what_it_needs(monkeypatch, frozen, dtype):
    limit_products(0, torch.float32)  # half precision has its own limit
    args = [a.detach() if i in frozen else a for i, a in enumerate(operands(dtype=dtype))]

    def then_overwrite(*args):
        factors = [factor.clone() for factor in args[:2]]
        loss = ours(*factors, *args[2:])
        factors[1 - frozen[0]].zero_()
        return loss

    check(then_overwrite, judge.dense_cross_entropy, *args, roundings=4)


def test_float16_features_with_a_large_sum_count_as_finite():
    x, linear_weight, labels, _ = operands((300,), 90, dtype=torch.float16)
    labels[0] = -100
    with torch.autocast("cpu", torch.float16):
        assert ours(x + 4, linear_weight, labels).grad_fn.name().startswith("SoftmaxCrossEntropy")


def test_a_nan_in_the_weight_spares_ignored_rows(head_route):
    x, linear_weight, labels, _ = operands()
    labels[1], linear_weight.data[0, 0] = -100, NAN
    assert not torch.autograd.grad(ours(x, linear_weight, labels), x)[0][1].any()


def test_a_layer_with_its_own_call_is_called():
    class Doubled(nn.Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    x, _, labels, _ = operands()
    head = torchnn.DenseCrossEntropy(9, 70)
    head.linear = Doubled(9, 70)
    torch.testing.assert_close(head(x, labels), judge.cross_entropy(head.linear(x), labels))


@pytest.mark.parametrize("ignored", [0, 20_000])
@pytest.mark.parametrize("rows", [40_000, 50_000], ids=["chunks", "whole"])
def test_bits_do_not_depend_on_threads(
    head_route, instruction_set, monkeypatch, chunks_of, rows, ignored
):
    limit_products(ANY_PRODUCT, torch.float32)
    chunks_of(rows)
    args, results = operands((50_000,), 4, 7), []
    args[2][:ignored] = -100
    for weight in torch.rand(4, 7):
        for threads in 1, 2:
            torch.set_num_threads(threads)
            results.append(judge.run_with_grads(ours, [*args, weight]))
    torch.testing.assert_close(results[::2], results[1::2], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_a_quantized_weight(head_route):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    x, _, labels, _ = operands()
    head = torchnn.DenseCrossEntropy(9, 70, bias=True)
    quantize_(head, Int8WeightOnlyConfig())
    weight, bias = head.linear.weight, head.linear.bias
    assert "torchao" in type(weight).__module__
    expected = judge.dense_cross_entropy(x, weight, labels, bias)
    torch.testing.assert_close([head(x, labels), ours(x, weight, labels, bias)], [expected] * 2)


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_on_the_layer_trains(head_route):
    from peft import LoraConfig, get_peft_model

    x, _, labels, _ = operands()
    config = LoraConfig(r=2, target_modules=["linear"], init_lora_weights=False)
    head = get_peft_model(torchnn.DenseCrossEntropy(9, 70), config)
    adapter = [parameter for parameter in head.parameters() if parameter.requires_grad]
    losses = head(x, labels), judge.cross_entropy(head.linear(x), labels)
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, adapter)) for loss in losses])
