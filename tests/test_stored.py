"""Files that earlier releases wrote open whole, and compute what they computed then."""

import pytest
import torch
from judge import ROOT, needs_linear_loss
from stored.make import cases, results
from torch import nn

import torchnn


def load(release):
    return torch.load(ROOT / "tests" / "stored" / f"{release}.pt", weights_only=False)


@pytest.fixture(params=["0.1.1", pytest.param("0.2.0", marks=needs_linear_loss)])
def stored(request):
    return load(request.param)


def assert_compute_as_before(modules, stored):
    assert list(modules) == list(stored["results"])
    for name, (inputs, expected) in stored["results"].items():
        got = results(modules[name], inputs)
        torch.testing.assert_close(got, expected, rtol=1e-5, atol=1e-6, msg=f"{name}: {{}}".format)


def test_pickled_modules(stored, head_route):
    modules = stored["modules"]
    classes = {type(each) for each in modules.modules() if "torchnn" in type(each).__module__}
    assert len(classes) == 10 and all(getattr(torchnn, c.__name__) is c for c in classes)
    assert all(kind.__name__ in repr(modules) for kind in classes)
    torch.testing.assert_close(modules.state_dict(), stored["state_dict"], rtol=0, atol=0)
    assert_compute_as_before(modules, stored)


@needs_linear_loss
def test_pickled_conversions_are_still_at_work(monkeypatch):
    monkeypatch.setattr("torchnn.adopt.rules.ALWAYS_PAYS", True)
    network = load("0.2.0")["modules"]["converted network"]
    assert "left" not in torchnn.explain(network)
    assert network[0](torch.ones(2)).grad_fn.name() == "DenseFunctionBackward"


@needs_linear_loss
def test_state_dict(stored):
    made = cases()
    modules = nn.ModuleDict({name: made[name][0] for name in stored["results"]})
    modules.load_state_dict(stored["state_dict"])
    assert_compute_as_before(modules, stored)
