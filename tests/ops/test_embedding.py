import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torchnn

INDICES = torch.tensor([[3, 0, 3, 7], [8, 3, 1, 0]])


@pytest.fixture(autouse=True)
def always_pays(monkeypatch):
    monkeypatch.setattr("torchnn.adopt.rules.ALWAYS_PAYS", True)


def pair(**options):
    twin, ours = nn.Embedding(9, 5, **options), nn.Embedding(9, 5, **options)
    ours.load_state_dict(twin.state_dict())
    return torchnn.convert(ours), twin


@pytest.mark.parametrize("indices", [INDICES, INDICES.t(), INDICES[0], INDICES[0, 0]], ids=str)
@pytest.mark.parametrize(
    ("options", "is_ours"),
    [
        ({}, True),
        ({"padding_idx": -6}, True),
        ({"dtype": torch.bfloat16}, True),
        ({"max_norm": 1.0}, False),
        ({"scale_grad_by_freq": True}, False),
        ({"sparse": True}, False),
    ],
    ids=str,
)
def test_values_and_gradients(indices, options, is_ours):
    results, layers = [], pair(**options)
    for layer in layers:
        output = layer(indices)
        assert ("Function" in output.grad_fn.name()) == (is_ours and layer is layers[0])
        output += 1  # as models add their positions
        layer.weight.detach().mul_(2)  # which backward does not read
        output.square().sum().backward()
        results.append([output, output.stride(), layer.weight.grad])
    assert_close(*results)
    assert ("sped up: a dense gradient" in torchnn.explain(layers[0])) == is_ours


def test_indices_that_are_no_tensor():
    with pytest.raises(TypeError, match="must be Tensor"):
        pair()[0](None)


def test_second_derivatives():
    results = []
    for layer in pair(padding_idx=0):
        [slope] = torch.autograd.grad(layer(INDICES).sin().sum(), layer.weight, create_graph=True)
        results += torch.autograd.grad(slope.square().sum(), layer.weight)
    assert_close(*results)


@pytest.mark.parametrize("index", [9, -1])
def test_an_index_out_of_range(index):
    with pytest.raises(IndexError, match="out of range"):
        pair()[0](torch.tensor([index]))


def test_a_deleted_layer_frees_its_table_at_once():
    gc.disable()
    try:
        table = weakref.ref(pair()[0].weight)
        assert table() is None
    finally:
        gc.enable()
