"""`convert` sends attention to our kernel, wherever a model calls it."""

import pickle
from copy import deepcopy
from unittest.mock import Mock

import families
import pytest
import torch
import torch.nn.functional as F
from adoption import assert_near, assert_same, trained
from routes import limit_products
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torchnn
from torchnn.core.product import MEDIUM_PRODUCT, SMALL_PRODUCT
from torchnn.ops.attention import attention_forward

pytestmark = pytest.mark.usefixtures("always_pays")


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call of our kernel."""
    seen, kernel = [], attention_forward.cpu
    monkeypatch.setattr(attention_forward, "cpu", lambda *args: seen.append(args) or kernel(*args))
    return seen


class SelfAttention(nn.Module):
    """As people write it by hand."""

    def __init__(self, **options):
        super().__init__()
        self.qkv, self.out, self.options = nn.Linear(8, 24), nn.Linear(8, 8), options

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        self.heads = F.scaled_dot_product_attention(q, k, v, **self.options)
        return self.out(self.heads.transpose(1, 2).flatten(2))


@pytest.mark.parametrize(
    ("options", "is_ours"),
    [
        ({"is_causal": True, "scale": 0.3}, True),
        ({"attn_mask": torch.ones(5, 5).bool().tril(-1)}, True),
        ({"attn_mask": torch.arange(5.0)[None]}, True),
        ({"attn_mask": torch.arange(5.0)[None].requires_grad_()}, False),
    ],
)
def test_a_module_of_ones_own(options, is_ours, calls):
    def program(convert):
        model = convert(SelfAttention(**options))
        return trained(model, torch.randn(3, 5, 8)), model.heads.stride()

    assert_same(program)
    assert len(calls) == is_ours


@pytest.mark.parametrize(("limit", "is_ours"), [(SMALL_PRODUCT, False), (MEDIUM_PRODUCT, True)])
def test_it_is_taken_where_our_products_are_the_faster(limit, is_ours, calls, monkeypatch):
    monkeypatch.setattr("torchnn.adopt.rules.ALWAYS_PAYS", False)
    limit_products(limit)
    assert_same(lambda convert: convert(SelfAttention())(torch.randn(2, 1024, 8)))
    assert len(calls) == is_ours


def test_the_layers_inside_stay_ours_and_the_mode_ends_with_the_call(calls):
    model = torchnn.convert(SelfAttention())
    assert "its attention" in torchnn.explain(model)
    for copy in deepcopy(model), pickle.loads(pickle.dumps(model)), model:
        assert copy(torch.randn(3, 5, 8)).grad_fn.name() == "DenseFunctionBackward"
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(torch.randn(3, 5, 7))
    assert not torch.overrides.has_torch_function([torch.ones(1)])
    with sdpa_kernel(SDPBackend.MATH):
        model(torch.randn(3, 5, 8))
    torchnn.revert(model)(torch.randn(3, 5, 8))
    assert len(calls) == 3


def test_with_dropout_the_output_has_the_twins_layout_and_may_be_changed(calls):
    model = torchnn.convert(SelfAttention(dropout_p=0.5))
    model(torch.randn(3, 5, 8))
    model.heads.view(-1).mul_(2).sum().backward()
    assert len(calls) == 1 and model.qkv.weight.grad.any()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_dropout_draws_one_mask_in_both_passes(reentrant):
    def program(convert):
        model = convert(SelfAttention(dropout_p=0.5))
        output = checkpoint(model, torch.randn(3, 5, 8).requires_grad_(), use_reentrant=reentrant)
        output.square().sum().backward()
        return output, model.qkv.weight.grad

    assert_same(program)


def test_compiled():
    assert_same(
        lambda convert: torch.compile(convert(SelfAttention()), fullgraph=True, backend="eager")(
            torch.randn(3, 5, 8)
        )
    )


PADDING = torch.arange(6) >= torch.tensor([[6], [2], [4]])
LATER = torch.ones(6, 6).bool().triu(1)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("is_cross", [False, True])
@pytest.mark.parametrize(
    ("options", "is_ours"),
    [
        ({}, True),
        ({"key_padding_mask": PADDING}, True),
        ({"attn_mask": LATER, "is_causal": True}, True),
        ({"attn_mask": LATER, "is_causal": True, "key_padding_mask": PADDING}, True),
        (
            {
                "attn_mask": torch.arange(216.0).view(6, 6, 6).sin(),
                "key_padding_mask": -9.0 * PADDING,
            },
            True,
        ),
        ({"need_weights": True}, False),
    ],
)
def test_multihead_attention(options, is_ours, is_cross, batch_first, calls):
    def program(convert):
        module = convert(nn.MultiheadAttention(8, 2, bias=is_cross, batch_first=batch_first))
        for parameter in module.parameters():
            nn.init.normal_(parameter, std=0.4)
        x, other = torch.randn(2, *((3, 6) if batch_first else (6, 3)), 8)
        key = other if is_cross else x
        output, weights = module(x, key, value=key, **{"need_weights": False} | options)
        grads = torch.autograd.grad(output.sin().sum(), [*module.parameters()])
        return output, weights, grads, output.stride()

    assert_same(program, rtol=1e-4, atol=1e-5)
    assert len(calls) == is_ours


@pytest.mark.parametrize(
    "options", [{"attn_mask": LATER[1:]}, {"key_padding_mask": PADDING[:1]}, {"is_causal": True}]
)
def test_multihead_attention_raises_pytorchs_errors(options):
    x = torch.randn(6, 3, 8)
    with pytest.raises((RuntimeError, AssertionError), match="mask"):
        torchnn.convert(nn.MultiheadAttention(8, 2))(x, x, x, need_weights=False, **options)


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_reads_a_parametrized_weight_once(need_weights):
    def program(convert):
        module, x = nn.MultiheadAttention(8, 2), torch.randn(6, 3, 8)
        nn.utils.parametrize.register_parametrization(module.out_proj, "weight", nn.RReLU())
        return convert(module)(x, x, x, need_weights=need_weights)

    assert_same(program)


@pytest.mark.parametrize("name", ["scaled_dot_product_attention", "multi_head_attention_forward"])
def test_multihead_attention_calls_a_function_that_was_replaced(name, monkeypatch):
    monkeypatch.setattr(F, name, spy := Mock(wraps=getattr(F, name)))
    x = torch.randn(6, 3, 8)
    torchnn.convert(nn.MultiheadAttention(8, 2))(x, x, x, need_weights=False)
    spy.assert_called_once()


def test_transformer_layers(calls):
    def program(convert):
        model = convert(nn.Transformer(8, 2, 1, 1, 16, dropout=0.0, batch_first=True).double())
        x = torch.randn(3, 6, 8).double()
        return trained(model, x, x.flip(1), None, LATER, None, PADDING)

    assert_same(program)
    assert len(calls) == 3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["causal/gpt2", "causal/llama", "masked/distilbert", "seq2seq/bart"]
)
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_hugging_face_models_on_padded_text(name, implementation, calls):
    stock, batch = families.build(*name.split("/")).eval(), families.batch()
    stock.set_attn_implementation(implementation)
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    batch["attention_mask"][0, -3:] = 0
    ours, results = torchnn.convert(deepcopy(stock)), []
    for model in ours, stock:
        (loss := model(**batch).loss).backward()
        results.append([loss, {key: each.grad for key, each in model.named_parameters()}])
    assert_near(*results)
    assert bool(calls) == (implementation == "sdpa")
    assert ours.config.to_dict() == stock.config.to_dict()
