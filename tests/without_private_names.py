"""Imports torchnn once for each private name of torch's, with that name hidden, and uses it."""

import operator
import os
import re
import sys
from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch._dynamo
from torch import func, nn
from torch.utils.flop_counter import FlopCounterMode

torch.set_num_threads(1)  # so that no threads exist when the process forks
torch.manual_seed(0)
STOCK = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 4), nn.Sigmoid(), nn.Softmax(1))
X, LABELS, WEIGHT = torch.randn(5, 3), torch.tensor([0, 1, 1, 0, 1]), torch.randn(2, 4)


def uses(model, criterion, head):
    def f(x):
        hidden = model(x)
        return criterion(hidden, LABELS) + head(hidden, WEIGHT)

    loss = f(x := X.clone().requires_grad_())
    leaves = [x, *model.parameters()]
    results = [torch.autograd.grad(n * loss, leaves, retain_graph=True) for n in (2, 3)]
    [slope] = torch.autograd.grad(loss, x, create_graph=True)
    results += torch.autograd.grad(slope.square().sum(), leaves)
    with FlopCounterMode(display=False):
        results.append(f(X))
    transforms = func.grad, func.functionalize, func.hessian, lambda f: func.jacfwd(func.jacfwd(f))
    return results + [transform(f)(X) for transform in transforms]


def twin_head(hidden, weight):
    return nn.functional.cross_entropy(hidden @ weight.t(), LABELS)


def check_without(hidden):
    getter = operator.attrgetter
    operator.attrgetter = lambda path, *more: getter(
        path + "_gone" * (not more and hidden in (path, "all")), *more
    )
    import torchnn.core.internals

    operator.attrgetter = getter
    assert torchnn.core.internals.missing
    head = partial(torchnn.functional.dense_cross_entropy, target=LABELS)
    ours = torchnn.Sequential(*STOCK[:-1], torchnn.Softmax()), torchnn.SoftmaxCrossEntropy(), head
    torch.testing.assert_close(uses(*ours), EXPECTED)
    converted = torchnn.convert(STOCK), torchnn.convert(nn.CrossEntropyLoss()), twin_head
    torch.testing.assert_close(uses(*converted), EXPECTED)
    model = nn.Linear(3, 2)
    expected = deepcopy(model)
    step = torchnn.TrainStep(model, nn.CrossEntropyLoss(), torchnn.optim.SGD(model.parameters(), 1))
    model.bias.register_hook(torch.zeros_like)
    step(X, LABELS)
    nn.functional.cross_entropy(expected(X), LABELS).backward()
    torch.testing.assert_close(
        [*model.parameters()], [expected.weight - expected.weight.grad, expected.bias]
    )
    print("right without", hidden, flush=True)


EXPECTED = uses(STOCK, nn.CrossEntropyLoss(), twin_head)
source = (Path(find_spec("torchnn").origin).parent / "core" / "internals.py").read_text()
for name in [*re.findall(r'_find\(\s*"([\w.]+)"', source), "all"]:
    if not os.fork():
        check_without(name)
        os._exit(0)
    if os.wait()[1]:
        sys.exit(f"wrong without {name}")
