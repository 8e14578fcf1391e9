import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from judge import leaf, python
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import torchnn.functional as F
from torchnn.functional import scaled_dot_product_attention as attention


def twin(*args, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*args, **options)


def operands(batch=2, heads=3, queries=7, keys=9, width=5, key_heads=None, values=None, **kind):
    kind.setdefault("dtype", torch.float64)
    return [
        leaf(batch, heads, queries, width, **kind),
        leaf(batch, key_heads or heads, keys, width, **kind),
        leaf(batch, key_heads or heads, keys, values or width, **kind),
    ]


def with_grads(function, tensors, upstream=None, **options):
    out = function(*tensors, **options)
    if upstream is None:
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).half()
    leaves = [t for t in tensors if t is not None and t.requires_grad]
    return out, *torch.autograd.grad(out, leaves, upstream.to(out))


def check(tensors, oracle=twin, upstream=None, **options):
    """Each result is within a few roundings of the twin's in float64, relative to its size."""
    wide = [
        t
        if t is None or t.dtype is torch.bool
        else t.detach().double().requires_grad_(t.requires_grad)
        for t in tensors
    ]
    with torch.random.fork_rng(devices=[]):
        got = with_grads(attention, tensors, upstream, **options)
    dtype = tensors[0].dtype
    error = torch.finfo(dtype).eps * (2 if dtype.itemsize == 2 else 40)
    for ours, exact in zip(got, with_grads(oracle, wide, upstream, **options), strict=True):
        assert ours.shape == exact.shape and ours.dtype is dtype
        assert (ours - exact).norm() <= error * max(exact.norm(), 1)
    return got


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str
)
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [(2, 3, 7, 9, 5), (1, 2, 300, 270, 64), (3, 6, 1, 140, 32, 2), (1, 1, 130, 400, 150, 1, 3)],
    ids=str,
)
def test_values_and_gradients(device, sizes, is_causal, dtype):
    check(operands(*sizes, dtype=dtype, device=device), is_causal=is_causal, enable_gqa=True)


def masks(queries, keys):
    row, col = torch.arange(queries)[:, None], torch.arange(keys)
    return {
        "padding": col < torch.tensor([keys // 3, keys]).view(2, 1, 1, 1),
        "left padding": (col <= row) & (col >= torch.tensor([0, 150]).view(2, 1, 1, 1)),
        "window": (col - row).abs() < 20,
        "random": torch.rand(3, keys, queries).mT < 0.5,
        "of queries": row % 3 > 0,
        "nothing seen": torch.zeros(1, 1, dtype=torch.bool),
        "bias": torch.randn(1, 3, queries, keys).double(),
        "bias and -inf": torch.randn(queries, keys).double().masked_fill(col > row - 9, -math.inf),
        "lowest": torch.zeros(queries, keys).double().masked_fill(col > row - 9, torch.finfo().min),
    }


@pytest.mark.parametrize("name", masks(1, 1))
def test_masks(device, name):
    check([*operands(2, 3, 290, 275, 8, device=device), masks(290, 275)[name].to(device)])


def test_the_worked_example():
    q, k, v = (
        torch.tensor(t, requires_grad=True) for t in ([[1.0]], [[0], [math.log(3)]], [[4.0], [8]])
    )
    results = with_grads(attention, [q, k, v], torch.ones(1, 1))
    expected = [7, 0.75 * math.log(3), -0.75, 0.75, 0.25, 0.75]
    assert_close(torch.cat(results).flatten(), torch.tensor(expected))


def test_a_mask_beside_is_causal(instruction_set):
    mask = masks(200, 200)["random"]
    check(
        operands(2, 3, 200, 200),
        lambda *t, **_: twin(*t, mask.tril()),
        attn_mask=mask,
        is_causal=True,
    )


def test_a_bias_gets_its_gradient(plain_device):
    check([*operands(device=plain_device), leaf(3, 1, 9, dtype=torch.float64, device=plain_device)])


def test_a_query_that_sees_no_key_gives_exact_zeros(instruction_set):
    out, grad_q, *_ = check([*operands(), masks(7, 9)["of queries"]])
    assert not out[:, :, ::3].any() and not grad_q[:, :, ::3].any() and out[:, :, 1].all()


def test_a_large_shared_score_keeps_the_softmax(instruction_set):
    q, k, v = operands(1, 1, 150, 300, 1, dtype=torch.float32)
    q, k = (q.detach() * 0 + 1e4), (k.detach() * 0 + 1.2345e4)
    out, grad_v = with_grads(attention, [q, k, v], torch.ones(1, 1, 150, 1), scale=0.7)
    assert_close(out, v.mean().expand_as(out))
    assert_close(grad_v, torch.full_like(v, 0.5))


def test_nan_reaches_the_queries_that_see_it(instruction_set):
    q, k, v = operands(1, 1, 40, 200)
    q.data[0, 0, 3, 1] = math.nan
    assert attention(q, k, v).isnan().all(-1).flatten().nonzero().tolist() == [[3]]
    k.data[0, 0, 150, 0] = math.nan
    assert attention(q, k, v).isnan().all()


def test_queries_whose_gradient_is_zero(instruction_set):
    upstream = torch.randn(2, 3, 300, 5)
    upstream[0, :, 70:] = upstream[1, :, :20] = upstream[1, :, 31:45] = 0
    check(operands(2, 3, 300, 300), upstream=upstream, is_causal=True)


def with_our_dropout(q, k, v, mask=None, dropout_p=0.0, **options):
    """The twin's probabilities, which it gives for values that are the identity."""
    eye = torch.eye(k.shape[-2], dtype=q.dtype).expand(*k.shape[:-1], -1)
    p = F.dropout(twin(q, k, eye, mask, **options), dropout_p)
    return p @ v.repeat_interleave(q.shape[1] // v.shape[1], 1)


@pytest.mark.parametrize("p", [0.3, 1.0])
def test_dropout_draws_the_mask_that_dropout_would(device, p):
    if device == "cuda":
        pytest.skip("on a GPU, torch's kernel draws the mask")
    check(
        operands(2, 4, 150, 141, 6, 2),
        with_our_dropout,
        dropout_p=p,
        is_causal=True,
        enable_gqa=True,
    )


def test_dropout_has_second_derivatives():
    def repeatable(*tensors):
        torch.manual_seed(2)
        return attention(*tensors, dropout_p=0.4)

    tensors = [*operands(1, 2, 3, 4, 2), leaf(3, 4, dtype=torch.float64)]
    tensors[3].data[1] = -math.inf  # a query that sees no key
    assert torch.autograd.gradcheck(repeatable, tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(repeatable, tensors)


@pytest.mark.parametrize(
    "shapes",
    [
        [(7, 5), (9, 5), (9, 4), (7, 9)],
        [(3, 7, 5), (3, 9, 5), (3, 9, 4), (3, 1, 9)],
        [(2, 4, 3, 7, 5), (4, 1, 9, 5), (2, 1, 3, 9, 4), (2, 1, 1, 7, 9)],
        [(2, 1, 7, 5), (1, 3, 9, 5), (3, 9, 4), (9,)],
        [(7, 5), (2, 3, 9, 5), (9, 4), (7, 1)],
        [(0, 3, 7, 5), (0, 3, 9, 5), (0, 3, 9, 4), (7, 9)],
        [(2, 3, 0, 5), (2, 3, 9, 5), (2, 3, 9, 4), (0, 9)],
        [(2, 3, 7, 5), (2, 3, 0, 5), (2, 3, 0, 4), (7, 0)],
    ],
    ids=str,
)
def test_shapes_broadcast(shapes):
    def formula(q, k, v, mask):
        return (q @ k.mT / math.sqrt(5) + mask).softmax(-1) @ v

    check(
        [*[leaf(*s, dtype=torch.float64) for s in shapes[:3]], torch.randn(shapes[3]).double()],
        formula,
    )


def test_keys_and_values_may_be_grouped_differently():
    check([leaf(1, heads, 7, 5, dtype=torch.float64) for heads in (6, 2, 3)], enable_gqa=True)


@given(
    sizes=st.tuples(*[st.integers(1, n) for n in (2, 3, 3, 200, 200, 40, 40)]),
    layouts=st.lists(st.permutations(range(4)), min_size=3, max_size=3),
    frozen=st.sets(st.integers(0, 2), max_size=2),
    mask=st.sampled_from([None, "causal", "window", "of queries", "bias and -inf"]),
    p=st.sampled_from([0.0, 0.25]),
    scale=st.sampled_from([None, -0.3, 0.6]),
)
def test_random_cases(sizes, layouts, frozen, mask, p, scale):
    batch, key_heads, group, queries, keys, width, values = sizes
    tensors = operands(batch, key_heads * group, queries, keys, width, key_heads, values)
    for i, order in enumerate(layouts):
        moved = tensors[i].detach().permute(order).contiguous().movedim((0, 1, 2, 3), order)
        tensors[i] = moved.requires_grad_(i not in frozen)
    tensors.append(masks(queries, keys).get(mask))
    check(
        tensors,
        with_our_dropout,
        dropout_p=p,
        is_causal=mask == "causal",
        scale=scale,
        enable_gqa=True,
    )


def test_the_output_is_laid_out_like_the_query():
    q, k, v = (torch.randn(2, 7, 3, 5).transpose(1, 2) for _ in range(3))
    assert attention(q, k, v).transpose(1, 2).is_contiguous()


@pytest.mark.parametrize(
    ("key_heads", "mask_shape"),
    [(3, None), (3, (7, 9)), (3, (2, 1, 1, 9)), (3, (3, 7, 9)), (1, None)],
)
@pytest.mark.parametrize("others", [[SDPBackend.FLASH_ATTENTION], []], ids=["any", "math"])
def test_the_twins_layout_and_what_it_lets_a_caller_change(key_heads, mask_shape, others):
    def outcome(function, changed):
        q = leaf(2, 7, 3, 5).transpose(1, 2)
        k, v = leaf(2, key_heads, 9, 5), leaf(2, key_heads, 9, 5)
        tensors = [q, k, v, mask_shape and torch.randn(mask_shape)]
        with sdpa_kernel([SDPBackend.MATH, *others]):
            tensors.append(out := function(*tensors))
        if tensors[changed] is not None:
            tensors[changed].detach().mul_(1)
        try:
            out.sum().backward()
        except RuntimeError:
            return out.stride(), False
        return out.stride(), True

    for changed in range(5):
        strides, is_allowed = outcome(torch.nn.functional.scaled_dot_product_attention, changed)
        assert outcome(attention, changed) in [(strides, is_allowed), (strides, True)]


def test_an_expanded_mask_is_not_copied_whole():
    padding = masks(7, 9)["padding"]
    check([*operands(), padding.expand(2, 3, 7, 9)])
    out = attention(*operands(), padding.expand(2, 3, 7, 9))
    assert out.grad_fn.saved_tensors[3].shape == padding.shape


def test_it_may_be_assigned_in_place_of_the_twin(monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", attention)
    assert attention(*operands(device="meta")).shape == (2, 3, 7, 5)


@pytest.mark.parametrize("frozen", [(), (0,), (1, 2)])
@pytest.mark.parametrize("mask", [None, "left padding"])
def test_the_same_bits_for_any_number_of_threads(mask, frozen):
    tensors, results = operands(2, 4, 333, 300, 24, 2, dtype=torch.float32), []
    tensors = [t.requires_grad_(i not in frozen) for i, t in enumerate(tensors)]
    tensors.append(masks(333, 300).get(mask))
    for threads in 1, 3, 7, 64:
        torch.set_num_threads(threads), torch.manual_seed(0)
        results.append(
            with_grads(attention, tensors, dropout_p=0.1, is_causal=not mask, enable_gqa=True)
        )
    assert_close(results[1:], results[:-1], rtol=0, atol=0)


def test_memory_grows_with_the_length_and_not_its_square():
    grown = python(
        code="""
        import resource, torch, torchnn.functional as F
        def peak_after(length):
            q = torch.randn(1, 1, length, 8, requires_grad=True)
            F.scaled_dot_product_attention(q, q, q, dropout_p=0.1, is_causal=True).sum().backward()
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(-peak_after(100) + peak_after(16_000))
        """
    )
    assert int(grown) < 50_000  # KB, where the scores would take a million


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (TypeError, "key must be a Tensor", {"key": None}),
        (TypeError, "query must be float32", {"query": torch.ones(2, 3, 7, 5).long()}),
        (TypeError, "value is torch.float32", {"value": torch.ones(2, 3, 9, 5)}),
        (TypeError, "attn_mask must be bool or floating", {"attn_mask": torch.ones(7, 9).long()}),
        (ValueError, "query must have shape", {"query": torch.ones(5).double()}),
        (ValueError, "query's 5 features, got 4", {"key": torch.ones(2, 3, 9, 4).double()}),
        (ValueError, "key's 9 positions, got 8", {"value": torch.ones(2, 3, 8, 5).double()}),
        (ValueError, "enable_gqa=True", {"query": torch.ones(2, 6, 7, 5).double()}),
        (ValueError, "must divide", {"query": torch.ones(2, 4, 7, 5).double(), "enable_gqa": True}),
        (ValueError, "attn_mask must broadcast", {"attn_mask": torch.ones(9, 7).bool()}),
        (ValueError, "dropout_p must be between", {"dropout_p": 1.5}),
        (ValueError, "scale must be finite", {"scale": math.inf}),
    ],
)
def test_bad_input(error, message, changes):
    with pytest.raises(error, match=message):
        attention(**dict(zip(("query", "key", "value"), operands())) | changes)
