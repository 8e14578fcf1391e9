"""Runs of Dense layers, norms, activations and dropouts, as one node of a Sequential."""

from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from every_op import as_ours, scalar, second_derivatives
from hypothesis import given
from hypothesis import strategies as st
from judge import leaf
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torchnn

WIDTH = 6
LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Linear(WIDTH, WIDTH, bias=False),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.RMSNorm(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH, momentum=None, affine=False),
    lambda: nn.BatchNorm1d(WIDTH).eval(),
    lambda: torchnn.Dropout(0.3),
    lambda: torchnn.Dropout(0.3).eval(),
    lambda: nn.LeakyReLU(0.2),
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Sequential(nn.Tanh())),
    nn.ReLU,
    nn.Sigmoid,
    nn.GELU,
    nn.Softplus,  # which ends a run
]


def tabular(norm=nn.BatchNorm1d, activation=nn.GELU):
    def block(inputs):
        return nn.Sequential(nn.Linear(inputs, 64), norm(64), activation(), nn.Dropout(0.2))

    return nn.Sequential(block(8), block(64), nn.Linear(64, 3))


@given(st.lists(st.sampled_from(LAYERS), min_size=1, max_size=7), st.integers(0, 2**31))
def test_a_run_is_its_layers_one_by_one(makers, seed):
    torch.manual_seed(seed)
    # Our Dropout on both sides draws the same masks. The other layers are PyTorch's.
    twin = nn.Sequential(*[make() for make in makers]).double()
    x = torch.randn(9, WIDTH, dtype=torch.float64)
    for tensor in x, *twin.parameters():
        tensor.detach().uniform_(-1, 1)
        tensor.requires_grad_(bool(torch.rand(()) < 0.7))
    results = []
    for model in torchnn.Sequential(*deepcopy(twin)), twin:
        torch.manual_seed(seed)
        output, leaves = model(x), [t for t in (x, *model.parameters()) if t.requires_grad]
        loss = scalar(output)
        grads = torch.autograd.grad(loss, leaves, retain_graph=True) if leaves else ()
        second = [
            [torch.zeros_like(t) if g is None else g for g, t in zip(row or [None] * 99, leaves)]
            for row in second_derivatives(loss, leaves)
        ]
        torch.manual_seed(seed)
        with torch.no_grad():
            results.append((output, grads, second, model(x), list(model.buffers())))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("wrap", [torchnn.convert, as_ours], ids=["converted", "ours"])
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm, nn.RMSNorm])
def test_nested_blocks_are_one_node(wrap, norm):
    node = wrap(tabular(norm))(torch.randn(32, 8)).grad_fn
    assert {type(n).__name__ for n, _ in node.next_functions if n} == {"AccumulateGrad"}


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU])
def test_it_saves_half_of_what_eager_does(activation):
    def saved_bytes(model):
        storages = {}

        def pack(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            model(torch.randn(4096, 8))
        return sum(tensor.nbytes for tensor in storages.values())

    stock = tabular(activation=activation)
    assert saved_bytes(torchnn.convert(deepcopy(stock))) < 0.52 * saved_bytes(stock)


def test_a_bias_may_change_before_backward_as_the_twins_may():
    twin = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.GELU(), nn.Linear(5, 2))
    x, results = torch.randn(7, 4), []
    for model in torchnn.Sequential(*deepcopy(twin)), twin:
        loss = scalar(model(x))
        for layer in model[0], model[1], model[3]:
            nn.init.ones_(layer.bias)
        results.append(torch.autograd.grad(loss, model.parameters()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("shape", [(300, 70), (2, 300), (3, 70, 5), (2, 3, 40)], ids=str)
@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.LayerNorm, nn.RMSNorm])
@pytest.mark.parametrize("activations", [[], [nn.GELU()], [nn.Tanh()]], ids=str)
def test_a_norm_applies_the_mask_that_dropout_would(instruction_set, shape, norm, activations):
    layers = norm(shape[1 if norm is nn.BatchNorm1d else -1], 0.1), *activations, torchnn.Dropout()
    x, upstream, results = leaf(*shape), torch.randn(shape), []
    for model in torchnn.Sequential(*layers), nn.Sequential(*layers):
        torch.manual_seed(1)
        output = model(x)
        results.append((output, torch.autograd.grad(output, [x, *model.parameters()], upstream)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_under_autocast():
    twin, x, results = tabular(nn.LayerNorm).eval(), torch.randn(64, 8), []
    for model in as_ours(deepcopy(twin)), twin:
        with torch.autocast("cpu", torch.bfloat16):
            output = model(x)
        results.append((output, *torch.autograd.grad(output.mean(), model.parameters())))
    for got, expected in zip(*results):
        assert got.dtype is expected.dtype and (got - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("wrap", [torchnn.convert, as_ours], ids=["converted", "ours"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_under_checkpointing_the_twin_draws_its_own_masks(wrap, reentrant):
    twin, x, results = tabular(nn.LayerNorm).double(), leaf(32, 8, dtype=torch.float64), []
    for model in twin, wrap(deepcopy(twin)):
        torch.manual_seed(1)
        output = checkpoint(model, x, use_reentrant=reentrant)
        scalar(output).backward()
        results.append((output, x.grad))
        x.grad = None
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_does_not_change_the_masks_of_our_dropout(reentrant):
    model = torchnn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), torchnn.Dropout()).double()
    x, results = leaf(32, 8, dtype=torch.float64), []
    for call in model, lambda x: checkpoint(model, x, use_reentrant=reentrant):
        torch.manual_seed(1)
        scalar(output := call(x)).backward()
        results.append((output, x.grad))
        x.grad = None
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("wrap", [torchnn.convert, as_ours], ids=["converted", "ours"])
def test_a_hook_or_mode_may_come_or_go_between_the_passes_of_a_checkpoint(wrap):
    twin = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    x, labels, results = leaf(8, 8), torch.arange(8), []
    for model, criterion in (
        map(wrap, deepcopy([twin, nn.CrossEntropyLoss()])),
        (twin, nn.CrossEntropyLoss()),
    ):
        with model[1].register_forward_hook(lambda *_: None):
            loss = checkpoint(
                lambda x, m=model, c=criterion: c(m(x), labels), x, use_reentrant=False
            )
        first = torch.autograd.grad(loss, model.parameters(), retain_graph=True)
        with FlopCounterMode(display=False):
            loss.backward()
        results.append((first, [parameter.grad for parameter in model.parameters()]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5, True), nn.ReLU(True)], ids=["dropout", "relu"])
def test_a_first_layer_that_works_in_place_still_changes_its_input(layer):
    x = -torch.ones(4, 30)
    torchnn.Sequential(nn.Dropout().eval(), layer, nn.Linear(30, 2))(x)
    assert (x == 0).any()


WRAPPERS = [
    lambda *layers: torchnn.convert(nn.Sequential(*layers)),
    torchnn.Sequential,
    lambda *layers: torchnn.Sequential(*map(as_ours, layers)),
]


@pytest.mark.parametrize("wrap", WRAPPERS[:2])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("during", ["forward", "backward"])
@pytest.mark.parametrize(
    "context",
    [
        lambda model: torch.device("cpu"),
        lambda model: FlopCounterMode(display=False),
        lambda model: model[0].register_forward_hook(lambda *_: None),
        lambda model: nn.modules.module.register_module_forward_hook(lambda *_: None),
    ],
)
def test_checkpointing_finds_the_mask_again_whatever_comes_and_goes(
    wrap, reentrant, during, context
):
    model, x = wrap(nn.Dropout()), torch.ones(5000, requires_grad=True)
    with context(model) if during == "forward" else nullcontext():
        y = checkpoint(torch.enable_grad()(model), x, use_reentrant=reentrant)
    with context(model) if during == "backward" else nullcontext():
        y.sum().backward()
    assert torch.equal(x.grad, y) and 0 < y.count_nonzero() < 5000


@pytest.mark.parametrize("wrap", WRAPPERS[:2])
def test_a_model_traced_in_evaluation_keeps_its_dropout(wrap):
    traced = torch.fx.symbolic_trace(wrap(nn.Linear(4, 500), nn.Dropout()).eval())
    assert 0 < traced.train()(torch.randn(4)).count_nonzero() < 500


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_inference_mode_outranks_enable_grad(wrap):
    layers = [nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU(), nn.Linear(WIDTH, 2)]
    twin, model = nn.Sequential(*deepcopy(layers)), wrap(*layers)
    with torch.inference_mode(), torch.enable_grad():
        x = torch.randn(3, WIDTH)
        torch.testing.assert_close([model(x), model[0](x)], [twin(x), twin[0](x)])


@pytest.mark.parametrize("kind", [nn.LayerNorm, nn.BatchNorm1d])
def test_constant_parameter_gradients_can_be_differentiated(kind):
    norm = as_ours(kind(WIDTH))
    output = norm(torch.randn(3, WIDTH))
    grads = torch.autograd.grad(output.sum(), [*norm.parameters()], create_graph=True)
    assert all(grad.requires_grad for grad in grads)
