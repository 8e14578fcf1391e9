"""The optimizers against their twins, which run in float64 wherever precision is at stake."""

import pickle
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import torchnn
from torchnn import optim

NAMES = ["SGD", "Adam", "AdamW"]
SETTINGS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"weight_decay": 0.2, "amsgrad": True, "betas": (0.5, 0.6), "maximize": True}),
    ("AdamW", {"weight_decay": 0.3, "eps": 0.1}),
]
SHAPES = [(), (3,), (5, 7), (67, 301)]


@pytest.fixture
def kernel_steps(monkeypatch):
    """For each step, whether the kernel took it."""
    taken, update = [], optim._Optimizer._update
    monkeypatch.setattr(
        optim._Optimizer, "_update", lambda self: taken.append(update(self)) or taken[-1]
    )
    return taken


def pair(name, values=None, lr=0.05, **options):
    """Ours and the twin, each with parameters of its own."""
    values = values or [torch.randn(shape, dtype=torch.float64) for shape in SHAPES]
    return [
        getattr(home, name)([nn.Parameter(value.clone()) for value in values], lr, **options)
        for home in (optim, torch.optim)
    ]


def parameters(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def give_grads(*optimizers):
    for twins in zip(*map(parameters, optimizers)):
        grad = torch.randn_like(twins[0])
        for parameter in twins:
            parameter.grad = grad.to(parameter.dtype, copy=True)


def train(*optimizers, steps=4):
    for _ in range(steps):
        give_grads(*optimizers)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def assert_same(ours, twin):
    got, expected = ((parameters(o), o.state_dict()["state"]) for o in (ours, twin))
    assert_close(got, expected, rtol=1e-12, atol=1e-12)
    assert ours.state_dict()["param_groups"] == twin.state_dict()["param_groups"]


@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_follows_the_twin(name, options, instruction_set, kernel_steps):
    ours, twin = pair(name, **options)
    assert isinstance(ours, type(twin))
    train(ours, twin, steps=8)
    assert_same(ours, twin)
    assert kernel_steps == [True] * 8 and all(p.grad is None for p in parameters(ours))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_each_step_is_rounded_once(name, options, dtype, instruction_set, kernel_steps):
    ours, _ = pair(name, [torch.randn(shape).to(dtype) for shape in SHAPES], 0.5, **options)
    train(ours, steps=3)
    _, twin = pair(name, [p.detach().double() for p in parameters(ours)], **options)
    saved = ours.state_dict()
    wide = {i: {k: t.double() for k, t in own.items()} for i, own in saved["state"].items()}
    twin.load_state_dict(saved | {"state": wide})
    train(ours, twin, steps=1)
    error = torch.finfo(dtype).eps * (8 if dtype is torch.float32 else 0.51)
    for got, expected in zip(parameters(ours), parameters(twin)):
        assert got.dtype is dtype
        assert_close(got.double(), expected, rtol=error, atol=4e-6)
    assert all(kernel_steps)


@given(
    name=st.sampled_from(NAMES),
    shapes=st.lists(st.lists(st.integers(1, 19), max_size=3), min_size=1, max_size=4),
    data=st.data(),
)
def test_random_groups_strides_and_missing_gradients(name, shapes, data):
    share, flag = st.sampled_from([0.0, 0.3, 0.9]), st.booleans()
    own = (
        {"momentum": share, "dampening": share}
        if name == "SGD"
        else {"amsgrad": flag, "betas": st.tuples(share, share)}
    )
    options = st.fixed_dictionaries({"lr": share, "weight_decay": share, "maximize": flag} | own)
    groups = [data.draw(options) for _ in shapes]
    values = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    values = [v.permute(data.draw(st.permutations(range(v.dim())))) for v in values]
    ours, twin = (
        getattr(home, name)(
            [{"params": nn.Parameter(v.clone())} | g for v, g in zip(values, groups)]
        )
        for home in (optim, torch.optim)
    )
    for _ in range(3):
        for twins in zip(parameters(ours), parameters(twin)):
            grad = torch.randn(twins[0].shape, dtype=torch.float64) if data.draw(flag) else None
            twins[0].grad, twins[1].grad = grad, deepcopy(grad)
        ours.step(), twin.step()
    assert_same(ours, twin)


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_a_state_dict_goes_both_ways(name, options, fused):
    ours, twin = pair(name, fused=fused, **options)
    train(ours, twin)
    states = deepcopy((twin.state_dict(), ours.state_dict()))
    ours, twin = pair(name, [p.detach() for p in parameters(twin)], lr=9)
    ours.load_state_dict(states[0]), twin.load_state_dict(states[1])
    train(ours, twin)
    assert_same(ours, twin)


@pytest.mark.parametrize("copy", [deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_copies(copy, kernel_steps):
    ours, twin = pair("AdamW")
    train(ours, twin)
    train(ours := copy(ours), twin)
    assert_same(ours, twin)
    assert kernel_steps == [True] * 8


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1, dtype=torch.float64)])
@pytest.mark.parametrize(("name", "options"), SETTINGS[1::2])
def test_schedulers(name, options, lr):
    optimizers = [pair(name, [torch.ones(9).double()], deepcopy(lr), **options)[i] for i in (0, 1)]
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(o, 0.3, total_steps=9) for o in optimizers]
    for _ in range(8):
        train(*optimizers, steps=1)
        for scheduler in schedulers:
            scheduler.step()
    assert_same(*optimizers)


class Subclass(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [optim.Adam, Subclass])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=["kernel", "twin"])
def test_each_hook_and_the_closure_run_once(kind, dtype):
    torch.optim.Adam([torch.ones(1)])  # which wraps the twin's step in hooks of its own
    p, seen = nn.Parameter(torch.ones(3, dtype=dtype)), []
    optimizer = kind([p], 0.25)

    def closure():
        seen.append("closure")
        (loss := p.abs().sum()).backward()
        return loss

    optimizer.register_step_pre_hook(lambda *_: seen.append("pre"))
    optimizer.register_step_post_hook(lambda *_: seen.append(round(p[0].abs().item(), 4)))
    with register_optimizer_step_post_hook(lambda *_: seen.append("global")), torch.no_grad():
        assert optimizer.step(closure=closure) == 3
    assert seen == ["pre", "closure", 0.75, "global"]


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("name", NAMES)
def test_grad_scaler(name, fused):
    ours, twin = pair(name, [torch.randn(20)], fused=fused)
    start = parameters(ours)[0].clone()
    for optimizer in ours, twin:
        scaler = torch.amp.GradScaler("cpu")
        for factor in 1, torch.inf, 2:
            scaler.scale((parameters(optimizer)[0].square() * factor).sum()).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    assert_close(parameters(ours), parameters(twin))
    assert (parameters(ours)[0] - start).abs().max() > 0.05


LEFT_TO_THE_TWIN = {
    "complex": lambda: [torch.randn(4, dtype=torch.complex128), torch.randn(3).double()],
    "empty": lambda: [torch.randn(3).double(), torch.randn(0, 2).double()],
    "float64 beside float32": lambda: [torch.randn(3).double(), torch.randn(3)],
    "negated": lambda: [torch.randn(3).double(), torch.randn(3).cdouble()],
}


@pytest.mark.parametrize("case", LEFT_TO_THE_TWIN)
@pytest.mark.parametrize(("name", "options"), SETTINGS[1::2])
def test_what_the_kernel_does_not_take(name, options, case, kernel_steps):
    ours, twin = pair(name, LEFT_TO_THE_TWIN[case](), **options)
    for optimizer in (ours, twin) if case == "negated" else ():
        optimizer.param_groups[0]["params"][1] = parameters(optimizer)[1].detach().conj().imag
    train(ours, twin)
    assert_same(ours, twin)
    assert kernel_steps == [False] * 4


@pytest.mark.cuda
@pytest.mark.parametrize("name", NAMES)
def test_on_a_gpu(name):
    ours, twin = pair(name, [torch.randn(5, 3, device="cuda"), torch.randn(3)])
    train(ours, twin)
    assert_same(ours, twin)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_odd_groups():
    ours, twin = (
        home.Adam(
            [
                {
                    "params": [nn.Parameter(torch.ones(9).double())] * 2,
                    "betas": np.array([0.8, 0.9]),
                },
                {"params": [], "lr": None},
            ]
        )
        for home in (optim, torch.optim)
    )
    train(ours, twin)
    assert_close(
        *[(parameters(o), o.state_dict()["state"]) for o in (ours, twin)], rtol=0, atol=1e-12
    )


def test_sparse_gradients():
    ours, twin = pair("SGD", [torch.randn(5, 3)], momentum=0.5)
    for optimizer in ours, twin, ours, twin:
        nn.functional.embedding(
            torch.tensor([1, 3]), *parameters(optimizer), sparse=True
        ).sum().backward()
        optimizer.step()
    assert_same(ours, twin)
    with pytest.raises(RuntimeError, match="sparse"):
        optim.Adam(parameters(ours)).step()


def test_differentiable():
    slopes = []
    for home in optim, torch.optim:
        start = torch.tensor([1.0, -2.0], requires_grad=True)
        p = start * 1
        p.grad = start**3
        home.SGD([p], 0.1, differentiable=True).step()
        slopes += torch.autograd.grad(p.sum(), start)
    assert_close(slopes, [torch.tensor([0.7, -0.2])] * 2)


def test_compiled():
    ours, twin = pair("Adam", [torch.randn(4, 3), torch.randn(3)])
    step = torch.compile(ours.step, backend="aot_eager")
    for _ in range(2):
        give_grads(ours, twin)
        step(), twin.step()
    assert_close(parameters(ours), parameters(twin), rtol=1e-5, atol=1e-5)


def test_zero_grad_can_keep_the_tensors():
    ours, _ = pair("SGD")
    give_grads(ours)
    ours.zero_grad(set_to_none=False)
    assert not any(p.grad.any() for p in parameters(ours))


def test_a_graph_notices_the_update():
    ours, _ = pair("Adam")
    loss = parameters(ours)[1].square().sum()
    train(ours, steps=1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


@pytest.mark.parametrize(("name", "options"), SETTINGS)
def test_infinities_and_nan_spread_as_in_the_twin(name, options):
    odd = torch.tensor([torch.inf, -torch.inf, torch.nan, 0.0, 1.0] * 4).double()
    ours, twin = pair(name, [odd, torch.ones(20).double()], **options)
    for optimizer in ours, twin, ours, twin:
        parameters(optimizer)[0].grad, parameters(optimizer)[1].grad = odd * 0 + 1, odd.clone()
        optimizer.step()
    for got, expected in zip(parameters(ours), parameters(twin)):
        assert_close(got.where(got.isfinite(), 99), expected.where(expected.isfinite(), 99))


def test_idle_averages_end_at_zero_and_not_as_denormals():
    ours, _ = pair("Adam", [torch.ones(9)], betas=(0.6, 0.7))
    train(ours, steps=1)
    for _ in range(400):
        parameters(ours)[0].grad = torch.zeros(9)
        ours.step()
    [state] = ours.state.values()
    assert state["step"] == 401 and not state["exp_avg"].any() and not state["exp_avg_sq"].any()


def test_state_of_the_wrong_shape_changes_no_other_memory():
    ours, _ = pair("Adam", [torch.ones(40)])
    train(ours, steps=1)
    memory = torch.zeros(40)
    ours.state[parameters(ours)[0]]["exp_avg"] = memory[:3]
    with pytest.raises(RuntimeError, match="size"):
        train(ours, steps=1)
    assert not memory.any()


def test_a_profiler_sees_the_step():
    ours, _ = pair("Adam")
    with torch.autograd.profiler.profile() as profile:
        train(ours, steps=1)
    assert "Optimizer.step#Adam.step" in [event.name for event in profile.function_events]
    assert torchnn.optim is optim
