"""Random small programs give the same before and after `convert`, down to their errors.

TORCHNN_EXAMPLES sets the number of programs, in fours.
"""

import copy
import pickle
from contextlib import nullcontext
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from adoption import unchanged
from hypothesis import given, settings
from hypothesis import strategies as st
from judge import LAYOUTS, REDUCTIONS, Jitter, largest, restrided
from torch import nn

import torchnn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Residual(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x):
        x = x * 1
        x += self.block(x)
        return x


class Call(nn.Module):
    def __init__(self, method, *args):
        super().__init__()
        self.method, self.args = method, args

    def forward(self, x):
        return getattr(x, self.method)(*self.args)


LAYERS = {
    "linear": lambda n: nn.Linear(n, n),
    "relu": lambda n: nn.ReLU(),
    "sigmoid": lambda n: nn.Sigmoid(),
    "no bias": lambda n: nn.Linear(n, n, False),
    "relu in place": lambda n: nn.ReLU(True),
    "wider": lambda n: nn.Sequential(nn.Linear(n, 19), nn.ReLU(), nn.Linear(19, n)),
    "used twice": lambda n: nn.Sequential(shared := nn.Linear(n, n), nn.Sigmoid(), shared),
    "softmax": lambda n: nn.Softmax(-1),
    "softmax of columns": lambda n: nn.Softmax(0),
    "tanh": lambda n: nn.Tanh(),
    "silu": lambda n: nn.SiLU(),
    "silu in place": lambda n: nn.SiLU(True),
    "gelu": lambda n: nn.GELU(),
    "gelu, tanh": lambda n: nn.GELU("tanh"),
    "leaky relu": lambda n: nn.LeakyReLU(0.2),
    "leaky relu in place": lambda n: nn.LeakyReLU(0.2, True),
    "layer norm": lambda n: nn.LayerNorm(n, 0.1),
    "rms norm": lambda n: nn.RMSNorm(n, 0.1),
    "batch norm": lambda n: nn.BatchNorm1d(n, 0.1),
    "scale in place": lambda n: Call("mul_", 2),
    "view": lambda n: Call("narrow", -1, 0, n),
    "transposed": lambda n: nn.Sequential(
        Call("transpose", 0, -1), Call("contiguous"), Call("transpose", 0, -1)
    ),
}
SEEN = []  # by the hooks, which are plain functions so that they pickle


def watch(module, *values):
    SEEN.extend(snapshot(tensor) for tensor in flat(values))


def shift_input(module, args):
    return args[0] - 0.1


def triple_output(module, args, output):
    return output.mul_(3)


def triple_gradient(module, grads):
    return (3 * grads[0],)


HOOKS = {
    "watch": lambda module: module.register_forward_hook(watch),
    "input": lambda module: module.register_forward_pre_hook(shift_input),
    "output": lambda module: module.register_forward_hook(triple_output),
    "gradient": lambda module: module.register_full_backward_pre_hook(triple_gradient),
    "backward": lambda module: module.register_full_backward_hook(watch),
    "old backward": lambda module: module.register_backward_hook(watch),
}
COPIES = {
    "none": unchanged,
    "deep": copy.deepcopy,
    "shallow": copy.copy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
}
MISTAKES = {
    "none": lambda x, target: (x, target),
    "input too narrow": lambda x, target: (x[..., 1:], target),
    "scalar input": lambda x, target: (x.sum(), target),
    "integer input": lambda x, target: (x.real.long(), target),
    "half input": lambda x, target: (x.half(), target),
    "list input": lambda x, target: (x.tolist(), target),
    "target too large": lambda x, target: (x, target + 50),
    "int32 target": lambda x, target: (x, target.int()),
    "float64 target": lambda x, target: (x, target.double()),
    "target of a higher rank": lambda x, target: (x, target[..., None]),
    "list target": lambda x, target: (x, target.tolist()),
}
DISTANCES = {"squared": nn.MSELoss, "absolute": nn.L1Loss, "huber": nn.HuberLoss}
LOSSES = ["none", *DISTANCES, "binary", "labels", "probabilities"]
LOSSES += ["linear"] * hasattr(nn, "LinearCrossEntropyLoss")
STEPS = [["backward"], ["double backward"], ["backward", "optimizer step", "forward"], ["evaluate"]]
# PyTorch allows this only if backward needs none of the parameters.
STALE_STEP = ["backward", "optimizer step"]


def pick(*choices):
    return st.sampled_from(choices)


def mostly(usual, others):
    return st.integers(0, 4).flatmap(lambda n: others if n == 3 else st.just(usual))


# A list stands for a Sequential, and a tuple for a residual connection.
blocks = st.recursive(
    pick("linear", "relu") | pick(*LAYERS),
    lambda inner: st.lists(inner, min_size=1, max_size=4) | st.tuples(inner),
    max_leaves=4,
)
programs = st.builds(
    SimpleNamespace,
    seed=st.integers(0, 2**31),
    model=st.lists(blocks, min_size=1, max_size=5) | blocks,
    width=pick(5, 1, 2, 17),
    batch=pick((4,), (3, 2), (1,), (), (0,)),
    layout=pick(*LAYOUTS),
    dtype=pick(torch.float32, torch.float64)
    | mostly(torch.float32, pick(torch.bfloat16, torch.float16, torch.complex64)),
    autocast=mostly(False, st.just(True)),
    frozen=st.sets(st.integers(0, 6), max_size=3),  # 0 is the input, and the parameters follow
    hooks=mostly([], st.lists(st.tuples(pick(*HOOKS), st.integers(0, 9)), min_size=1, max_size=2)),
    is_hooked_first=st.booleans(),
    copy=pick(*COPIES),
    loss=pick(*LOSSES),
    reduction=pick(*REDUCTIONS),
    has_options=st.booleans(),
    mistake=mostly("none", pick(*MISTAKES)),
    steps=st.lists(pick(*STEPS, *STEPS, STALE_STEP), max_size=3),
)


def build(block, width):
    if isinstance(block, list):
        return nn.Sequential(*[build(each, width) for each in block])
    return Residual(build(*block, width)) if isinstance(block, tuple) else LAYERS[block](width)


def loss_and_target(p):
    shape, options = (*p.batch, p.width), {"reduction": p.reduction}
    if p.loss == "none":
        return nn.Identity(), torch.zeros(())
    if p.loss in DISTANCES:
        return DISTANCES[p.loss](**options), torch.randn(shape[p.has_options :]).to(p.dtype)
    if p.loss == "binary":
        if p.has_options:
            options |= {"weight": torch.rand(shape), "pos_weight": 3 * torch.rand(p.width)}
        return nn.BCEWithLogitsLoss(**options), torch.rand(shape).to(p.dtype)
    dim = len(p.batch) if p.loss == "linear" else min(1, len(p.batch))
    if p.has_options:
        options |= {"label_smoothing": 0.1, "weight": torch.rand(shape[dim]) + 0.1}
    labels = torch.randint(shape[dim], shape[:dim] + shape[dim + 1 :])
    labels.view(-1)[1::3] = -100
    if p.loss == "linear":
        return nn.LinearCrossEntropyLoss(p.width, p.width, bias=True, **options), labels
    target = labels if p.loss == "labels" else torch.rand(shape).to(p.dtype)
    return nn.CrossEntropyLoss(**options), target


def flat(values):
    return [each for v in values for each in (flat(v) if isinstance(v, tuple) else [v])]


def snapshot(tensor, has_strides=False):
    """What must be equal, and what must be near."""
    if not isinstance(tensor, torch.Tensor):
        return type(tensor), None
    strides = [step for step, size in zip(tensor.stride(), tensor.shape) if size > 1]
    facts = tensor.dtype, tensor.shape, tensor.requires_grad
    return (*facts, strides if has_strides and tensor.numel() else None), tensor.detach().clone()


def prepare(p, convert):
    torch.manual_seed(p.seed)
    criterion, target = loss_and_target(p)
    both = nn.ModuleList([build(p.model, p.width), criterion]).to(p.dtype)
    both = both if p.is_hooked_first else convert(both)
    for kind, place in p.hooks:
        modules = list(both[0].modules())
        HOOKS[kind](modules[place % len(modules)])
    model, criterion = map(COPIES[p.copy], convert(both) if p.is_hooked_first else both)
    x = restrided(torch.randn(*p.batch, p.width).to(p.dtype), p.layout)
    leaves = [x, *model.parameters(), *criterion.parameters()]
    for i, tensor in enumerate(leaves):
        tensor.requires_grad_(i not in p.frozen)
    return model, criterion, target, leaves


def execute(p, model, criterion, target, leaves):
    """Takes the program's steps, and adds all that they show to SEEN."""
    for step in "forward", *chain(*p.steps), "backward":
        if step in ("forward", "evaluate"):
            autocast = torch.autocast("cpu", torch.bfloat16, enabled=p.autocast)
            with autocast, torch.set_grad_enabled(step == "forward"):
                x, wanted = MISTAKES[p.mistake](leaves[0], target)
                output = model(x)
                result = output if p.loss == "none" else criterion(output, wanted)
            SEEN.extend(snapshot(each, has_strides=True) for each in (output, result, x))
            if step == "forward":
                loss = (result * torch.randn(result.shape)).real.sum()
        elif step == "optimizer step":
            torch.optim.SGD(leaves[1:] or [torch.zeros(())], 0.05).step()
        elif loss.requires_grad:
            total = loss
            if step == "double backward":
                trainable = [tensor for tensor in leaves if tensor.requires_grad]
                grads = torch.autograd.grad(loss, trainable[0], create_graph=True)
                watch(None, *grads)
                total = grads[0].abs().square().sum()
            if total.requires_grad:
                total.backward(retain_graph=True)
            watch(None, *[tensor.grad for tensor in leaves])


def run(p, convert, mode=None):
    """What the program showed, and the error that ended it."""
    SEEN.clear()
    error = None
    try:
        state = prepare(p, convert)
        with mode or nullcontext():
            execute(p, *state)
    except Exception as raised:
        error = raised
    return list(SEEN), error


def distance(a, b):
    a, b = (t.to(torch.complex128) for t in (a, b))
    return largest(a - b)


@settings(max_examples=4 * settings().max_examples)
@given(programs)
def test_random_programs(either_route, p):
    (expected, expected_error), (got, error) = run(p, unchanged), run(p, torchnn.convert)
    if any(words in str(expected_error) for words in ("inplace", "in-place")):
        got = got[: len(expected)]  # we may keep less for backward, and so get further
    elif type(error) is not type(expected_error):
        raise AssertionError(f"PyTorch gives {expected_error!r}") from error
    assert [facts for facts, _ in got] == [facts for facts, _ in expected]

    dtypes = {t.dtype for _, t in expected if t is not None and t.is_floating_point()}
    dtypes |= {p.dtype, torch.bfloat16 if p.autocast else p.dtype}
    eps, jittered = max(torch.finfo(dtype).eps for dtype in dtypes), []
    for i, ((_, ours), (_, stock)) in enumerate(zip(got, expected)):
        if stock is None:
            continue
        assert torch.equal(ours.isfinite(), stock.isfinite())
        if distance(ours, stock) > (allowed := min(30 * eps, 0.03) * largest(stock)):
            # Terms have cancelled, or a ReLU is on its edge: allow what rounding can do there.
            jittered = jittered or [run(p, unchanged, Jitter(n, eps))[0] for n in range(20)]
            assert distance(ours, stock) <= allowed + 2 * max(
                distance(other[i][1], stock) for other in jittered
            )
