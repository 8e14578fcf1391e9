"""Under autocast a float32 weight gets its gradient straight from the product."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from transformers import GPT2Config, LlamaConfig
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.pytorch_utils import Conv1D

import torchnn

pytestmark = pytest.mark.usefixtures("always_pays")

MODELS = {
    "linear": lambda: nn.Linear(16, 16),
    "transposed": lambda: Conv1D(16, 16),
    "mlp": lambda: GPT2MLP(24, GPT2Config(n_embd=16, resid_pdrop=0.0)),
    "gated": lambda: LlamaMLP(
        LlamaConfig(hidden_size=16, intermediate_size=24, num_attention_heads=2)
    ),
}


@pytest.fixture(params=MODELS)
def pair(request):
    """A converted model, and its twin."""
    twin = MODELS[request.param]()
    for parameter in twin.parameters():
        nn.init.normal_(parameter, std=0.3)
    return torchnn.convert(deepcopy(twin)), twin


def output(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x)


def assert_agree(ours, twin):
    for got, expected in zip(ours.parameters(), twin.parameters(), strict=True):
        assert (got.grad is None) == (expected.grad is None)
        if got.grad is not None:
            assert (got.grad - expected.grad).norm() <= 0.03 * expected.grad.norm()


def test_the_gradient_is_not_rounded(pair, instruction_set):
    x = torch.randn(2, 9, 16)
    for model in pair:
        output(model, x).square().sum().backward()
    assert_agree(*pair)
    for weight in (each for each in pair[0].parameters() if each.ndim == 2):
        assert (weight.grad != weight.grad.bfloat16()).any()


def test_the_gradient_is_float32_with_a_graph_too(pair):
    weights = [each for each in pair[0].parameters() if each.ndim == 2]
    for weight in weights:
        weight.grad_dtype = None  # or autograd would convert it
    loss = output(pair[0], torch.randn(2, 9, 16)).sum()
    for create_graph in True, False:
        grads = torch.autograd.grad(loss, weights, create_graph=create_graph)
        assert {grad.dtype for grad in grads} == {torch.float32}


def test_the_weight_may_change_before_backward(pair):
    x, grads = torch.randn(2, 9, 16, requires_grad=True), []
    for model in pair:
        y = output(model, x)
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        grads += torch.autograd.grad(y.square().sum(), x)
    assert 0 <= (grads[0] - grads[1]).norm() < 0.03 * grads[1].norm()


def test_a_gradient_penalty_reaches_the_weights(pair):
    x = torch.randn(2, 9, 16, requires_grad=True)
    for model in pair:
        [slope] = torch.autograd.grad(output(model, x).square().sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_agree(*pair)


def test_with_a_frozen_weight_and_padding(pair):
    x = torch.randn(2, 9, 16)
    for model in pair:
        next(model.parameters()).requires_grad_(False)
        output(model, x.clone().requires_grad_())[:, :4].square().sum().backward()
    assert_agree(*pair)
