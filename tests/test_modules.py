"""Our modules in place of their twins."""

import pytest
import torch
from judge import needs_linear_loss
from torch import nn

import torchnn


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


def test_skorch():
    from sklearn.datasets import make_blobs
    from skorch import NeuralNetClassifier

    x, y = make_blobs(300, centers=3, random_state=1)
    model = torchnn.Sequential(torchnn.Dense(2, 16), torchnn.ReLU(), torchnn.Dense(16, 3))
    net = NeuralNetClassifier(model, criterion=torchnn.SoftmaxCrossEntropy, lr=0.05, verbose=0)
    x = x.astype("float32")
    assert net.fit(x, y, epochs=30).score(x, y) > 0.95
    assert net.predict_proba(x).sum(1) == pytest.approx(1, abs=1e-5)
