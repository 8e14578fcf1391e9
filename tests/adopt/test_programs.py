"""Programs that work in PyTorch, and must give the same after `convert`."""

import pytest
import torch
from adoption import assert_same, mlp, trained
from judge import leaf, needs_linear_loss
from torch import nn
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads

pytestmark = pytest.mark.usefixtures("either_route")


def test_an_initialiser_that_reads_the_type():
    def initialise(module):
        if type(module) is nn.Linear:
            nn.init.constant_(module.weight, 0.1)

    assert_same(lambda convert: trained(convert(mlp()).apply(initialise), leaf(6, 4)))


def test_a_complex_model():
    def program(convert):
        model = nn.Sequential(nn.Linear(3, 3, dtype=torch.cfloat), nn.Sigmoid())
        return trained(convert(model), torch.randn(2, 3, dtype=torch.cfloat))

    assert_same(program)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("shapes", [[(), (1,)], [(1,), ()], [(4, 1), (4,)]], ids=str)
def test_a_squared_error_that_broadcasts(shapes):
    assert_same(lambda convert: convert(nn.MSELoss())(*[leaf(*shape) for shape in shapes]))


@pytest.mark.parametrize("is_alone", [True, False])
@pytest.mark.parametrize(
    ("name", "shape"), [("bias", (1, 3)), ("bias", (1,)), ("bias", ()), ("weight", (4,))], ids=str
)
def test_parameters_of_other_shapes(name, shape, is_alone):
    def program(convert):
        layer = nn.Linear(4, 3, bias=False)
        model = convert(layer if is_alone else nn.Sequential(layer, nn.ReLU()))
        setattr(layer, name, nn.Parameter(torch.randn(shape)))
        return trained(model, leaf(6, 4))

    assert_same(program)


@pytest.mark.filterwarnings("ignore:Implicit dimension")
@pytest.mark.parametrize("shape", [(3,), (2, 3), (2, 3, 4), (2, 3, 4, 5)], ids=str)
def test_a_softmax_without_a_dim(shape):
    assert_same(lambda convert: convert(nn.Softmax())(leaf(*shape)))


@pytest.mark.parametrize(
    "options",
    [
        {"label_smoothing": -0.1},
        {"label_smoothing": torch.tensor(0.1)},
        {"ignore_index": torch.tensor(1)},
    ],
    ids=str,
)
def test_options_that_our_loss_refuses(options):
    labels = torch.tensor([0, 1, 2])
    assert_same(lambda convert: convert(nn.CrossEntropyLoss(**options))(leaf(3, 4), labels))


@pytest.mark.parametrize(
    "target", [torch.tensor([[1.0], [0.0]]), torch.zeros(2, 3).double()], ids=["one column", "wide"]
)
def test_targets_that_our_loss_refuses_or_converts(target):
    assert_same(lambda convert: convert(nn.CrossEntropyLoss())(leaf(*target.shape), target))


@needs_linear_loss
@pytest.mark.parametrize("out_features", [(), (2,)], ids=str)
def test_a_linear_loss_never_calls_its_layer(out_features):
    def program(convert):
        head = convert(nn.LinearCrossEntropyLoss(5, 3, out_features=out_features, bias=True))
        head.linear.register_forward_hook(lambda _, args, logits: 2 * logits)
        return trained(head, leaf(6, 5), torch.randint(3, (6, *out_features)))

    assert_same(program)


def test_an_optimizer_step_between_two_backward_passes():
    def program(convert):
        model = convert(nn.Sequential(nn.Linear(4, 3), nn.Sigmoid()))
        optimizer, output = torch.optim.SGD(model.parameters(), 0.1), model(torch.randn(6, 4))
        for loss in output.sum(), output.square().sum():
            loss.backward(retain_graph=True)
            optimizer.step()
        return list(model.parameters())

    assert_same(program)


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_residual_added_in_place_to_a_permuted_input(is_alone):
    def program(convert):
        conv, linear = nn.Conv1d(2, 4, 1), nn.Linear(4, 4)
        block = convert(linear if is_alone else nn.Sequential(linear, nn.ReLU()))
        hidden = conv(torch.randn(3, 2, 5)).permute(0, 2, 1)
        hidden += block(hidden)
        return torch.autograd.grad(hidden.sin().sum(), [conv.weight, linear.weight])

    assert_same(program)


def test_a_lazy_gradient_penalty_under_adam():
    def program(convert):
        model = convert(nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))).double()
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for step in range(8):
            loss = model(x := leaf(6, 4, dtype=torch.float64)).sum()
            if step % 2:
                loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return list(model.parameters())

    assert_same(program)


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("place", ["0", "1", "4", "", "every module"])
def test_old_style_backward_hooks(place):
    def program(convert):
        model, seen = convert(mlp()), []
        register = nn.modules.module.register_module_backward_hook
        if place != "every module":
            register = model.get_submodule(place).register_backward_hook
        with register(lambda _, *grads: seen.append(grads)):
            return trained(model, leaf(6, 4)), seen

    assert assert_same(program)[1]


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
def test_an_old_style_backward_hook_on_a_parent_of_another_type():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 3)

        def forward(self, x):
            return self.layer(x)

    def program(convert):
        model, seen = Parent(), []
        model.register_backward_hook(lambda _, *grads: seen.append(grads))
        return trained(convert(model), leaf(6, 4)), seen

    assert assert_same(program)[1]


def test_per_sample_gradients():
    def program(convert):
        model = convert(mlp())
        call_for_per_sample_grads(model)(torch.randn(6, 4)).sin().sum().backward()
        return [parameter.grad_sample for parameter in model.parameters()]

    assert_same(program)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("hooked", [False, True])
def test_transformer_encoder(hooked):
    def program(convert):
        layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, activation=nn.ReLU(), batch_first=True)
        model, x = convert(nn.TransformerEncoder(layer, 2)), torch.randn(3, 5, 16)
        if hooked:  # which leaves the fused inference path, and hands the layers nested tensors
            model.layers[1].linear1.register_forward_hook(lambda *_: None)
        padding = torch.arange(5) >= torch.tensor([[5], [3], [2]])
        grads = torch.autograd.grad(model(x, None, padding).sin().mean(), model.parameters())
        with torch.no_grad():
            return grads, model.eval()(x, None, padding)

    assert_same(program)


def test_distilbert():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    def program(convert):
        config = DistilBertConfig(vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=32)
        config.dropout = config.attention_dropout = config.seq_classif_dropout = 0.0
        model = convert(DistilBertForSequenceClassification(config))
        loss = model(torch.randint(50, (3, 7)), labels=torch.tensor([0, 1, 1])).loss
        return loss, torch.autograd.grad(loss, model.parameters())

    assert_same(program)
