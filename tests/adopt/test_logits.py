"""Deferred logits behave as real ones do, and a cross-entropy never computes them."""

import copy
import gc
import io
import pickle
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from adoption import assert_near, is_unread, unchanged
from hypothesis import given
from hypothesis import strategies as st
from judge import python
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchnn
from torchnn.adopt import recipe

pytestmark = pytest.mark.usefixtures("always_pays")

CLASSES = 7


def as_head(layer):
    return torchnn.convert(layer, head=layer)


class Call:
    """One call of an output layer, with all that a gradient can reach."""

    def __init__(self, convert, dtype=torch.float32, device="cpu"):
        torch.manual_seed(0)
        self.layer = convert(nn.Linear(5, CLASSES).to(device, dtype))
        self.x = torch.randn(2, 4, 5).to(device, dtype).requires_grad_()
        self.bias = torch.randn(CLASSES).to(device, dtype).requires_grad_()
        self.leaves = [self.x, *self.layer.parameters(), self.bias]

    def logits(self):
        return self.layer(self.x)

    def grads(self):
        return {number: leaf.grad for number, leaf in enumerate(self.leaves)}


def loss_of(logits, **options):
    rows = logits.reshape(-1, logits.shape[-1])
    labels = torch.arange(len(rows), device=rows.device) % rows.shape[1]
    labels[2::3] = -100
    return F.cross_entropy(rows, labels, **options)


def assert_as_real(program, tolerance=1e-5, **options):
    """`program(call)` returns the same, and leaves the same gradients, with deferred logits."""
    results = []
    for convert in unchanged, as_head:
        call = Call(convert, **options)
        results.append([program(call), call.grads()])
    assert_near(results[1], results[0], tolerance)


@pytest.fixture
def products(monkeypatch):
    """Has an item for each time that real logits are computed."""
    seen, forward = [], recipe.dense_forward
    monkeypatch.setattr(recipe, "dense_forward", lambda *args: seen.append(1) or forward(*args))
    return seen


# ---- What stays deferred.

FUSED = {
    "nothing": lambda z, bias: z,
    "shift": lambda z, bias: z[..., :-1, :].contiguous(),
    "stepped slice": lambda z, bias: z[:, ::2],
    "one sequence": lambda z, bias: z[-1:],
    "select": lambda z, bias: z.unsqueeze(0)[0],
    "flatten": lambda z, bias: z.flatten(0, -2).unsqueeze(0),
    "time first": lambda z, bias: z.transpose(0, 1).contiguous(),
    "repeat": lambda z, bias: z[:1].expand(2, -1, -1).contiguous(),
    "float": lambda z, bias: z.float().to(z.device),
    "clone": lambda z, bias: z.clone(),
    "scale": lambda z, bias: 0.7 * z,
    "negative scale": lambda z, bias: z / -2,
    "bias": lambda z, bias: z + bias,
    "frozen row of biases": lambda z, bias: z + bias.detach()[None],
    "scale then bias": lambda z, bias: z * 3 + bias,
    "cap": lambda z, bias: torch.tanh(z / 1.5) * 1.5,
    "negative cap": lambda z, bias: (z + bias).tanh() * -2,
}


@pytest.mark.parametrize("change", FUSED.values(), ids=FUSED)
def test_the_loss_never_computes_the_logits(change, head_route, plain_device, products):
    def program(call):
        (3 * (loss := loss_of(change(call.logits(), call.bias)))).backward()
        return loss

    assert_as_real(program, device=plain_device)
    assert not products


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("is_module", [True, False])
def test_every_option_of_the_loss(reduction, is_module, head_route, products):
    def program(call):
        options = {"weight": torch.rand(CLASSES), "ignore_index": 2, "label_smoothing": 0.1}
        args = call.logits().transpose(1, 2), torch.tensor([[0, 2, 6, 1], [2, 3, 3, 5]])
        if is_module:
            loss = torchnn.convert(nn.CrossEntropyLoss(reduction=reduction, **options))(*args)
        else:
            loss = F.cross_entropy(*args, reduction=reduction, **options)
        loss += 1
        loss.backward(torch.randn(loss.shape))
        return loss

    assert_as_real(program)
    assert not products


@pytest.mark.parametrize("change", ["nothing", "float", "bias", "cap"])
@pytest.mark.parametrize("how", ["weights", "autocast", "autocast of the layer", "of the loss"])
def test_half_precision(how, change, head_route, products):
    def program(call):
        with torch.autocast("cpu", enabled=how.startswith("autocast")):
            logits = FUSED[change](call.logits(), call.bias)
        with torch.autocast("cpu", enabled=how in ("autocast", "of the loss")):
            loss = loss_of(logits)
        loss.backward()
        assert not products
        return loss, logits

    assert_as_real(program, 0.02, dtype=torch.bfloat16 if how == "weights" else torch.float32)


def test_a_float32_loss_of_half_precision_logits_is_not_rounded(head_route):
    loss = loss_of(Call(as_head, torch.bfloat16).logits().float())
    assert loss.dtype is torch.float32 and loss != loss.bfloat16().float()


@pytest.mark.parametrize("frozen", [[0], [1], [2], [0, 1], [1, 2]], ids=str)
def test_frozen_operands(frozen, head_route, products):
    def program(call):
        for number in frozen:
            call.leaves[number].requires_grad_(False)
        (loss := loss_of(call.logits())).backward()
        return loss

    assert_as_real(program)
    assert not products


def test_two_losses_two_backward_passes_and_a_penalty(head_route, products):
    def program(call):
        logits = call.logits()
        loss = loss_of(logits) + loss_of(logits[:, 1:] * 2)
        loss.backward(retain_graph=True)
        [slope] = torch.autograd.grad(2 * loss, call.x, create_graph=True)
        slope.square().sum().backward()
        with torch.no_grad():
            return slope, loss_of(logits[0])

    assert_as_real(program)
    assert not products


# ---- What computes them.


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.numpy(force=True) ** 3)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0] ** 2


def fill_one_class(z, bias):
    z[..., -1] = -3.0
    return z


def double_unseen(z, bias):
    z.data.mul_(2)
    return z


def drop_leading_dimension(z, bias):
    return z[None].clone().squeeze_(0)


READ = {
    "sine": lambda z, bias: z.sin(),
    "some classes": lambda z, bias: z[..., 1:],
    "mask": lambda z, bias: z[:, torch.arange(z.shape[1]) != 1],
    "tensor scale": lambda z, bias: z * bias[0],
    "bias first": lambda z, bias: bias[: z.shape[-1]] + z,
    "twice the bias": lambda z, bias: z.add(bias[: z.shape[-1]], alpha=2),
    "cap twice": lambda z, bias: z.tanh().tanh(),
    "bias after cap": lambda z, bias: z.tanh() + bias[: z.shape[-1]],
    "bias after zero": lambda z, bias: z * 0 + bias[: z.shape[-1]] + z,
    "double": lambda z, bias: z.double(),
    "cat": lambda z, bias: torch.cat([z, z]),
    "classes as rows": lambda z, bias: z.transpose(1, 2).contiguous().transpose(1, 2),
    "half detached": lambda z, bias: z.detach() + z,
    "own gradient": lambda z, bias: Reversal.apply(z),
    "own Function": lambda z, bias: Cube.apply(z),
    "checkpoint": lambda z, bias: checkpoint(torch.sin, z, use_reentrant=False),
    "reentrant checkpoint": lambda z, bias: checkpoint(torch.sin, z, use_reentrant=True),
    "vmap": lambda z, bias: torch.vmap(torch.sin)(z),
    "torchnn's own op": lambda z, bias: torchnn.functional.softmax(z, -1),
    "fill": fill_one_class,
    "change by data": double_unseen,
    "scale in place": lambda z, bias: z.mul_(2),
    "reshape in place": drop_leading_dimension,
}


@pytest.mark.parametrize("change", READ.values(), ids=READ)
@pytest.mark.parametrize("is_fused_first", [True, False])
def test_anything_else_gets_real_logits(change, is_fused_first, products):
    def program(call):
        logits = call.logits()
        loss = loss_of(logits) if is_fused_first else 0
        changed = change(logits, call.bias)
        (loss := loss + loss_of(changed)).backward()
        return loss, changed, logits

    assert_as_real(program)
    assert len(products) == 1


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize(
    "loss",
    [
        lambda z: F.cross_entropy(z[0], torch.rand(4, CLASSES)),
        lambda z: F.cross_entropy(z[0], z[1].softmax(-1)),
        lambda z: F.cross_entropy(torch.randn(4, CLASSES), z[1]),
        lambda z: F.cross_entropy(z[0, 0], torch.tensor(1)),
        lambda z: F.cross_entropy(z, torch.ones(2, CLASSES, dtype=torch.int64)) * z[0, 0, 0],
        lambda z: F.cross_entropy(z[0], torch.ones(4, dtype=torch.uint8)),
        lambda z: loss_of(z, size_average=False),
        lambda z: loss_of(z, label_smoothing=-0.1),
        lambda z: loss_of(z[:, :0], reduction="sum") + z.sum(),
        lambda z: checkpoint(loss_of, z, use_reentrant=False),
        lambda z: checkpoint(loss_of, z, use_reentrant=True),
        lambda z: torchnn.functional.softmax_cross_entropy(z[0], torch.arange(4)),
    ],
)
def test_unusual_losses(loss):
    def program(call):
        (result := loss(call.logits())).backward()
        return result

    assert_as_real(program)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda z: F.cross_entropy(z[0], torch.full((4,), CLASSES)),
        lambda z: F.cross_entropy(z[0], torch.arange(3)),
        lambda z: F.cross_entropy(z[0], torch.arange(4).int()),
        lambda z: loss_of(z, reduction="average"),
        lambda z: loss_of(z, weight=torch.ones(3)),
        lambda z: z[:, 1:].view(-1, CLASSES),
        lambda z: z.numpy(),
        copy.deepcopy,
    ],
)
def test_mistakes_get_pytorchs_errors(mistake):
    errors = []
    for convert in unchanged, as_head:
        with pytest.raises((IndexError, ValueError, RuntimeError)) as error:
            mistake(Call(convert).logits())
        errors.append((error.type, str(error.value)))
    assert errors[0] == errors[1]


def reloaded(tensor):
    torch.save(tensor, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()))


def in_inference_mode(logits):
    with torch.inference_mode():
        best = logits.argmax(-1)
    return logits.mul_(2) + best[..., None]


EXPORTS = {
    "detach": torch.Tensor.detach,
    "data": lambda z: z.data,
    "numpy": lambda z: torch.from_numpy(np.asarray(z.detach().cpu())),
    "forced numpy": lambda z: torch.from_numpy(z.numpy(force=True)),
    "list": lambda z: torch.tensor(z.tolist()),
    "item": lambda z: torch.tensor(z[1, 2, 3].item()),
    "format": lambda z: torch.tensor(float(f"{z[1, 2, 3]:.7f}")),
    "iteration": lambda z: torch.stack(list(z)),
    "pickle": lambda z: pickle.loads(pickle.dumps(z)),
    "torch.save": reloaded,
    "copy": copy.copy,
    "dlpack": lambda z: torch.from_dlpack(z.detach()),
    "storage": lambda z: torch.empty(0).set_(z.untyped_storage()),
    "inference mode": in_inference_mode,
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_the_values_are_those_from_before_the_optimizers_step(export):
    def program(call):
        loss_of(logits := call.logits()).backward()
        torch.optim.AdamW(call.leaves, 1.0, fused=True).step()
        exported = export(logits)
        assert type(exported) is torch.Tensor
        return exported

    assert_as_real(program)


def test_views_in_inference_mode():
    def program(call):
        loss = loss_of(logits := call.logits())
        with torch.inference_mode():
            results = logits[:, 1:].amax(-1), (logits * 2).transpose(1, 2).amax(1)
        loss.backward()
        return [each.clone() for each in results]

    assert_as_real(program)


def test_printing():
    real, deferred = (repr(Call(convert).logits()) for convert in (unchanged, as_head))
    assert deferred.partition("grad_fn")[0] == real.partition("grad_fn")[0]


@pytest.mark.parametrize("context", [nullcontext, lambda: torch.autocast("cpu")])
def test_operands_changed_behind_autograds_back(context):
    def program(call):
        with context():
            logits = call.logits() + call.bias
        for leaf in call.leaves:
            leaf.data.zero_()
        return loss_of(logits), logits

    assert_as_real(program, 1e-5 if context is nullcontext else 0.02)


def test_views_share_changes_and_copies_do_not():
    def program(call):
        logits = call.logits()
        view, scaled = logits[1], logits * 2
        view[:2] *= 3
        logits.add_(1)
        (loss_of(view) + loss_of(scaled) + loss_of(logits)).backward()
        return view, scaled, logits

    assert_as_real(program)


@pytest.mark.parametrize("replace", ["data", "set_", "resize_"])
def test_replacing_the_memory_is_a_clear_error(replace):
    logits = Call(as_head).logits()
    with pytest.raises(RuntimeError, match=f"deferred by torchnn.convert, and .*{replace}"):
        if replace == "data":
            logits.data = torch.zeros(3)
        else:
            with torch.no_grad():
                getattr(logits * 1, replace)(*[3] * (replace == "resize_"))


def test_cpp_that_asks_for_the_memory_gets_an_error():
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(Call(as_head).logits())


def test_another_subclass_sees_ordinary_logits():
    class Tagged(torch.Tensor):
        pass

    def program(call):
        total = call.logits() + torch.ones(CLASSES).as_subclass(Tagged)
        assert type(total) is Tagged
        total.sin().sum().backward()
        return total

    assert_as_real(program)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # the compiler reads that of any input
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("change", "dynamic"), [("nothing", None), ("cap", True), ("shift", False)]
)
def test_a_compiled_loss_takes_them_without_a_graph_break(change, dynamic, backend):
    def loss(logits):
        changed = (FUSED | READ)[change](logits, None)
        return loss_of(changed), changed

    def program(call):
        torch.compiler.reset()
        compiled = torch.compile(loss, backend=backend, fullgraph=True, dynamic=dynamic)
        results = [compiled(call.logits()[:, start:]) for start in (1, 1, 2)]
        sum(loss + changed.sin().sum() for loss, changed in results).backward()
        return results

    assert_as_real(program)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_loss_with_graph_breaks(backend):
    def loss(logits):
        logits /= 2
        logits[..., 0] = 0
        total = loss_of(logits.add_(1))
        shifted = logits[:, 1:]
        weight = abs(logits.tolist()[0][0][0]) + float(logits.detach().numpy()[1, 1, 1]) ** 2
        return total + weight * loss_of(shifted) + loss_of(Reversal.apply(logits))

    def program(call):
        torch.compiler.reset()
        (result := torch.compile(loss, backend=backend)(call.logits())).backward()
        return result

    assert_as_real(program)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_change_to_logits_that_a_compiled_function_saved_is_noticed():
    torch.compiler.reset()
    logits = Call(as_head).logits()
    loss = torch.compile(lambda z: z.sin().sum(), backend="aot_eager")(logits)
    logits[0].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


# ---- The logits' own gradient.


def by_retain_grad(loss, logits, x):
    logits.retain_grad()
    loss.backward()
    return logits.grad


def by_hook(loss, logits, x):
    seen = []
    logits.register_hook(lambda grad: seen.append(grad) or 2 * grad)
    loss.backward()
    return seen


def by_node_hook(loss, logits, x):
    seen = []
    logits.grad_fn.register_prehook(seen.extend)
    loss.backward()
    return [grad.reshape(logits.shape) for grad in seen]


def by_inputs(loss, logits, x):
    loss.backward(inputs=[logits, x])
    return logits.grad


def twice(loss, logits, x):
    [slope] = torch.autograd.grad(loss, logits, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), [logits, x])


@pytest.mark.parametrize("change", ["nothing", "cap"])
@pytest.mark.parametrize("ask", [by_retain_grad, by_hook, by_node_hook, by_inputs, twice])
def test_the_gradient_of_logits_whose_loss_was_fused(ask, change):
    def program(call):
        logits = call.logits()
        loss = loss_of(FUSED[change](logits, call.bias)[:, 1:], label_smoothing=0.1)
        return ask(loss, logits, call.x)

    assert_as_real(program)


# ---- Random programs.


@given(
    st.lists(st.sampled_from(sorted(FUSED) * 3 + sorted(READ)), max_size=5),
    st.lists(st.integers(0, 5), min_size=1, max_size=3),
    st.sets(st.integers(0, 5), max_size=1),
    st.sampled_from(["mean", "sum", "none"]),
)
def test_random_chains_of_operations(names, scored, retained, reduction):
    def program(call):
        stages = [call.logits()]
        for name in names:
            bias = call.bias[: stages[-1].shape[-1]].to(stages[-1].dtype)
            stages.append((FUSED | READ)[name](stages[-1], bias))
        losses = [loss_of(stages[i % len(stages)], reduction=reduction).sum() for i in scored]
        watched = [stages[i % len(stages)] for i in retained]
        for each in watched:
            each.retain_grad()
        sum(losses).backward()
        return losses, stages, {number: each.grad for number, each in enumerate(watched)}

    try:
        program(Call(unchanged))
    except RuntimeError:  # a change in place that autograd forbids
        return
    assert_as_real(program, 1e-3)


# ---- When logits are deferred.


def test_large_logits_are_deferred_and_small_ones_are_not(monkeypatch):
    monkeypatch.setattr("torchnn.adopt.rules.ALWAYS_PAYS", False)
    layer = as_head(nn.Linear(8, 4096))
    assert is_unread(layer(torch.randn(256, 8)))
    assert type(layer(torch.randn(255, 8))) is torch.Tensor


def test_without_a_gradient_or_with_a_hook_logits_are_computed():
    call = Call(as_head)
    for context in torch.no_grad, torch.inference_mode:
        with context():
            assert type(call.logits()) is torch.Tensor
    with call.layer.register_forward_hook(lambda *_: None):
        assert type(call.logits()) is torch.Tensor
        assert "forward hook computes its logits" in torchnn.explain(call.layer)
    assert is_unread(call.logits())


@pytest.mark.parametrize("kind", [nn, torchnn])
def test_a_named_head_at_the_end_of_a_sequential(kind):
    head = nn.Linear(4, 3) if kind is nn else torchnn.Dense(4, 3)
    model, x = kind.Sequential(nn.Linear(4, 4), nn.ReLU(), kind.Sequential(head)), torch.randn(5, 4)
    expected = model(x)
    torchnn.convert(torchnn.convert(model, head=head))
    for each in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        logits = each(x)
        assert is_unread(logits)
        assert_near(logits, expected)
    assert type(torchnn.revert(model)(x)) is torch.Tensor and "forward" not in vars(head)


def test_a_wrong_head_is_refused_before_anything_changes():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    with pytest.raises(TypeError, match=r"head must be a torch\.nn\.Module, got str"):
        torchnn.convert(model, head="0")
    with pytest.raises(TypeError, match="head must be the Linear that gives the logits, got ReLU"):
        torchnn.convert(model, head=model[1])
    with pytest.raises(ValueError, match="head must be one of model's modules"):
        torchnn.convert(model, head=nn.Linear(2, 2))
    assert "forward" not in vars(model[0])


@pytest.mark.parametrize("change", ["nothing", "cap"])
def test_a_kept_loss_does_not_keep_the_copy_of_the_weight(change, head_route, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    logits = Call(as_head).logits()
    weight = weakref.ref(logits.buffer.product.operands[1])
    (loss := loss_of(FUSED[change](logits, None))).backward()
    del logits
    assert loss.grad_fn is not None and weight() is None


def test_transformers_is_never_imported():
    code = """
        import sys, torch, torchnn
        layer = torch.nn.Linear(2, 1 << 20)
        logits = torchnn.convert(layer, head=layer)(torch.ones(1, 2))
        torch.nn.functional.cross_entropy(logits, torch.tensor([0])).backward()
        print(type(logits).__name__, {"transformers", "torch._dynamo"} & set(sys.modules))
        """
    assert python(code=code).strip() == "DeferredLogits set()"


def test_our_own_loss_fuses_too(always_pays):
    layer, x, labels = nn.Linear(4, 9), torch.randn(6, 4), torch.randint(9, (6,))
    expected = nn.functional.cross_entropy(layer(x), labels, label_smoothing=0.1)
    logits = torchnn.convert(layer, head=layer)(x)
    loss = torchnn.SoftmaxCrossEntropy(label_smoothing=0.1)(logits, labels)
    assert is_unread(logits)
    assert_near(*[[each, *torch.autograd.grad(each, layer.weight)] for each in (loss, expected)])
