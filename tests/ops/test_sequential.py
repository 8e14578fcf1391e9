from copy import deepcopy
from functools import partial
from itertools import pairwise, product

import pytest
import torch
from every_op import as_ours, second_derivatives
from judge import (
    FLOATS,
    LAYOUTS,
    assert_keeps_denormals,
    check,
    denormal_logarithms,
    leaf,
    needs_jit,
    restrided,
)
from routes import limit_products
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrize, prune

import torchnn
from torchnn import _C
from torchnn.core.product import ANY_PRODUCT
from torchnn.ops.dense import dense_backward
from torchnn.ops.sequential import sequential_backward
from torchnn.sequential import ACTIVATION_LAYERS

ACTIVATIONS = [None, *[layer.__base__ for layer in ACTIVATION_LAYERS], partial(nn.GELU, "tanh")]
# One of each kind that fusion tells apart: applied in registers, reading y, and reading z.
KINDS = [None, nn.ReLU, nn.Sigmoid, nn.SiLU]
PAIRS = [*product(KINDS, repeat=2), *[(f, f) for f in ACTIVATIONS if f not in KINDS]]


def network(widths, activations):
    layers = []
    for sizes, activation in zip(pairwise(widths), activations):
        layers += [nn.Linear(*sizes), *([activation()] if activation else [])]
    return nn.Sequential(*layers)


def check_network(twin, x, **more):
    ours, names = as_ours(deepcopy(twin)), [name for name, _ in twin.named_parameters()]

    def caller(model):
        return lambda x, *values: functional_call(model, dict(zip(names, values)), x)

    check(caller(ours), caller(twin), x, *twin.parameters(), **more)


def nodes(output):
    """The names of the nodes from the output back to the input."""
    node, names = output.grad_fn, []
    while node is not None and node.next_functions:
        names.append(node.name().removesuffix("FunctionBackward"))
        node = node.next_functions[0][0]
    return names


@pytest.mark.parametrize(("hidden", "last"), PAIRS)
@pytest.mark.parametrize("batch", [(), (0,), (2,), (61,), (3, 5)], ids=str)
def test_activations(device, batch, hidden, last):
    twin = network([40, 67, 33, 40], [hidden, hidden, last]).to(device)
    check_network(twin, leaf(*batch, 40, device=device))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("rows", [3, 50, _C.most_hidden_values // 300 + 1])
def test_small_and_large(device, rows, dtype):
    twin = network([9, 300, 20, 4], [nn.Sigmoid, nn.Sigmoid, None]).to(device, dtype)
    check_network(twin, leaf(rows, 9, dtype=dtype, device=device), roundings=6)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_strides(device, layout):
    twin = network([6, 20, 5], [nn.ReLU, None]).to(device)
    for batch in (17,), (4, 3):
        upstream = restrided(torch.randn(*batch, 5, device=device), layout)
        check_network(twin, restrided(leaf(*batch, 6, device=device), layout), upstream=upstream)


def test_every_frozen_mix(device):
    twin = network([5, 18, 7, 3], [nn.ReLU, nn.Sigmoid, None]).to(device)
    twin[2].bias = None
    tensors = [leaf(11, 5, device=device), *twin.parameters()]
    for trainable in product([False, True], repeat=len(tensors)):
        for tensor, is_trainable in zip(tensors, trainable):
            tensor.requires_grad_(is_trainable)
        check_network(twin, tensors[0])


@pytest.mark.parametrize("last", ACTIVATIONS)
@pytest.mark.parametrize("hidden", PAIRS)
def test_second_derivatives_are_none_where_the_twins_are(hidden, last):
    twin, x = network([4, 4, 4, 1], [*hidden, last]), leaf(6, 4)
    leaves = [x, *twin.parameters()]
    torch.testing.assert_close(
        *[second_derivatives(model(x).sum(), leaves) for model in (as_ours(twin), twin)]
    )


def test_a_step_between_two_backward_passes():
    twin, x, results = network([4, 3], [nn.Sigmoid]), torch.randn(6, 4), []
    for model in as_ours(deepcopy(twin)), twin:
        optimizer, output = torch.optim.SGD(model.parameters(), 0.1), model(x)
        for loss in output.sum(), output.square().sum():
            loss.backward(retain_graph=True)
            optimizer.step()
        results.append(list(model.parameters()))
    torch.testing.assert_close(*results)


@needs_jit
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_torchscript_child():
    twin, x = nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.Linear(4, 4))), leaf(6, 4)
    torch.testing.assert_close(as_ours(twin)(x), twin(x))


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_a_fused_sigmoid_keeps_denormals(instruction_set, dtype):
    x, model = denormal_logarithms(dtype), torchnn.Sequential(nn.Linear(1, 1, False), nn.Sigmoid())
    nn.init.ones_(model.to(dtype)[0].weight)
    assert_keeps_denormals(model(x[:, None])[:, 0], x.double().exp())


def test_other_children_are_called_between_runs():
    twin = nn.Sequential(
        *[nn.ReLU(), nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.Softplus()],
        *[nn.Linear(8, 3), nn.ReLU(), nn.Sigmoid()],
    )
    check_network(twin, leaf(6, 4))
    output = as_ours(twin)(leaf(6, 4))
    assert nodes(output) == ["Chain", "SoftplusBackward0", "Sequential", "ReLU"]


def test_it_is_a_sequential():
    model = torchnn.Sequential(torchnn.Dense(3, 4), nn.ReLU(), nn.Linear(4, 2))
    assert list(model.state_dict()) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert type(model[:2]) is torchnn.Sequential and isinstance(model, nn.Sequential)
    assert nodes(model(leaf(5, 3))) == ["Sequential"]
    assert torchnn.Sequential()("anything") == "anything"


def test_one_layer_used_twice():
    layer = nn.Linear(4, 4)
    check_network(nn.Sequential(layer, nn.ReLU(), layer), leaf(6, 4))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


CHANGES = {
    "forward hook": lambda m: m[2].register_forward_hook(lambda _, args, out: out + 1),
    "pre-hook": lambda m: m[1].register_forward_pre_hook(lambda _, args: args[0] - 0.1),
    "backward hook": lambda m: m[2].register_full_backward_hook(lambda _, g, __: (3 * g[0],)),
    "backward pre-hook": lambda m: m[3].register_full_backward_pre_hook(lambda _, g: (3 * g[0],)),
    "parametrization": lambda m: parametrize.register_parametrization(m[2], "weight", Doubled()),
    "pruning": lambda m: prune.l1_unstructured(m[2], "weight", 0.5),
    "own forward": lambda m: setattr(m[1], "forward", torch.tanh),
    "new child": lambda m: m.__setitem__(1, nn.Tanh()),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_child_changed_after_the_first_call(change):
    twin = network([4, 8, 8, 3], [nn.ReLU, nn.Sigmoid, None])
    ours, x, results = as_ours(deepcopy(twin)), leaf(6, 4), []
    for model in ours, twin:
        model(x)
        change(model)
        output = model(x)
        results.append((output, torch.autograd.grad(output.sum(), [x, *model.parameters()])))
    torch.testing.assert_close(*results)


def test_global_hooks_and_patched_classes_are_obeyed(monkeypatch):
    model, seen = torchnn.Sequential(torchnn.Dense(3, 4), torchnn.ReLU()), []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        model(leaf(2, 3))
    assert seen == [*model, model]
    monkeypatch.setattr(torchnn.ReLU, "forward", lambda _, x: x * 0 - 1)
    assert (model(leaf(2, 3)) == -1).all()


def test_layers_that_do_not_fit_are_named():
    model = torchnn.Sequential(torchnn.Dense(3, 4), torchnn.ReLU(), torchnn.Dense(5, 2))
    with pytest.raises(ValueError, match=r"shape \(outputs, 4\) for input with 4 .* got \(2, 5\)"):
        model(leaf(2, 3))


@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_half_precision_is_the_same_with_and_without_gradients(device, dtype):
    model = as_ours(network([64, 256, 8], [nn.ReLU, None])).to(device, dtype)
    x = leaf(64, 64, dtype=dtype, device=device)
    output = model(x)
    with torch.no_grad():
        assert torch.equal(model(x), output)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_create_graph_does_not_move_the_masks(dtype):
    model = as_ours(network([64, 256, 256, 1], [nn.ReLU, nn.ReLU, None])).to(dtype)
    x = leaf(8, 64, 64, dtype=dtype)
    output = model(x).sum()
    [plain] = torch.autograd.grad(output, x, retain_graph=True)
    with torch.autocast("cpu"):
        [differentiable] = torch.autograd.grad(output, x, create_graph=True)
    assert (differentiable - plain).float().norm() < 0.01 * plain.float().norm()


def test_frozen_layers_do_not_keep_their_input():
    twin, x = network([4, 8, 4], [nn.ReLU, None]).requires_grad_(False), leaf(6, 4)

    def residual(model, x):
        hidden = x * 1
        hidden += model(hidden)
        return hidden

    check(partial(residual, as_ours(deepcopy(twin))), partial(residual, twin.double()), x)


@pytest.mark.parametrize("kind", ["complex", "sparse"])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_layers_that_cannot_be_fused_still_run(kind):
    twin = nn.Sequential(nn.Linear(3, 3, dtype=torch.cfloat if kind == "complex" else None))
    if kind == "sparse":
        twin[0].weight = nn.Parameter(twin[0].weight.detach().to_sparse_csr())
    x = torch.randn(2, 3, dtype=twin[0].bias.dtype)
    expected = twin(x)
    torch.testing.assert_close(torchnn.Sequential(*twin)(x), expected)


@pytest.mark.parametrize("depth", [1, 2])
def test_only_the_gradients_asked_for_are_computed(monkeypatch, depth):
    model = as_ours(network([300] * (depth + 1), [nn.ReLU] * depth))
    model, x, computed = model[0] if depth == 1 else model, leaf(100, 300), []
    limit_products(ANY_PRODUCT)
    for kernel in dense_backward, sequential_backward:
        spy = lambda *args, f=kernel.cpu: computed.append(f(*args)) or computed[-1]  # noqa: E731
        monkeypatch.setattr(kernel, "cpu", spy)
    leaves, output = [x, *model.parameters()], model(x).sum()
    expected = torch.autograd.grad(output, leaves, retain_graph=True)
    for i, tensor in enumerate(leaves):
        torch.testing.assert_close(
            torch.autograd.grad(output, tensor, retain_graph=True)[0], expected[i]
        )
        assert [grad is not None for grad in computed[-1]] == [t is tensor for t in leaves]
