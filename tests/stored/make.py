"""Stores modules and their state as this release does, beside this script: make.py VERSION

Later releases must open each file here. Run it once for a release, and never replace its file.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import torchnn


def results(module, inputs):
    """The output and the gradients, as lists, which take less room than tensors."""
    x, *rest = map(torch.tensor, inputs)
    output = module(x.requires_grad_(), *rest)
    grads = torch.autograd.grad(output.sin().sum(), [x, *module.parameters()])
    return [tensor.tolist() for tensor in (output, *grads)]


def cases():
    x, labels, weight = torch.randn(3, 2).tolist(), [1, 0, 1], torch.tensor([0.5, 2.0])
    p = torch.rand(3, 2).tolist()
    usual = {"weight": weight, "ignore_index": 0, "reduction": "sum", "label_smoothing": 0.1}
    options = usual | {"logit_scale": 1.5, "softcap": 2.0, "z_loss": 0.1}
    layers = torchnn.Dense(2, 2), torchnn.ReLU(inplace=True), torchnn.Dense(2, 2, bias=False)
    stock = nn.Linear(2, 2), nn.Sigmoid(), nn.ReLU(), nn.Softmax(0)
    convert = torchnn.convert
    return {
        "network": (torchnn.Sequential(*layers, torchnn.Sigmoid(), torchnn.Softmax(0)), [x]),
        "step": (torchnn.Step(), [x]),
        "squared error": (torchnn.SquaredError(reduction="none"), [x, p]),
        "categorical": (torchnn.CategoricalCrossEntropy(reduction="sum", eps=0.3), [p, labels]),
        "loss": (torchnn.SoftmaxCrossEntropy(**options), [x, labels]),
        "head": (torchnn.DenseCrossEntropy(2, 2, bias=True, **options), [x, labels]),
        "converted network": (convert(nn.Sequential(*stock)), [x]),
        "converted squared error": (convert(nn.MSELoss(reduction="sum")), [x, p]),
        "converted loss": (convert(nn.CrossEntropyLoss(**usual)), [x, labels]),
        "converted head": (convert(nn.LinearCrossEntropyLoss(2, 2, **usual)), [x, labels]),
    }


if __name__ == "__main__":
    torch.manual_seed(1)
    made = cases()
    modules = nn.ModuleDict({name: module for name, (module, _) in made.items()})
    stored = {
        "modules": modules,
        "state_dict": modules.state_dict(),
        "results": {name: (args, results(module, args)) for name, (module, args) in made.items()},
    }
    torch.save(stored, Path(__file__).with_name(f"{sys.argv[1]}.pt"))
