"""What `convert`, `revert` and `explain` do to a model."""

import copy
import io
import pickle
import warnings
import weakref
from functools import partial

import pytest
import torch
from adoption import assert_same, is_ours, mlp, unchanged
from judge import leaf, needs_jit, needs_linear_loss
from routes import limit_products
from torch import nn
from torch.nn.utils import prune

import torchnn
from torchnn import convert, explain, revert
from torchnn.adopt import rules
from torchnn.core import internals, product
from torchnn.core.extension import _C

LABELS = torch.tensor([0, 2, 1, -100, 2, 0])
# Each kind of module that `convert` takes, and what it needs beside an input of shape (6, 4).
KINDS = [
    pytest.param(lambda: nn.Linear(4, 3), (), id="Linear"),
    pytest.param(nn.ReLU, (), id="ReLU"),
    pytest.param(lambda: nn.LeakyReLU(0.2), (), id="LeakyReLU"),
    pytest.param(nn.Sigmoid, (), id="Sigmoid"),
    pytest.param(lambda: nn.GELU("tanh"), (), id="GELU"),
    pytest.param(lambda: nn.Softmax(1), (), id="Softmax"),
    pytest.param(mlp, (), id="Sequential"),
    pytest.param(nn.MSELoss, (torch.ones(6, 4),), id="MSELoss"),
    pytest.param(nn.L1Loss, (torch.ones(6, 4),), id="L1Loss"),
    pytest.param(nn.HuberLoss, (torch.ones(6, 4),), id="HuberLoss"),
    pytest.param(
        lambda: nn.BCEWithLogitsLoss(pos_weight=torch.rand(4)),
        (torch.ones(6, 4),),
        id="BCEWithLogitsLoss",
    ),
    pytest.param(lambda: nn.CrossEntropyLoss(torch.rand(4)), (LABELS,), id="CrossEntropyLoss"),
    pytest.param(
        lambda: nn.LinearCrossEntropyLoss(4, 3, bias=True, label_smoothing=0.1),
        (LABELS,),
        id="LinearCrossEntropyLoss",
        marks=needs_linear_loss,
    ),
]
every_kind = pytest.mark.parametrize(("make", "rest"), KINDS)


def attributes(model):
    return [
        {key: copy.copy(value) if isinstance(value, dict) else value for key, value in each}
        for each in (vars(module).items() for module in model.modules())
    ]


def saved_and_loaded(model):
    torch.save(model, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


def replica(module):
    """What `DataParallel` makes for each device."""
    result = module._replicate_for_data_parallel()
    for name, child in module._modules.items():
        result._modules[name] = replica(child)
    for name, parameter in module._parameters.items():
        setattr(result, name, None if parameter is None else parameter.clone())
    return result


def shallow_copy(module):
    result = copy.copy(module)
    result._modules = {name: shallow_copy(child) for name, child in module._modules.items()}
    result._parameters = copy.deepcopy(module._parameters)
    return result


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": saved_and_loaded,
    "copy": shallow_copy,
    "replica": replica,
}


@every_kind
def test_ours_runs_until_reverted(always_pays, make, rest):
    model, x = make(), leaf(6, 4)
    before, expected, text = attributes(model), model(x, *rest), repr(model)
    for _ in range(2):
        assert convert(model) is model and "forward" in vars(model) and repr(model) == text
        assert is_ours(model(x, *rest))
        torch.testing.assert_close(model(x, *rest), expected)
    for _ in range(2):
        assert revert(model) is model and not is_ours(model(x, *rest))
        assert attributes(model) == before and b"torchnn" not in pickle.dumps(model)


@pytest.mark.parametrize("then", [unchanged, convert, revert])
def test_a_shallow_copy_has_its_own_settings(either_route, then):
    original, x = convert(nn.LeakyReLU(0.5)), -torch.ones(3)
    assert _C.is_uncopied(original, internals.REPLICATE, original.forward.__self__)
    copied = copy.copy(original)
    assert not _C.is_uncopied(original, internals.REPLICATE, original.forward.__self__)
    copied.negative_slope = 0.25
    then(original)
    for pair in (original, copied), copy.deepcopy((original, copied)):
        assert [layer(x)[0].item() for layer in pair] == [-0.5, -0.25]
    assert copy.deepcopy(copied)(x)[0].item() == -0.25


def test_a_module_that_shares_anothers_dict_runs_its_own_forward(either_route):
    class Doubled(nn.Linear):
        def __init__(self, layer):
            self.__dict__ = layer.__dict__

        def forward(self, x):
            return 2 * super().forward(x)

    assert_same(lambda convert: Doubled(layer := convert(nn.Linear(4, 4)))(layer.bias))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_input_that_requires_grad(either_route):
    assert_same(lambda convert: convert(nn.Linear(4, 3))(leaf(5, 4).to_sparse_csr()))


def test_a_column_major_input_gets_a_column_major_gradient(either_route):
    def program(convert):
        x = leaf(4, 6).t()
        [grad] = torch.autograd.grad(convert(nn.Linear(4, 3))(x).sin().sum(), x)
        return grad, grad.stride()

    assert_same(program)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_loss_of_operands_with_different_strides(always_pays, reduction):
    def program(convert):
        x = leaf(4, 6).t()
        loss = convert(nn.MSELoss(reduction=reduction))(x, torch.randn(6, 4))
        assert is_ours(loss) == (convert is not unchanged and reduction == "mean")
        return loss, loss.stride(), torch.autograd.grad(loss.sum(), x)

    assert_same(program)


@needs_jit
def test_a_tracer_is_not_shown_our_thresholds():
    model, x = convert(nn.Sequential(nn.Linear(4, 4), nn.ReLU())), leaf(6, 4)
    with warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        torch.testing.assert_close(torch.jit.trace(model, x)(x), model(x))


@every_kind
def test_arguments_may_be_named(either_route, make, rest):
    arguments = dict(zip(["input", "target"], [leaf(6, 4), *rest]))
    assert_same(lambda convert: convert(make())(**arguments))


@every_kind
@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
def test_a_copy_uses_its_own_state(either_route, make, rest, duplicate):
    def program(convert):
        original = convert(make())
        other, x = duplicate(original), leaf(6, 4)
        for parameter in original.parameters():
            parameter.data.zero_()
        original.dim, original.reduction, original.inplace = 0, "none", True
        return other(x, *rest), revert(other)(x, *rest)

    assert_same(program)


@every_kind
@pytest.mark.parametrize("how", ["deepcopy", "pickle", "torch.save"])
def test_a_copy_stays_converted(always_pays, make, rest, how):
    original = convert(make())
    other = COPIES[how](original)
    revert(original)
    assert is_ours(other(leaf(6, 4), *rest))


@every_kind
def test_options_changed_later_are_obeyed(either_route, make, rest):
    def program(convert):
        model = convert(make())
        model(leaf(6, 4), *rest)
        model.dim, model.reduction, model.label_smoothing, model.ignore_index = 0, "none", 0.3, 2
        return model(leaf(6, 4), *[tensor.clamp_min(0) for tensor in rest])

    assert_same(program)


def test_a_model_is_freed_with_its_last_reference(either_route):
    model = convert(mlp())
    model(leaf(6, 4))
    weight = weakref.ref(model[0].weight)
    del model
    assert weight() is None


def test_classes_parameters_ties_and_hooks_are_kept(either_route):
    shared, seen = nn.Linear(4, 4), []
    model = nn.Sequential(shared, nn.ReLU(), shared, nn.Linear(4, 4), nn.Softmax(1)).eval()
    model[3].weight = shared.weight
    model[1].register_forward_hook(lambda *_: seen.append("hook"))
    optimizer, parameters = torch.optim.SGD(model.parameters(), 1.0), list(model.parameters())
    x, before = torch.randn(2, 4), shared.weight.detach().clone()
    expected, keys = model(x), list(model.state_dict())
    classes = [(type(module), type(module).forward) for module in model.modules()]

    convert(convert(model))
    assert classes == [(type(module), type(module).forward) for module in model.modules()]
    assert list(model.state_dict()) == keys and not model.training
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    output = model(x)
    torch.testing.assert_close(output, expected)
    output[0, 0].backward()
    optimizer.step()
    assert seen == ["hook", "hook"] and not torch.equal(model[3].weight, before)


class Mine(nn.Linear):
    pass


@pytest.mark.parametrize(
    "module",
    [
        Mine(2, 2),
        nn.LazyConv1d(1, 1),
        nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        nn.Conv2d(1, 1, 1),
        torchnn.Dense(2, 2),
    ],
    ids=lambda module: type(module).__name__,
)
def test_other_types_are_left_alone(module):
    assert "forward" not in vars(convert(module))


@pytest.mark.parametrize("is_set_first", [True, False])
def test_a_forward_of_the_users_is_left_alone(either_route, is_set_first):
    model = mlp() if is_set_first else convert(mlp())
    model[1].forward, x = torch.tanh, leaf(6, 4)
    expected = model[2:](model[0](x).tanh())
    for change in convert, revert:
        torch.testing.assert_close(change(model)(x), expected)
        assert model[1].forward is torch.tanh


def test_converting_again_takes_in_new_modules(always_pays):
    model = convert(nn.ModuleList([nn.Linear(4, 4)]))
    model.append(nn.Linear(4, 4))
    assert [is_ours(layer(leaf(6, 4))) for layer in model] == [True, False]
    assert all(is_ours(layer(leaf(6, 4))) for layer in convert(model))


def test_a_dtype_in_which_pytorch_is_as_fast_is_left_to_it(monkeypatch):
    monkeypatch.setitem(rules.LEFT_DTYPES, nn.Tanh, (torch.float64,))
    layer, size = convert(nn.Tanh()), rules.FEWEST[nn.Tanh]
    assert is_ours(layer(leaf(size, dtype=torch.float32)))
    assert not is_ours(layer(leaf(size, dtype=torch.float64)))
    assert "unless in float64" in explain(layer)


def test_medium_products_are_ours_unless_they_have_few_rows():
    limit_products(product.MEDIUM_PRODUCT)
    layer = convert(nn.Linear(2048, 2048))
    assert [is_ours(layer(torch.randn(rows, 2048))) for rows in (3, 4, 33)] == [False, True, False]
    assert is_ours(convert(mlp())(torch.randn(1, 4)))


def test_explain_has_a_row_for_each_kind_and_outcome(always_pays):
    model = nn.Sequential(nn.Conv2d(1, 1, 1), *[nn.Linear(4, 4) for _ in range(38)])
    model[1].forward = torch.tanh
    before = attributes(convert(model))
    rows = [(row.split(), row) for row in explain(model).splitlines()]

    def count(name, number, outcome):
        return sum(name in words and number in words and outcome in row for words, row in rows)

    assert count("Linear", "37", "sped up") == count("Linear", "1", "left") == 1
    assert count("Conv2d", "1", "left") == 1
    assert len(rows) < 10 and attributes(model) == before


@pytest.mark.parametrize("function", [convert, revert, explain])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
        function({})


def test_lazy_layers_are_sped_up_once_they_have_their_shape(always_pays):
    model = torchnn.convert(nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.ReLU()))
    x = torch.randn(5, 3)
    assert "left" not in torchnn.explain(model)
    torch.testing.assert_close(model(x), output := model(x))
    assert output.grad_fn.name() == "ChainFunctionBackward"
    assert model[0](x).grad_fn.name() == "DenseFunctionBackward"


def test_equal_blocks_share_one_compiled_graph():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for _ in range(3):
        block = torchnn.convert(nn.TransformerEncoderLayer(4, 1, 4, 0.0))
        torch.compile(block, backend=backend, fullgraph=True)(torch.randn(2, 4))
    assert len(graphs) == 1


def test_what_a_module_held_when_it_was_converted_does_not_linger():
    model = nn.Sequential(prune.identity(nn.Linear(3, 3), "weight"))
    model[0].unpicklable = lambda: None
    model.register_full_backward_hook(lambda *_: None)
    layer = torchnn.convert(model)[0]
    prune.remove(layer, "weight")
    del layer.unpicklable
    for copied in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        torch.testing.assert_close(copied(torch.eye(3)), layer(torch.eye(3)))


@pytest.mark.parametrize(
    "context",
    [torch.enable_grad, torch.inference_mode, partial(torch.autocast, "cpu", cache_enabled=False)],
    ids=["cached", "inference", "uncached"],
)
def test_a_weight_changed_inside_an_autocast_region_counts_where_pytorchs_does(
    always_pays, context
):
    def program(convert):
        layer, x = convert(nn.Linear(4, 4)), torch.randn(3, 4)
        with torch.autocast("cpu"), context():
            before = layer(x)
            layer.weight.data.neg_()
            return before, layer(x)

    assert_same(program)
