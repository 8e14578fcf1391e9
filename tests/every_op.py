"""Every op as a module beside its twin. What holds for all ops is tested over this table."""

from contextlib import nullcontext
from copy import copy, deepcopy
from functools import partial

import judge
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel

import torchnn


class Formula(nn.Module):
    """Stands in for a twin that PyTorch lacks."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class HeadFormula(nn.Module):
    def __init__(self, head, logit_scale=1.0, **options):
        super().__init__()
        self.logit_scale = deepcopy(logit_scale)
        self.linear, self.options = nn.Linear(5, 4), options
        self.load_state_dict(head.state_dict())

    def forward(self, x, target):
        options = self.options | {"logit_scale": self.logit_scale}
        return judge.dense_cross_entropy(x, self.linear.weight, target, self.linear.bias, **options)


class Policy(nn.Module):
    """Log-probabilities and entropies."""

    def __init__(self, **options):
        super().__init__()
        self.linear, self.options, self.is_ours = nn.Linear(5, 4), options, True

    def forward(self, x, target):
        weight, bias = self.linear.weight, self.linear.bias
        if not self.is_ours:
            return judge.dense_log_probs(x, weight, target, bias, **self.options)
        options = self.options | {"linear_bias": bias, "return_entropy": True}
        return torch.stack(torchnn.functional.dense_log_probs(x, weight, target, **options), -1)


class Student(nn.Module):
    """Its teacher sees a class of each row, and none of those that are ignored."""

    def __init__(self, **options):
        super().__init__()
        self.linear, self.options, self.is_ours = nn.Linear(5, 4), options, True
        self.register_buffer("teacher", torch.randn(4, 3))

    def forward(self, x, labels):
        teacher = torch.stack([labels, labels - 1, labels % 2], -1).to(self.teacher), self.teacher
        options = self.options | {"linear_bias": self.linear.bias, "mask": labels >= 0}
        functions = torchnn.functional if self.is_ours else judge
        return functions.dense_kl_divergence(x, self.linear.weight, *teacher, **options)


def with_formula(module, make_inputs):
    twin = deepcopy(module)
    twin.is_ours = False
    return module, twin, make_inputs


class Attention(nn.Module):
    """Two heads of queries share one of keys. Only the twin's formula has second derivatives."""

    def __init__(self, is_ours):
        super().__init__()
        self.is_ours = is_ours

    def forward(self, q, k, v):
        mask = torch.ones(3, 4, dtype=torch.bool, device=q.device).tril().roll(1, 1)
        with nullcontext() if self.is_ours else sdpa_kernel(SDPBackend.MATH):
            functions = torchnn.functional if self.is_ours else nn.functional
            return functions.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


def as_ours(twin):
    """The same model made of torchnn's modules. It shares the twin's parameters."""
    match twin:
        case nn.Sequential():
            children = {child: as_ours(child) for child in twin.children()}
            return torchnn.Sequential(*[children[child] for child in twin])
        case nn.Linear():
            dense = torchnn.Dense(twin.in_features, twin.out_features, device="meta")
            dense.weight, dense.bias = twin.weight, twin.bias
            return dense
        case nn.ReLU():
            return torchnn.ReLU(twin.inplace)
        case nn.LeakyReLU():
            return torchnn.LeakyReLU(twin.negative_slope, twin.inplace)
        case nn.Sigmoid() | nn.Tanh() | nn.SiLU():
            return getattr(torchnn, type(twin).__name__)()
        case nn.GELU():
            return torchnn.GELU(twin.approximate)
        case nn.Softmax():
            return torchnn.Softmax(twin.dim)
        case nn.LayerNorm() | nn.RMSNorm() | nn.BatchNorm1d():
            norm = copy(twin)
            norm.__class__ = getattr(torchnn, type(twin).__name__)
            return norm
        case nn.MSELoss():
            return torchnn.SquaredError(reduction=twin.reduction)
        case nn.L1Loss():
            return torchnn.AbsoluteError(reduction=twin.reduction)
        case nn.HuberLoss():
            return torchnn.HuberError(reduction=twin.reduction, delta=twin.delta)
        case nn.BCEWithLogitsLoss():
            names = "weight", "reduction", "pos_weight"
            return torchnn.SigmoidCrossEntropy(**{name: getattr(twin, name) for name in names})
        case nn.CrossEntropyLoss():
            names = "weight", "ignore_index", "reduction", "label_smoothing"
            return torchnn.SoftmaxCrossEntropy(**{name: getattr(twin, name) for name in names})
    return twin


def twins(twin, make_inputs):
    return as_ours(deepcopy(twin)), twin, make_inputs


def trained(norm):
    """A norm whose parameters and statistics are no longer ones and zeros, which hide mistakes."""
    for tensor in norm.state_dict().values():
        tensor.copy_(0.5 + torch.rand(tensor.shape))
    return norm


def head(make_inputs, **options):
    module = torchnn.DenseCrossEntropy(5, 4, bias=True, **options)
    return module, HeadFormula(module, **options), make_inputs


def rows(n):
    return [torch.randn(n, 5)]


def pair(n):
    return [torch.randn(n, 5), torch.randn(n, 5)]


def labelled(n):
    return [torch.randn(n, 5), torch.randint(4, (n,)).index_fill(0, torch.tensor([1]), -100)]


def soft(n, classes=5):
    return [torch.randn(n, 5), torch.rand(n, classes)]


def maps(n):
    return [torch.randn(n, 5, 2, 2), torch.randint(5, (n, 2, 2))]


def probabilities(n):
    return [0.1 + 0.8 * torch.rand(n, 5), torch.randint(5, (n,))]


EXTRAS = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 2.0, "z_loss": 0.05}
OPS = {
    "dense": lambda: twins(nn.Linear(5, 3), rows),
    "dense 3-d, no bias": lambda: twins(nn.Linear(5, 3, False), lambda n: [torch.randn(n, 2, 5)]),
    "relu": lambda: twins(nn.ReLU(), rows),
    "relu in place": lambda: twins(nn.Sequential(nn.ConstantPad1d(1, 0.5), nn.ReLU(True)), rows),
    "leaky relu": lambda: twins(nn.LeakyReLU(0.2), rows),
    "sigmoid": lambda: twins(nn.Sigmoid(), rows),
    "tanh": lambda: twins(nn.Tanh(), rows),
    "silu": lambda: twins(nn.SiLU(), rows),
    "gelu": lambda: twins(nn.GELU(), rows),
    "gelu, tanh": lambda: twins(nn.GELU("tanh"), rows),
    "softmax": lambda: twins(nn.Softmax(-1), rows),
    "layer norm": lambda: twins(trained(nn.LayerNorm(5)), rows),
    "rms norm": lambda: twins(trained(nn.RMSNorm(5)), rows),
    "batch norm": lambda: twins(trained(nn.BatchNorm1d(5, track_running_stats=False)), rows),
    "batch norm 3-d, evaluating": lambda: twins(
        trained(nn.BatchNorm1d(5)).eval(), lambda n: [torch.randn(n, 5, 2)]
    ),
    "attention": lambda: (
        Attention(is_ours=True),
        Attention(is_ours=False),
        lambda n: [torch.randn(n, 2, 3, 2), torch.randn(n, 1, 4, 2), torch.randn(n, 1, 4, 3)],
    ),
    "step": lambda: (torchnn.Step(), Formula(judge.step), rows),
    "squared error": lambda: twins(nn.MSELoss(), pair),
    "absolute error": lambda: twins(nn.L1Loss(), pair),
    "huber error": lambda: twins(nn.HuberLoss(delta=0.7), pair),
    "binary loss": lambda: twins(nn.BCEWithLogitsLoss(), soft),
    "binary loss, weighted": lambda: twins(
        nn.BCEWithLogitsLoss(torch.rand(1, 5), reduction="none", pos_weight=3 * torch.rand(5)), soft
    ),
    "categorical": lambda: (
        torchnn.CategoricalCrossEntropy(),
        Formula(judge.categorical_cross_entropy),
        probabilities,
    ),
    "categorical, soft": lambda: (
        torchnn.CategoricalCrossEntropy(reduction="none"),
        Formula(partial(judge.categorical_cross_entropy, reduction="none")),
        lambda n: [probabilities(n)[0], torch.rand(n, 5)],
    ),
    "loss": lambda: twins(nn.CrossEntropyLoss(), labelled),
    "loss, maps": lambda: twins(nn.CrossEntropyLoss(torch.rand(5), reduction="none"), maps),
    "loss, soft": lambda: twins(nn.CrossEntropyLoss(torch.rand(5), label_smoothing=0.1), soft),
    "loss, extras": lambda: (
        torchnn.SoftmaxCrossEntropy(**EXTRAS),
        Formula(partial(judge.cross_entropy, **EXTRAS)),
        labelled,
    ),
    "sequential": lambda: twins(
        nn.Sequential(nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 3, False), nn.Sigmoid()), rows
    ),
    "sequential, gates on inputs": lambda: twins(
        nn.Sequential(nn.Linear(5, 4), nn.SiLU(), nn.Linear(4, 3), nn.SiLU()), rows
    ),
    "sequential, options": lambda: twins(
        nn.Sequential(nn.Linear(5, 4), nn.LeakyReLU(0.3), nn.Linear(4, 3), nn.GELU("tanh")), rows
    ),
    "head": lambda: head(labelled),
    "head, soft": lambda: head(partial(soft, classes=4), reduction="none", **EXTRAS),
    "head of log-probabilities": lambda: with_formula(
        Policy(logit_scale=0.7, softcap=2.0), labelled
    ),
    "head of a student": lambda: with_formula(Student(temperature=2.0), labelled),
}
# Heads this small run as Dense and then the loss. The `op` fixture fuses these copies.
OPS |= {f"{name}, fused": make for name, make in OPS.items() if name.startswith("head")}
OPS |= {
    "head, learned scale, fused": lambda: head(
        labelled, logit_scale=nn.Parameter(torch.tensor(0.7))
    ),
    "head of a student, fused": lambda: with_formula(Student(temperature=2.0), labelled),
    "head of a student, mixed, fused": lambda: with_formula(
        Student(beta=0.3, reduction="none"), labelled
    ),
}


def only(*prefixes):
    """Narrows a test's `op` fixture to the ops whose names begin with one of these."""
    return pytest.mark.parametrize("op", [n for n in OPS if n.startswith(prefixes)], indirect=True)


def all_but(*names):
    return pytest.mark.parametrize("op", [n for n in OPS if n not in names], indirect=True)


class Op:
    """`ours(*args)` and `twin(*args)`, where `args` are the inputs and then the parameters."""

    def __init__(self, name, device, dtype=torch.float64):
        self.name, self.device, self.dtype = name, device, dtype
        module, twin_module, self.make_inputs = OPS[name]()
        self.module, self.twin_module = module.to(device, dtype), twin_module.to(device, dtype)
        self.names = [key for key, _ in module.named_parameters()]
        self.ours, self.twin = partial(self.call, self.module), partial(self.call, self.twin_module)
        self.inputs = self.new_inputs()
        self.args = [*self.inputs, *[p.detach().requires_grad_() for p in module.parameters()]]
        self.floats = tuple(i for i, arg in enumerate(self.args) if arg.is_floating_point())
        self.leaves = [self.args[i] for i in self.floats]

    def new_inputs(self, count=3):
        inputs = [tensor.to(self.device) for tensor in self.make_inputs(count)]
        return [t.to(self.dtype).requires_grad_() if t.is_floating_point() else t for t in inputs]

    def call(self, module, *args):
        count = len(args) - len(self.names)
        return functional_call(module, dict(zip(self.names, args[count:])), args[:count])

    def agree(self, use, **tolerances):
        """`use(function)` gives the same for our op as for its twin."""
        results = []
        for function in self.ours, self.twin:
            torch.manual_seed(1)
            results.append(use(function))
        torch.testing.assert_close(*results, **tolerances)


def scalar(output):
    """A number that depends on each output differently, and not linearly."""
    weights = torch.arange(1, output.numel() + 1, device=output.device).reshape(output.shape)
    return (output.sin() * weights).sum()


def with_grads(function, args):
    output = function(*args)
    leaves = [arg for arg in args if arg.requires_grad]
    return output, torch.autograd.grad(scalar(output), leaves)


def second_derivatives(loss, leaves):
    """For each leaf, the gradients of a penalty on its gradient, with None where autograd has."""
    results = []
    for leaf in leaves:
        [grad] = torch.autograd.grad(loss, leaf, create_graph=True)
        penalty = grad.square().sum()
        results.append(
            torch.autograd.grad(penalty, leaves, retain_graph=True, allow_unused=True)
            if grad.requires_grad
            else None
        )
    return results
