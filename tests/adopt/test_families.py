"""Hugging Face models give the same after `convert`, and nearly all of them fuse their head."""

from copy import deepcopy

import families
import pytest
import torch
from adoption import assert_near, is_unread

import torchnn

# transformers warns about its own default configurations.
pytestmark = [pytest.mark.usefixtures("always_pays"), pytest.mark.filterwarnings("ignore")]


def generated(model, tokens):
    torch.manual_seed(0)
    return model.eval().generate(tokens, max_new_tokens=3, do_sample=False)


def check(stock):
    """Asserts that the converted model is right. Returns whether it fused its head."""
    ours, batch, results = torchnn.convert(deepcopy(stock)), families.batch(), []
    for model in stock, ours:
        torch.manual_seed(0)
        outputs = model(**batch)
        outputs.loss.backward()
        is_fused = is_unread(outputs.logits)
        grads = {name: each.grad for name, each in model.named_parameters()}
        results.append([outputs.loss, outputs.logits, grads])
    assert_near(results[1], results[0])
    try:
        expected = generated(stock, batch["input_ids"])
    except Exception:  # a masked model, or one whose cache does not fit so small a configuration
        return is_fused
    assert torch.equal(generated(ours, batch["input_ids"]), expected)
    return is_fused


# Each family, and what `explain` must say that it has beside a fused head.
SAMPLE = {
    "causal/gpt2": ["as Dense", "as gelu_tanh", "an MLP with gelu_tanh"],
    "causal/llama": ["as RMSNorm", "as silu", "a gated MLP with silu"],
    "causal/gemma2": ["RMSNorm by 1 + weight", "a gated MLP with gelu_tanh"],
    "causal/cohere": ["as LayerNorm"],
    "causal/nemotron": ["LayerNorm by 1 + weight"],
    "causal/olmo": ["as LayerNorm"],
    "causal/granite": [],
    "causal/qwen3": ["as RMSNorm"],
    "causal/phi3": ["a gated MLP with silu"],
    "causal/mixtral": [],
    "causal/falcon": ["as Dense", "an MLP with gelu"],
    "causal/gpt_neox": ["an MLP with gelu"],
    "masked/bert": ["as gelu"],
    "masked/distilbert": ["an MLP with gelu"],
    "masked/esm": [],
    "masked/modernbert": [],
    "seq2seq/bart": [],
    "seq2seq/t5": ["as RMSNorm"],
}


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_families(name):
    model = families.build(*name.split("/"))
    assert check(model)
    explanation = torchnn.explain(torchnn.convert(model))
    assert all(phrase in explanation for phrase in ["the head, fused", *SAMPLE[name]]), explanation


@pytest.mark.slow
@pytest.mark.parametrize("task", families.TASKS)
def test_every_family_that_builds_small(task, subtests):
    fused = {}
    for family in families.TASKS[task]:
        torch.manual_seed(0)
        if model := families.build(task, family):
            with subtests.test(family):
                fused[family] = check(model)
    assert len(fused) > len(families.TASKS[task]) / 2
    assert sum(fused.values()) >= 0.9 * len(fused), [name for name in fused if not fused[name]]
