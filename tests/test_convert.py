from copy import deepcopy

import pytest
import torch
from torch import nn

import torchnn

needs_linear_loss = pytest.mark.skipif(
    not hasattr(nn, "LinearCrossEntropyLoss"), reason="came with torch 2.13"
)


def assert_trains_alike(stock, loss_of):
    ours, results = torchnn.convert(deepcopy(stock)), []
    assert not any(type(module) is nn.Linear for module in ours.modules())
    assert list(ours.state_dict()) == list(stock.state_dict())
    for model in ours, stock:
        torch.manual_seed(1)
        loss = loss_of(model)
        results.append((loss, torch.autograd.grad(loss, model.parameters())))
    torch.testing.assert_close(*results)
    return ours


@pytest.mark.parametrize(
    ("ours", "twin"),
    [
        (lambda: torchnn.Dense(5, 3), lambda: nn.Linear(5, 3)),
        (
            lambda: torchnn.Dense(5, 3, False, dtype=torch.half),
            lambda: nn.Linear(5, 3, False).half(),
        ),
        (
            lambda: torchnn.SoftmaxCrossEntropy(torch.rand(3)),
            lambda: nn.CrossEntropyLoss(torch.rand(3)),
        ),
        pytest.param(
            lambda: torchnn.DenseCrossEntropy(5, 3, bias=True, weight=torch.ones(3)),
            lambda: nn.LinearCrossEntropyLoss(5, 3, bias=True, weight=torch.ones(3)),
            marks=needs_linear_loss,
        ),
    ],
)
def test_same_seed_same_state(ours, twin):
    states = []
    for make in ours, twin:
        torch.manual_seed(3)
        states.append(make().state_dict())
    torch.testing.assert_close(*states)


def test_everything_but_the_class_is_kept():
    shared, seen = nn.Linear(4, 4), []
    model = nn.Sequential(shared, nn.ReLU(), shared, nn.Linear(4, 4), nn.Softmax(1)).eval()
    model[3].weight = shared.weight
    model[1].register_forward_hook(lambda *_: seen.append("hook"))
    optimizer, parameters = torch.optim.SGD(model.parameters(), 1.0), list(model.parameters())
    x, before = torch.randn(2, 4), shared.weight.detach().clone()
    expected = model(x)

    assert torchnn.convert(torchnn.convert(model)) is model
    names = [type(module).__module__.split(".")[0] for module in model.modules()]
    assert set(names) == {"torchnn"} and not model.training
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
        nn.LazyLinear(2),
        nn.Linear(2, 2, dtype=torch.complex64),
        nn.utils.parametrizations.weight_norm(nn.Linear(2, 2)),
        nn.Softmax(),
        nn.CrossEntropyLoss(label_smoothing=-0.1),
        nn.CrossEntropyLoss(label_smoothing=torch.tensor(0.1)),
        nn.CrossEntropyLoss(ignore_index=torch.tensor(1)),
        nn.Tanh(),
    ],
    ids=lambda module: type(module).__name__,
)
def test_what_would_differ_is_left_alone(module):
    kind = type(module)
    assert type(torchnn.convert(module)) is kind


@needs_linear_loss
def test_linear_cross_entropy_loss():
    x, labels = torch.randn(6, 5), torch.tensor([0, 1, -100, 2, 2, 0])
    stock = nn.LinearCrossEntropyLoss(5, 3, bias=True, label_smoothing=0.1)
    assert (
        type(assert_trains_alike(stock, lambda model: model(x, labels)))
        is torchnn.DenseCrossEntropy
    )
    spatial = nn.LinearCrossEntropyLoss(5, 3, out_features=(2,))
    assert type(torchnn.convert(spatial)) is nn.LinearCrossEntropyLoss


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("hooked", [False, True])
def test_transformer_encoder(hooked):
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation=nn.ReLU(), batch_first=True)
    stock, x = nn.TransformerEncoder(layer, 2), torch.randn(3, 5, 16)
    if hooked:  # which leaves the fused inference path, and hands the layers nested tensors
        stock.layers[1].linear1.register_forward_hook(lambda *_: None)
    padding = torch.arange(5) >= torch.tensor([[5], [3], [2]])
    ours = assert_trains_alike(stock, lambda model: model(x, None, padding).sin().mean())
    with torch.no_grad():
        torch.testing.assert_close(*[model.eval()(x, None, padding) for model in (ours, stock)])


def test_distilbert():
    from transformers import DistilBertConfig, DistilBertForSequenceClassification

    config = DistilBertConfig(vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=32)
    ids, labels = torch.randint(50, (3, 7)), torch.tensor([0, 1, 1])
    stock = DistilBertForSequenceClassification(config)
    assert_trains_alike(stock, lambda model: model(ids, labels=labels).loss)


def test_skorch():
    from sklearn.datasets import make_blobs
    from skorch import NeuralNetClassifier

    x, y = make_blobs(300, centers=3, random_state=1)
    model = torchnn.Sequential(torchnn.Dense(2, 16), torchnn.ReLU(), torchnn.Dense(16, 3))
    net = NeuralNetClassifier(model, criterion=torchnn.SoftmaxCrossEntropy, lr=0.05, verbose=0)
    x = x.astype("float32")
    assert net.fit(x, y, epochs=30).score(x, y) > 0.95
    assert net.predict_proba(x).sum(1) == pytest.approx(1, abs=1e-5)
