from functools import partial

import pytest
import torch
from cases import JUNK, Case
from hypothesis import given
from hypothesis import strategies as st
from judge import FLOATS, INF, NAN, check, leaf
from torch import func
from torch.utils.checkpoint import checkpoint

import torchnn
from torchnn.functional import dropout
from torchnn.ops import DropoutFunction
from torchnn.ops.dropout import apply_dropout, draw_key


def mask(count=1 << 20, p=0.5):
    return (dropout(torch.ones(count), p) != 0).double()


def assert_unrelated(a, b):
    """Their correlation is within 4.5 standard errors of zero."""
    assert abs(torch.corrcoef(torch.stack([a, b]))[0, 1]) < 4.5 / len(a) ** 0.5


@given(st.data(), st.sampled_from([0.1, 0.5, 0.9, 1.0]))
def test_the_kernel_is_the_formula_for_any_layout_thread_count_and_instruction_set(data, p):
    case, key = Case(data), draw_key()
    x = case.tensor(*case.shape(), junk=JUNK)
    check(lambda x: DropoutFunction.apply(x, key, p), lambda x: apply_dropout.formula(x, key, p), x)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_kept_values_are_scaled_and_the_gradient_has_the_same_mask(plain_device, dtype):
    x = (1 + torch.rand(300, 70)).to(plain_device, dtype).requires_grad_()
    y = dropout(x, 0.75)
    y.sum().backward()
    assert set(x.grad.unique().tolist()) == {0, 4}
    assert torch.equal(y, x * x.grad)


def test_derivatives(plain_device):
    def seeded(x):
        torch.manual_seed(1)
        return dropout(x, 0.3)

    x = leaf(5, 7, dtype=torch.float64, device=plain_device)
    assert torch.autograd.gradcheck(seeded, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(seeded, x)
    torch.testing.assert_close(func.grad(lambda x: seeded(x).sum())(x), seeded(torch.ones_like(x)))


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5, 0.97])
def test_the_rate(p):
    kept = mask(p=p)
    assert abs(kept.mean() - (1 - p)) < 4.5 * (p * (1 - p) / len(kept)) ** 0.5


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_elements_are_independent(p):
    kept = mask(p=p)
    for lag in *range(1, 18), 255, 256, 768, 4096, 1 << 15, 1 << 16:
        assert_unrelated(kept[lag:], kept[:-lag])
    # Rows and columns keep as many as chance would have them: no more evenly, and no less.
    for dim in 0, 1:
        variance = kept.view(1024, 1024).sum(dim).var() / (1024 * p * (1 - p))
        assert abs(variance - 1) < 4.5 * (2 / 1023) ** 0.5


def test_calls_layers_and_neighbouring_keys_are_independent():
    assert_unrelated(mask(), mask())
    twice = torchnn.Sequential(torchnn.Dropout(), torchnn.Dropout())(torch.ones(1 << 20))
    assert (twice != 0).double().mean() == pytest.approx(0.25, abs=0.002)
    keys = torch.tensor([[0, 0], [0, 1], [1, 0], [0, 1 << 31], [1 << 31, 0]])
    first, *others = (apply_dropout.direct(torch.ones(1 << 20), key, 0.5) for key in keys)
    for other in others:
        assert_unrelated(first, other)


def test_masks_follow_torchs_generator():
    torch.manual_seed(3)
    with torch.random.fork_rng():
        forked = mask(1000)
    first, second = mask(1000), mask(1000)
    torch.manual_seed(3)
    assert torch.equal(forked, first) and torch.equal(mask(1000), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_finds_the_same_mask(reentrant):
    x = torch.ones(5000, requires_grad=True)
    y = checkpoint(lambda x: dropout(x * 1).square(), x, use_reentrant=reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y) and 0 < y.count_nonzero() < 5000


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_masks_differ_from_call_to_call_and_repeat_for_a_seed():
    compiled = torch.compile(lambda x: (dropout(x), dropout(x)), fullgraph=True)
    x, results = torch.ones(1000, requires_grad=True), []
    for seed in 1, None, 1:
        if seed:
            torch.manual_seed(seed)
        results.append(torch.stack(compiled(x)))
    first, second, again = results
    assert torch.equal(first, again) and not torch.equal(first, second)
    assert not torch.equal(*first)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first.sum(0))


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap(randomness):
    y = func.vmap(dropout, randomness=randomness)(torch.ones(2, 1000))
    assert torch.equal(*y) == (randomness == "same") and set(y.unique().tolist()) == {0, 2}


def test_the_mask_is_not_stored():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        dropout(leaf(100, 100))
    assert [tensor.numel() for tensor in saved] == [2]


def test_the_twins_corners():
    x = leaf(50)
    assert dropout(x, 0) is x and torchnn.Dropout().eval()(x) is x
    assert not dropout(x, 1).any() and dropout(torch.tensor([NAN, INF]), 1).isnan().all()
    assert dropout(torch.empty(0, 3)).shape == (0, 3) and dropout(torch.ones(())).item() in (0, 2)
    hidden = x * 1
    assert dropout(hidden, inplace=True) is hidden
    assert torch.equal(hidden, x * torch.autograd.grad(hidden.sum(), x)[0])


def test_bad_input():
    for make in partial(dropout, leaf(3)), torchnn.Dropout:
        with pytest.raises(ValueError, match=r"p must be between 0 and 1, got 1\.5"):
            make(1.5)
    with pytest.raises(TypeError, match=r"input must be float32, .* got torch\.int64"):
        dropout(torch.arange(3))


@pytest.mark.slow
def test_masks_do_not_repeat_after_32_bits():
    y = dropout(torch.ones((1 << 32) + 1000, dtype=torch.bfloat16))
    assert_unrelated(y[:1000].double(), y[1 << 32 :].double())
