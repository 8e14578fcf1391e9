"""TrainStep against the ordinary loop: PyTorch's layers, losses and optimizers, and our dropout."""

import gc
import pickle
import threading
import weakref
from copy import deepcopy
from functools import wraps

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from judge import python
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrizations
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.testing import assert_close

import torchnn
from torchnn import Dropout, TrainStep, explain

IN_ONE_CALL = "one C++ call, without autograd"
# One sample, a batch in one part, and batches that threads take in two and in four.
ROWS = [1, 19, 301, 777]


@pytest.fixture(autouse=True)
def in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Loop:
    """The ordinary lines, with TrainStep's attributes."""

    def __init__(self, model, criterion, optimizer, max_grad_norm=None):
        self.model, self.criterion, self.optimizer = model, criterion, optimizer
        self.max_grad_norm = max_grad_norm

    def __call__(self, x, target):
        self.optimizer.zero_grad()
        loss = self.criterion(self.model(x), target)
        loss.backward()
        if self.max_grad_norm:
            own = [p for group in self.optimizer.param_groups for p in group["params"]]
            nn.utils.clip_grad_norm_(own, self.max_grad_norm)
        self.optimizer.step()
        return loss.detach()


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01, eps=1e-4)  # so that rounding noise is not blown up


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.05)


def network(*middle):
    return nn.Sequential(nn.Linear(6, 40), *middle, nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 5))


def both(model=None, criterion=None, optimizer=adam, max_grad_norm=None):
    model = model or network(nn.BatchNorm1d(40), nn.ReLU(), Dropout(0.2))
    criterion = criterion or nn.CrossEntropyLoss()
    own = criterion.parameters() if isinstance(criterion, nn.Module) else ()
    parts = model, criterion, optimizer([*model.parameters(), *own])
    return TrainStep(*parts, max_grad_norm=max_grad_norm), Loop(*deepcopy(parts), max_grad_norm)


def labelled(rows=19):
    return torch.randn(rows, 6), torch.randint(5, (rows,))


def state_of(step):
    own = step.criterion.state_dict() if isinstance(step.criterion, nn.Module) else {}
    return deepcopy((step.model.state_dict(), own, step.optimizer.state_dict()["state"]))


def assert_tracks(step, loop, batch=labelled, steps=3, how=IN_ONE_CALL, tolerance=1e-9):
    for _ in range(steps):
        data = batch()
        with torch.random.fork_rng(devices=[]):
            loss, stream = step(*data), torch.get_rng_state()
        assert_close(loss, loop(*data), rtol=tolerance, atol=tolerance, equal_nan=True)
        assert torch.equal(stream, torch.get_rng_state()) and not loss.requires_grad
        assert how in explain(step)
    assert_close(state_of(step), state_of(loop), rtol=tolerance, atol=tolerance)
    assert all(p.grad is None for group in step.optimizer.param_groups for p in group["params"])


MIDDLES = {
    "plain": lambda: [nn.ReLU()],
    "no activation": list,
    "two activations": lambda: [nn.GELU(), nn.SiLU(), Dropout(0.3), nn.LeakyReLU(0.2)],
    "BatchNorm": lambda: [nn.BatchNorm1d(40, momentum=None), nn.GELU("tanh"), Dropout(0.1)],
    "bare BatchNorm": lambda: [nn.BatchNorm1d(40, affine=False, track_running_stats=False)],
    "LayerNorm": lambda: [nn.Sigmoid(), nn.LayerNorm(40), Dropout(0.5), Dropout(0.1)],
    "RMSNorm": lambda: [nn.Sequential(nn.RMSNorm(40), nn.Identity()), nn.ReLU(inplace=True)],
    "ours": lambda: [torchnn.LayerNorm(40, bias=False), torchnn.SiLU(), torchnn.Softmax()],
}


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("optimizer", [adam, sgd])
@pytest.mark.parametrize("middle", MIDDLES)
def test_layers(middle, optimizer, rows, instruction_set):
    rows += rows == 1 and "BatchNorm" in middle
    assert_tracks(*both(network(*MIDDLES[middle]()), None, optimizer), lambda: labelled(rows))


def labels(rows):
    return torch.randint(5, (rows,))


def probabilities(rows):
    return torch.randn(rows, 5).softmax(1)


LOSSES = {
    "sum": (lambda: nn.CrossEntropyLoss(reduction="sum"), labels),
    "options": (
        lambda: nn.CrossEntropyLoss(torch.rand(5), ignore_index=2, label_smoothing=0.1),
        lambda rows: (labels(rows) + 1).index_fill(0, torch.tensor(0), 0) % 5,
    ),
    "ignored": (lambda: nn.CrossEntropyLoss(ignore_index=4), lambda rows: torch.arange(rows) % 5),
    "probabilities": (lambda: nn.CrossEntropyLoss(torch.rand(5)), probabilities),
    "extras": (lambda: torchnn.SoftmaxCrossEntropy(softcap=0.7, logit_scale=2, z_loss=0.1), labels),
    "uint8": (torchnn.SoftmaxCrossEntropy, lambda rows: labels(rows).byte()),
    "head": (lambda: torchnn.DenseCrossEntropy(5, 9, bias=True, label_smoothing=0.2), labels),
    "squared": (nn.MSELoss, probabilities),
    "absolute": (lambda: torchnn.AbsoluteError(reduction="sum"), probabilities),
    "huber": (lambda: nn.HuberLoss(delta=0.2), lambda rows: torch.randn(5, rows).t()),
    "sigmoid": (nn.BCEWithLogitsLoss, probabilities),
    "sigmoid, weighted": (
        lambda: nn.BCEWithLogitsLoss(torch.rand(1), pos_weight=torch.rand(5)),
        probabilities,
    ),
}


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("max_grad_norm", [None, 0.05])
@pytest.mark.parametrize("name", LOSSES)
def test_losses_and_clipping(name, max_grad_norm, rows):
    criterion, target = LOSSES[name]
    pair = both(network(nn.ReLU()), criterion(), sgd if rows < 99 else adam, max_grad_norm)
    assert_tracks(*pair, lambda: (torch.randn(rows, 6), target(rows)))


@pytest.mark.parametrize("rows", ROWS)
def test_weights_for_each_row(rows):
    pair = both(network(), nn.BCEWithLogitsLoss(torch.rand(rows, 1)))
    assert_tracks(*pair, lambda: (torch.randn(rows, 6), probabilities(rows)))


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("target", [labels, probabilities])
def test_softmax_and_categorical_cross_entropy(target, rows):
    pair = both(network().append(nn.Softmax(1)), torchnn.CategoricalCrossEntropy())
    assert_tracks(*pair, lambda: (torch.randn(rows, 6), target(rows)))


@pytest.mark.parametrize("rows", ROWS)
def test_a_wholly_ignored_batch_has_no_gradient(rows):
    pair = both(network(), None, sgd)
    assert_tracks(*pair, lambda: (torch.randn(rows, 6), torch.full((rows,), -100)))


@pytest.mark.parametrize("shape", [(6,), (3, 4, 6), (2, 1, 3, 6)])
def test_input_of_any_rank_and_strides(shape):
    pair = both(network(nn.LayerNorm(40), Dropout(0.2)), nn.MSELoss(), sgd)
    assert_tracks(
        *pair,
        lambda: (
            torch.randn(shape[::-1]).permute([*range(len(shape))][::-1]),
            torch.randn(*shape[:-1], 5),
        ),
    )


def test_classes_on_the_second_of_three_dimensions():
    assert_tracks(*both(network()), lambda: (torch.randn(3, 7, 6), torch.randint(7, (3, 5))))


def test_images_are_flattened():
    pair = both(nn.Sequential(nn.Flatten(), Dropout(0.1), network()))
    assert_tracks(*pair, lambda: (torch.randn(9, 2, 3), labels(9)))


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("optimizer", [adam, sgd])
@pytest.mark.parametrize("tie", ["layer", "weight", "view"])
def test_tied_weights(tie, optimizer, rows):
    def tied():
        torch.manual_seed(1)
        first, second = nn.Linear(40, 40), nn.Linear(40, 40)
        second.weight = nn.Parameter(first.weight.detach().t()) if tie == "view" else first.weight
        return network(first, nn.GELU(), first if tie == "layer" else second)

    step, loop = both(tied(), None, optimizer)[0], both(tied(), None, optimizer)[0]
    assert_tracks(step, Loop(loop.model, loop.criterion, loop.optimizer), lambda: labelled(rows))


@pytest.mark.parametrize("home", [torch.optim, torchnn.optim])
@pytest.mark.parametrize("converts", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
        ("SGD", {"maximize": True}),
        ("Adam", {"amsgrad": True, "eps": 1e-4, "fused": True}),
        ("AdamW", {"eps": 1e-4}),
    ],
)
def test_optimizers_with_groups_and_a_scheduler(name, options, converts, home):
    def optimizer(parameters):
        groups = [{"params": parameters[:3], "lr": 0.002}, {"params": [*parameters[3:], unused]}]
        return getattr(home, name)(groups, 0.01, **options)

    unused = nn.Parameter(torch.ones(2))
    step, loop = both(None, None, optimizer)
    if converts:
        torchnn.convert(step.model), torchnn.convert(step.criterion)
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(s.optimizer, 0.7) for s in (step, loop)]
    for _ in range(4):
        assert_tracks(step, loop, steps=1)
        for scheduler in schedulers:
            scheduler.step()


@pytest.mark.parametrize("rows", [32, 301])
def test_200_steps_in_float32_stay_as_near_to_float64_as_the_ordinary_loop(rows):
    model = network(nn.LayerNorm(40), nn.GELU(), Dropout(0.1)).float()
    steps = *both(deepcopy(model)), both(model.double())[1]
    for seed in range(200):
        x, target = labelled(rows)
        for step, dtype in zip(steps, (torch.float32, torch.float32, torch.float64)):
            torch.manual_seed(seed)
            step(x.float().to(dtype), (x[:, :5].argmax(1) + (target == 0)) % 5)
    ours, ordinary, exact = (nn.utils.parameters_to_vector(s.model.parameters()) for s in steps)
    assert explain(steps[0]) == IN_ONE_CALL
    assert (ours - exact).norm() < 3 * (ordinary - exact).norm() < 1e-3 * exact.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision(dtype):
    model = network(nn.LayerNorm(40), nn.GELU()).to(dtype)
    step = both(deepcopy(model), None, lambda p: torch.optim.SGD(p, 2))[0]
    exact = both(deepcopy(model).double(), None, lambda p: torch.optim.SGD(p, 2))[1]
    x, target = labelled()
    loss, expected = step(x.to(dtype), target), exact(x.to(dtype).double(), target)
    assert loss.dtype is dtype and explain(step) == IN_ONE_CALL
    assert_close(loss.double(), expected, rtol=2 * torch.finfo(dtype).eps, atol=0)
    ours, exact, start = (
        nn.utils.parameters_to_vector(m.parameters()) for m in (step.model, exact.model, model)
    )
    assert (ours - exact).norm() < 8 * torch.finfo(dtype).eps * (exact - start).norm()


@pytest.mark.parametrize("rows", [301, 3000])
@pytest.mark.parametrize("middle", ["LayerNorm", "BatchNorm"])
def test_the_same_bits_for_any_number_of_threads(middle, rows):
    step, batch, states = (
        both(network(*MIDDLES[middle]()), max_grad_norm=0.1)[0],
        labelled(rows),
        [],
    )
    for threads in 1, 2, 5:
        torch.set_num_threads(threads), torch.manual_seed(0)
        copy = deepcopy(step)
        states.append((copy(*batch), state_of(copy)))
    assert_close(states[1:], states[:-1], rtol=0, atol=0)


LAYERS = st.sampled_from(
    [nn.ReLU, nn.Sigmoid, nn.Tanh, nn.GELU, nn.SiLU, nn.Identity, lambda: Dropout(0.25)]
).map(lambda make: lambda width: make()) | st.sampled_from(
    [nn.LayerNorm, nn.RMSNorm, nn.BatchNorm1d]
)


@settings(max_examples=settings.default.max_examples // 2)
@given(
    blocks=st.lists(
        st.tuples(st.integers(3, 70), st.booleans(), st.lists(LAYERS, max_size=3)),
        min_size=1,
        max_size=3,
    ),
    rows=st.integers(4, 40) | st.integers(128, 600),
    optimizer=st.sampled_from([adam, sgd]),
    max_grad_norm=st.sampled_from([None, 0.1]),
    frozen=st.sets(st.integers(0, 8)),
)
def test_random_networks(blocks, rows, optimizer, max_grad_norm, frozen):
    model, width = nn.Sequential(), 6
    for outputs, has_bias, rest in blocks:
        model.extend([nn.Linear(width, outputs, has_bias), *[make(outputs) for make in rest]])
        width = outputs
    for i, parameter in enumerate([*model.parameters()][:-1]):
        parameter.requires_grad_(i not in frozen)
    pair = both(model, nn.HuberLoss(), optimizer, max_grad_norm)
    assert_tracks(*pair, lambda: (torch.randn(rows, 6), torch.randn(rows, width)), tolerance=1e-7)


# ---- What may change between two calls.


def replace_layer(step):
    step.model[4] = nn.Linear(40, 40)
    step.optimizer.add_param_group({"params": step.model[4].parameters()})


def replace_optimizer(step):
    step.optimizer = sgd(step.model.parameters())


def load_other_state(step):
    other = both()[1]
    other(*labelled())
    step.model.load_state_dict(other.model.state_dict())
    step.optimizer.load_state_dict(other.optimizer.state_dict())


def replace_data(step):
    step.model[0].weight.data = torch.randn(6, 40).t()
    step.optimizer.state[step.model[0].bias]["exp_avg"] = torch.randn(40)
    step.model[1].running_mean = torch.randn(40)
    step.model[6].share_memory()


def leave_gradients(step):
    step.criterion(step.model(torch.randn(4, 6)), labels(4)).backward()


def double(module, *args):
    return 2 * args[-1]


class Doubled(nn.Tanh):
    def forward(self, x):
        return 2 * x.tanh()


STILL_FUSED = {
    "learning rate": lambda s: s.optimizer.param_groups[0].update(lr=0.1, betas=(0.5, 0.9)),
    "eval": lambda s: s.model.eval(),
    "one layer's eval": lambda s: s.model[1].eval(),
    "frozen layer": lambda s: s.model[0].requires_grad_(False),
    "frozen weight": lambda s: s.model[4].weight.requires_grad_(False),
    "replaced layer": replace_layer,
    "replaced activation": lambda s: s.model.__setitem__(2, nn.SiLU()),
    "appended layer": lambda s: s.model.append(nn.Tanh()),
    "removed bias": lambda s: setattr(s.model[4], "bias", None),
    "dropout's p": lambda s: setattr(s.model[3], "p", 0.6),
    "an integer p": lambda s: setattr(s.model[3], "p", 0),
    "norm's options": lambda s: vars(s.model[1]).update(eps=0.1, momentum=0.5),
    "loss's options": lambda s: setattr(s.criterion, "label_smoothing", 0.3),
    "class weights": lambda s: setattr(s.criterion, "weight", torch.rand(5)),
    "criterion": lambda s: setattr(s, "criterion", nn.CrossEntropyLoss(reduction="sum")),
    "optimizer": replace_optimizer,
    "cleared state": lambda s: s.optimizer.state.clear(),
    "max_grad_norm": lambda s: setattr(s, "max_grad_norm", 0.01),
    "load_state_dict": load_other_state,
    "data": replace_data,
    "an ordinary step": lambda s: Loop.__call__(s, *labelled()),
    "gradients left over": leave_gradients,
    "a removed hook": lambda s: s.model[0].weight.register_hook(lambda g: 2 * g).remove(),
}
NO_LONGER_FUSED = {
    "forward hook": lambda s: s.model[2].register_forward_hook(double),
    "the model's hook": lambda s: s.model.register_forward_hook(double),
    "the loss's hook": lambda s: s.criterion.register_forward_hook(double),
    "pre-hook": lambda s: s.model[4].register_forward_pre_hook(lambda _, x: -x[0]),
    "backward hook": lambda s: s.model[5].register_full_backward_hook(lambda _, g, __: (-g[0],)),
    "parameter hook": lambda s: s.model[0].weight.register_hook(lambda g: -g),
    "accumulation hook": lambda s: s.model[0].weight.register_post_accumulate_grad_hook(
        lambda p: setattr(p, "grad", -p.grad)
    ),
    "optimizer hook": lambda s: s.optimizer.register_step_pre_hook(lambda *_: s.model.zero_grad()),
    "optimizer's step": lambda s: setattr(s.optimizer, "step", lambda: None),
    "forward": lambda s: setattr(s.model[5], "forward", torch.sin),
    "class": lambda s: setattr(s.model[5], "__class__", Doubled),
    "parametrization": lambda s: parametrizations.spectral_norm(s.model[4]),
    "unknown layer": lambda s: s.model.insert(3, nn.Softplus()),
    "layer outside the optimizer": lambda s: s.model.append(nn.Linear(5, 5)),
    "parameter taken out": lambda s: s.optimizer.state.pop(
        s.optimizer.param_groups[0]["params"].pop()
    ),
}


@pytest.mark.parametrize("name", STILL_FUSED | NO_LONGER_FUSED)
def test_changes_between_calls_are_honoured(name):
    step, loop = both()
    assert_tracks(step, loop)
    for each in step, loop:
        torch.manual_seed(5)
        (STILL_FUSED | NO_LONGER_FUSED)[name](each)
    assert_tracks(step, loop, how=IN_ONE_CALL if name in STILL_FUSED else "through autograd")


def test_batch_sizes_that_keep_changing():
    sizes = iter([19, 777, 2, 301, 19, 5000, 3] * 2)
    assert_tracks(*both(network(nn.GELU())), lambda: labelled(next(sizes)), steps=14)


def test_momentum_that_starts_late():
    step, loop = both(None, None, sgd)
    assert_tracks(step, loop)
    for each in step, loop:
        each.optimizer.param_groups[0].update(momentum=0.9, dampening=0.5)
    assert_tracks(step, loop, steps=1, how="")
    assert_tracks(step, loop)


@pytest.mark.parametrize("optimizer", [adam, lambda p: torch.optim.SGD(p, 0.1, 0.9, 0.5)])
def test_state_that_is_cleared_after_every_step(optimizer):
    step, loop = both(None, None, optimizer)
    for _ in range(4):
        assert_tracks(step, loop, steps=1)
        step.optimizer.state.clear(), loop.optimizer.state.clear()


def test_a_step_that_is_patched_on_the_class(monkeypatch):
    step, loop = both()
    assert_tracks(step, loop)
    monkeypatch.setattr(torch.optim.Adam, "step", wraps(torch.optim.Adam.step)(lambda self: None))
    assert_tracks(step, loop, how="step has been replaced")


def test_a_parameter_that_becomes_a_negated_view():
    step, loop = both(network())
    assert_tracks(step, loop)
    for each in step, loop:
        each.model[0].bias.data = torch.complex(torch.ones(40), torch.ones(40)).conj().imag
    assert_tracks(step, loop, how="through autograd")


@pytest.mark.parametrize(
    "norm", [lambda: parametrizations.spectral_norm(nn.Linear(40, 40)), nn.LazyBatchNorm1d]
)
def test_other_statistics_survive_a_bad_label(norm):
    model = network(norm())
    step, (x, target) = (
        TrainStep(model, nn.CrossEntropyLoss(), sgd(model.parameters()), 1.0),
        labelled(),
    )
    is_lazy = norm is nn.LazyBatchNorm1d
    before = [*(nn.BatchNorm1d(40) if is_lazy else deepcopy(model)).buffers()]
    with pytest.raises(IndexError):
        step(x, target + 5)
    assert_close([*model.buffers()], before, rtol=0, atol=0)


def test_a_change_of_dtype():
    step, loop = both(network(nn.RMSNorm(40)).float(), None, sgd)
    assert_tracks(step, loop, lambda: (torch.randn(9, 6).float(), labels(9)), tolerance=1e-5)
    loop.model.load_state_dict(step.model.state_dict())
    step.model.double(), loop.model.double()
    assert_tracks(step, loop, tolerance=1e-12)


def test_global_changes(monkeypatch):
    step, loop = both()
    for context in (
        lambda: register_module_forward_hook(double),
        lambda: register_optimizer_step_pre_hook(lambda optimizer, *_: optimizer.zero_grad()),
        lambda: torch.autograd.graph.saved_tensors_hooks(lambda t: t.round(), lambda t: t),
    ):
        assert_tracks(step, loop)
        with context():
            assert_tracks(step, loop, how="through autograd")
    assert_tracks(step, loop)
    monkeypatch.setattr(nn.Tanh, "forward", Doubled.forward)
    assert_tracks(step, loop, how="its forward has been replaced")


def test_autocast():
    step, loop = both(network(nn.ReLU()).float())
    for is_on in False, True, False:
        with torch.autocast("cpu", enabled=is_on, cache_enabled=False):
            how = "autocast is on" if is_on else IN_ONE_CALL
            assert_tracks(step, loop, lambda: (torch.randn(9, 6).float(), labels(9)), 1, how, 1e-3)


def test_an_input_that_requires_grad_gets_one():
    (step, loop), (x, target) = both(network()), labelled()
    inputs = x.clone().requires_grad_(), x.requires_grad_()
    step(inputs[0], target), loop(inputs[1], target)
    assert_close(inputs[0].grad, inputs[1].grad)
    assert "requires grad" in explain(step)


def test_a_graph_notices_the_step():
    step, _ = both()
    loss = step.model[4].weight.square().sum()
    step(*labelled())
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_pytorchs_dropout_draws_our_masks():
    step, _ = both(network(nn.Dropout(0.4)))
    _, loop = both(network(Dropout(0.4)))
    loop.model.load_state_dict(step.model.state_dict())
    assert_tracks(step, loop)


# ---- Everything else.


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = network(nn.BatchNorm1d(40))

    def forward(self, x):
        return self.body(x) + x[:, :5]


@pytest.mark.parametrize(
    ("parts", "reason"),
    [
        (lambda: (Residual(),), "Residual is none of the layers"),
        (lambda: (None, nn.functional.cross_entropy), "the criterion, cross_entropy,"),
        (lambda: (None, None, torch.optim.RMSprop), "the optimizer, RMSprop,"),
    ],
)
@pytest.mark.parametrize("max_grad_norm", [None, 0.05])
def test_anything_else_goes_through_autograd(parts, reason, max_grad_norm):
    step, loop = both(*parts(), max_grad_norm=max_grad_norm)
    assert reason in explain(step)
    assert_tracks(step, loop, how=reason)


@pytest.mark.cuda
def test_on_a_gpu():
    pair = both(network(nn.ReLU()).cuda())
    assert_tracks(*pair, lambda: [t.cuda() for t in labelled()], how="on the CPU")


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_a_target_that_the_twin_broadcasts():
    assert_tracks(
        *both(None, nn.MSELoss()), lambda: (torch.randn(9, 6), torch.randn(5)), how="last"
    )


def test_a_lazy_model_is_fused_once_it_has_shapes():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(5))
    step = TrainStep(model, nn.CrossEntropyLoss(), adam(model.parameters()))
    batch = labelled()
    losses = [step(*batch) for _ in range(9)]
    assert losses[-1] < losses[0] and explain(step) == IN_ONE_CALL


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("default", [torch.float32, torch.float64], ids=str)
def test_a_default_eps_follows_the_head_where_the_model_has_no_parameters(default, dtype):
    torch.set_default_dtype(default)
    model = nn.Sequential(nn.RMSNorm(4, elementwise_affine=False))
    head = torchnn.DenseCrossEntropy(4, 3, dtype=dtype)
    x, target = 1e-4 * torch.randn(5, 4, dtype=dtype), torch.arange(5) % 3
    expected = nn.functional.cross_entropy(model(x) @ head.linear.weight.t(), target)
    step = TrainStep(model, head, torch.optim.SGD(head.parameters(), 0.1))
    assert_close(step(x, target), expected)
    assert explain(step) == IN_ONE_CALL


def test_lbfgs_gets_its_closure():
    step, _ = both(nn.Linear(6, 1), nn.MSELoss(), torch.optim.LBFGS)
    x = torch.randn(30, 6)
    assert step(x, x[:, :1]) > 0.1 and step(x, x[:, :1]) < 1e-6


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # Dynamo reads it at a graph break
def test_compiled():
    step, loop = both(network())
    batch = labelled()
    assert_close(torch.compile(step, backend="eager")(*batch), loop(*batch))
    assert_close(state_of(step)[0], state_of(loop)[0], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("rows", [19, 777])
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    "model",
    [Residual, lambda: network(nn.BatchNorm1d(40)), lambda: network(nn.ReLU())],
    ids=["autograd", "whole", "in parts"],
)
def test_a_bad_batch_raises_and_changes_nothing(model, steps_before, rows):
    step, _ = both(model(), torchnn.SoftmaxCrossEntropy())
    x, target = labelled(rows)
    for _ in range(steps_before):
        step(x, target)
    before, last = state_of(step), torch.tensor(rows - 1)
    for error, message, batch in [
        (IndexError, f"target 5 at index {rows - 1} ", (x, target.index_fill(0, last, 5))),
        (IndexError, "target -1 ", (x, target.index_fill(0, last, -1))),
        (ValueError, "target must have shape", (x, target[1:])),
        (ValueError, "target must have shape", (x, target[:, None])),
        (TypeError, "must be integer", (x, target.double())),
        (TypeError, "must be a Tensor", (x, target.numpy())),
        (RuntimeError, "cannot be multiplied", (x[:, 1:], target)),
        (RuntimeError, "dtype", (x.float(), target)),
    ]:
        with pytest.raises(error, match=message):
            step(*batch)
        assert_close(state_of(step), before, rtol=0, atol=0)
    assert step(x, target) > 0 and step.optimizer.state


def test_bad_arguments():
    model, criterion = network(), nn.MSELoss()
    optimizer = sgd(model.parameters())
    for error, message, arguments in [
        (TypeError, "model must be", (torch.relu, criterion, optimizer)),
        (TypeError, "criterion must be", (model, nn.MSELoss, optimizer)),
        (TypeError, "criterion must be", (model, optimizer, criterion)),
        (TypeError, "optimizer must be", (model, criterion, torch.optim.SGD)),
    ]:
        with pytest.raises(error, match=message):
            TrainStep(*arguments)
    for value in 0, -1, torch.nan:
        with pytest.raises(ValueError, match="max_grad_norm must be positive"):
            TrainStep(model, criterion, optimizer, max_grad_norm=value)
    with torch.no_grad(), pytest.raises(RuntimeError, match="does not require grad"):
        TrainStep(model, criterion, optimizer)(torch.randn(2, 6), torch.randn(2, 5))


def test_copies_train_their_own_model():
    step, loop = both(max_grad_norm=0.1)
    assert_tracks(step, loop)
    before = state_of(step)
    for copy in deepcopy(step), pickle.loads(pickle.dumps(step)):
        assert_tracks(copy, deepcopy(loop))
    assert_close(state_of(step), before, rtol=0, atol=0)


def test_a_deleted_step_frees_its_model_at_once():
    step, _ = both()
    step(*labelled())
    gc.collect(), gc.disable()
    try:
        weight = weakref.ref(step.model[0].weight)
        del step
        assert weight() is None
    finally:
        gc.enable()


def test_python_threads_may_share_a_step():
    step, _ = both(network(nn.ReLU()), None, lambda p: torch.optim.SGD(p, 0))
    batches, losses = [labelled(rows) for rows in (301, 777, 5000)], {}

    def work(i):
        losses[i] = {step(*batches[i]).item() for _ in range(30)}

    threads = [threading.Thread(target=work, args=(i,)) for i in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert losses == {i: {step(*batch).item()} for i, batch in enumerate(batches)}


@pytest.mark.parametrize("steps", [10_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_memory_stays_flat(steps):
    grown = python(
        code=f"""
        import psutil, torch, torchnn
        from torch import nn
        model = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.Dropout(), nn.Linear(64, 4))
        step = torchnn.TrainStep(model, nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters()))
        batches = [(torch.randn(rows, 8), torch.randint(4, (rows,))) for rows in range(2, 90)]
        def memory_after(steps):
            for i in range(steps):
                model.train(i % 100 > 0)
                step(*batches[i * i % len(batches)])
            return psutil.Process().memory_info().rss
        print(-memory_after(2000) + memory_after({steps}))
        """
    )
    assert int(grown) < 1 << 20
