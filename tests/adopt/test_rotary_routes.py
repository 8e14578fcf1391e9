"""`convert` takes the rotary embedding that an attention module calls, if it computes ours."""

import sys
import warnings
from copy import deepcopy
from functools import wraps
from types import MethodType

import families
import pytest
import torch
import torch.nn.functional as F
from adoption import assert_near, assert_same, trained
from torch import nn

import torchnn
from torchnn.ops.rotary import rotate

pytestmark = pytest.mark.usefixtures("always_pays")
THIS = sys.modules[__name__]


@pytest.fixture
def calls(monkeypatch):
    seen, kernel = [], rotate.cpu
    monkeypatch.setattr(rotate, "cpu", lambda *args: seen.append(args) or kernel(*args))
    return seen


def swap(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


def embed(q, k, cos, sin):
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return q * cos + swap(q) * sin, k * cos + swap(k) * sin


class Attention(nn.Module):
    def __init__(self, learns_angles=False):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.angles = nn.Parameter(torch.randn(1, 5, 4), learns_angles)

    def heads(self, x):
        return self.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)

    def forward(self, x):
        q, k, v = self.heads(x)
        self.q, k = embed(q, k, self.angles.cos(), self.angles.sin())
        return F.scaled_dot_product_attention(self.q, k, v)


def run(kind, **options):
    def program(convert):
        model = convert(kind(**options))
        return trained(model, torch.randn(3, 5, 8)), model.q, model.q.stride()

    assert_same(program)


@pytest.mark.parametrize("learns_angles", [False, True])
def test_a_module_of_ones_own(learns_angles, calls):
    original = embed
    run(Attention, learns_angles=learns_angles)
    assert len(calls) == (0 if learns_angles else 4)
    assert embed is original and "rotary" in torchnn.explain(torchnn.convert(Attention()))


def test_under_a_decorator(calls):
    seen = []

    def counted(function):
        function.calls = 0

        @wraps(function)
        def wrapper(*args, note="called"):
            seen.append(note)
            function.calls += 1
            return function(*args)

        return wrapper

    run(type("Decorated", (Attention,), {"forward": counted(counted(Attention.forward))}))
    assert len(calls) == 4 and seen == ["called"] * 4


def test_a_class_that_is_given_another_forward(calls):
    kind = type("Changing", (Attention,), {"forward": Attention.forward})
    run(kind)
    kind.forward = torch.enable_grad()(kind.forward)
    run(kind)
    assert len(calls) == 8


plain, noted = embed, []


def clamped(q, k, cos, sin):
    return tuple(each.clamp(-50, 50) for each in plain(q, k, cos, sin))


def backwards(q, k, cos, sin):
    return plain(q, k, cos, -sin)


def leaves_keys(q, k, cos, sin):
    return plain(q, k, cos, sin)[0], k


def stops_gradient(q, k, cos, sin):
    return plain(q, k.detach(), cos, sin)


def grows_with_length(q, k, cos, sin):
    return plain(q * (2 if q.shape[2] > 4 else 1), k, cos, sin)


def keeps_notes(q, k, cos, sin):
    noted.append(len(q))
    return plain(q, k, cos, sin)


@pytest.mark.parametrize(
    "other", [clamped, grows_with_length, backwards, leaves_keys, stops_gradient, keeps_notes]
)
def test_another_function_runs_as_it_is(other, calls, monkeypatch):
    run(Attention)
    calls.clear(), noted.clear()
    monkeypatch.setattr(THIS, "embed", other)
    run(Attention)
    assert not calls and noted == [3, 3] * (other is keeps_notes)


def test_a_helper_that_is_replaced_later(calls, monkeypatch):
    run(Attention)
    monkeypatch.setattr(THIS, "swap", lambda x: x.flip(-1))
    run(Attention)
    assert len(calls) == 4


steps, factors = 0, (1.0,)


def set_factor():
    global factors
    factors = (2.0,)


class Counting(Attention):
    def forward(self, x):
        global steps
        steps += 1
        self.q, k = embed(*self.heads(x)[:2], self.angles.cos(), self.angles.sin())
        return F.scaled_dot_product_attention(self.q, k, k)


class Lazy(Attention):
    def forward(self, x):
        set_factor()
        self.q, k = embed(*self.heads(x)[:2], self.angles.cos(), self.angles.sin())
        return F.scaled_dot_product_attention(self.q, k, k, scale=factors[0])


def test_global_variables_stay_shared(calls, monkeypatch):
    before = steps
    run(Counting)
    assert steps == before + 2

    def program(convert):
        monkeypatch.setattr(THIS, "factors", (1.0,))
        return convert(Lazy())(torch.randn(3, 5, 8))

    assert_same(program)
    assert len(calls) == 2  # Lazy's


class Noisy(Attention):
    def forward(self, x):
        warnings.warn("once is enough", stacklevel=1)
        q, k = embed(*self.heads(x)[:2], self.angles.cos(), self.angles.sin())
        return F.scaled_dot_product_attention(q, k, k)


def test_a_warning_is_given_once(calls):
    model = torchnn.convert(Noisy())
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("default")
        for _ in range(3):
            model(torch.randn(3, 5, 8))
    assert (len(seen), len(calls)) == (1, 6)


def test_a_compiled_forward_is_left_to_the_compiler():
    compiled = torch.compile(Attention.forward, backend="eager")
    for _ in range(2):
        run(type("Compiled", (Attention,), {"forward": compiled}))


class SharedKey(Attention):
    def forward(self, x):
        q, k, v = self.heads(x)
        q, self.q = embed(q, k[:, :1].expand_as(q), self.angles.cos(), self.angles.sin())
        return F.scaled_dot_product_attention(q, self.q, v)


def test_an_expanded_key_keeps_its_layout():
    run(SharedKey)


def test_half_precision_hides_no_small_difference(calls, monkeypatch):
    model, x = torchnn.convert(Attention().bfloat16()), torch.randn(3, 5, 8).bfloat16()
    model(x)
    monkeypatch.setattr(THIS, "embed", lambda q, k, cos, sin: plain(q, k, cos * 1.01, sin * 1.01))
    model(x)
    assert len(calls) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    ("family", "is_ours"), [("llama", True), ("qwen3", True), ("gpt_neox", True), ("cohere", False)]
)
def test_hugging_face_models(family, is_ours, autocast, calls):
    stock, batch = families.build("causal", family), families.batch()
    results = []
    for model in torchnn.convert(deepcopy(stock)), stock:
        with torch.autocast("cpu", enabled=autocast):
            outputs = model(**batch, use_cache=True)
        outputs.loss.backward()
        keys = outputs.past_key_values.layers[0].keys
        results.append([outputs.loss, keys, {k: p.grad for k, p in model.named_parameters()}])
    assert_near(*results, 0.05 if autocast else 1e-4)
    assert len(calls) == 8 * is_ours


def test_a_hub_kernel_is_kept(calls):
    pytest.importorskip("kernels")
    model, seen = torchnn.convert(families.build("causal", "llama")), []
    [wrapper] = model.model.layers[0].self_attn._kernel_funcs.values()
    wrapper.forward = MethodType(lambda self, *args: seen.append(1) or plain(*args), wrapper)
    model(**families.batch())
    assert (len(seen), len(calls)) == (1, 2)  # the other layer has none
