"""What every op owes to autograd, torch.func and the rest of eager PyTorch."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import judge
import pytest
import torch
from every_op import OPS, Op, all_but, as_ours, only, scalar, second_derivatives, with_grads
from judge import assert_near
from routes import take_route
from torch import func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils._per_sample_grad import call_for_per_sample_grads
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import torchnn


def test_the_table_has_every_function(plain_device, heads_fused, monkeypatch):
    ops = [Op(name, plain_device) for name in OPS]
    nodes = [op.ours(*op.args).grad_fn for op in ops]
    # Attention hands out a copy where its twin lets the result be changed.
    nodes = [n.next_functions[0][0] if n.name() == "CloneBackward0" else n for n in nodes]
    nodes = [n.next_functions[0][0] if n.name() == "StackBackward0" else n for n in nodes]
    nodes = [n.next_functions[0][0] if n.name() == "ViewBackward0" else n for n in nodes]
    seen = {node.name().removesuffix("Backward") for node in nodes}
    assert seen >= set(torchnn.ops.__all__) - {
        "Function",
        "LossOptions",
        "DropoutFunction",
    }  # whose masks are not its twin's


def test_gradcheck(op):
    assert gradcheck(
        op.ours,
        op.args,
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )


def test_gradgradcheck(op):
    assert gradgradcheck(op.ours, op.args, check_fwd_over_rev=True, check_batched_grad=True)


def test_gradient_penalty(op):
    def penalty(function):
        loss = scalar(function(*op.args))
        grads = torch.autograd.grad(loss, op.leaves, create_graph=True)
        return torch.autograd.grad(loss + sum(g.square().sum() for g in grads), op.leaves)

    op.agree(penalty)


@all_but("step")  # which has no twin
@pytest.mark.parametrize("reduce", [torch.sum, scalar], ids=["sum", "curved"])
def test_second_derivatives_are_none_where_the_twins_are(op, reduce):
    op.agree(lambda function: second_derivatives(reduce(function(*op.args)), op.leaves))


def test_second_backward(op):
    def twice(function):
        output = function(*op.args)
        first = torch.autograd.grad(
            output, op.leaves, torch.full_like(output, 2), retain_graph=True
        )
        return first, torch.autograd.grad(output, op.leaves, torch.full_like(output, 3))

    op.agree(twice)


def test_every_frozen_mix(op):
    for trainable in list(product([False, True], repeat=len(op.floats)))[1:]:
        for tensor, is_trainable in zip(op.leaves, trainable):
            tensor.requires_grad_(is_trainable)
        op.agree(lambda function: with_grads(function, op.args))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(op, mode):
    with mode():
        op.agree(lambda function: function(*op.args))
        assert not op.ours(*op.args).requires_grad
    op.agree(lambda function: with_grads(function, op.args))


@only("dense", "loss", "head")
def test_the_output_may_be_changed_in_place(op):
    for x in op.args[0], op.args[0].as_subclass(Tagged):
        args = [x, *op.args[1:]]
        op.agree(lambda function, args=args: with_grads(lambda *a: function(*a).mul_(2), args))


@pytest.fixture
def norms_spelled_out(monkeypatch):
    """PyTorch's fused norms get nested transforms wrong, and misread strided saved statistics."""
    monkeypatch.setattr(torch.nn.functional, "layer_norm", judge.layer_norm)
    monkeypatch.setattr(torch.nn.functional, "batch_norm", judge.batch_norm)


TRANSFORMS = {
    "grad": lambda f, i: func.grad(lambda *a: scalar(f(*a)), i),
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": lambda f, i: func.hessian(lambda *a: scalar(f(*a)), i),
    "jacfwd of jacfwd": lambda f, i: func.jacfwd(func.jacfwd(f, i), i),
    "jacrev of jacfwd": lambda f, i: func.jacrev(func.jacfwd(f, i), i),
    "jacrev of jacrev": lambda f, i: func.jacrev(func.jacrev(f, i), i),
    "functionalize": lambda f, i: func.functionalize(f),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_torch_func(op, transform, norms_spelled_out):
    if (op.name, transform) == ("binary loss, weighted", TRANSFORMS["jacfwd of jacfwd"]):
        # The twin raises an error here, so its second derivatives come from reverse mode.
        expected = TRANSFORMS["jacrev of jacrev"](op.twin, op.floats)(*op.args)
        torch.testing.assert_close(transform(op.ours, op.floats)(*op.args), expected)
        return
    op.agree(lambda function: transform(function, op.floats)(*op.args))


def test_jvp_of_one_argument(op):
    def tangent(function):
        x, *rest = op.args
        return func.jvp(lambda x: function(x, *rest), (x,), (torch.randn_like(x),))

    op.agree(tangent)


@pytest.mark.parametrize("which", ["inputs", "first", "last"])
def test_vmap(op, which):
    mapped = {"inputs": range(len(op.inputs)), "first": [0], "last": [len(op.args) - 1]}[which]
    dims = tuple(0 if i in mapped else None for i in range(len(op.args)))
    args = [
        torch.stack([arg, arg.flip(0)]).detach().requires_grad_(arg.requires_grad)
        if i in mapped
        else arg
        for i, arg in enumerate(op.args)
    ]

    def looped(function):
        def run(*args):
            picks = [[arg[n] if i in mapped else arg for i, arg in enumerate(args)] for n in (0, 1)]
            return tree_map(lambda *each: torch.stack(each), *[function(*pick) for pick in picks])

        return run

    ours, twin = func.vmap(op.ours, dims), looped(op.twin)
    torch.testing.assert_close(with_grads(ours, args), with_grads(twin, args))
    torch.testing.assert_close(func.jacfwd(ours)(*args), func.jacfwd(twin)(*args))
    ours, twin = (TRANSFORMS["grad"](f, op.floats) for f in (op.ours, op.twin))
    torch.testing.assert_close(func.vmap(ours, dims)(*args), looped(twin)(*args))


def test_one_tensor_in_two_places():
    x = torch.randn(4, dtype=torch.float64)
    hessians = [
        func.jacrev(func.grad(lambda a, f=f: f(a, x)))(x)
        for f in (torchnn.SquaredError(), torch.nn.MSELoss())
    ]
    torch.testing.assert_close(*hessians)


@pytest.mark.parametrize("how", ["reentrant", "not reentrant", "selective"])
def test_checkpoint(op, how):
    options = {"use_reentrant": how == "reentrant"}
    if how == "selective":
        options["context_fn"] = lambda: create_selective_checkpoint_contexts(
            [torch.ops.aten.addmm.default]
        )
    scalar(checkpoint(op.ours, *op.args, **options)).backward()
    torch.testing.assert_close([t.grad for t in op.leaves], list(with_grads(op.twin, op.args)[1]))


def test_saved_tensor_hooks(op):
    def pack(tensor):
        return tensor.detach().cpu().numpy().copy(), tensor.device

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda p: torch.from_numpy(p[0]).to(p[1])):
        op.agree(lambda function: with_grads(function, op.args))


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_anomaly_and_deterministic_modes(op, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    expected = with_grads(op.twin, op.args)
    torch.use_deterministic_algorithms(True)  # which also fills fresh tensors with NaN
    try:
        with torch.autograd.detect_anomaly():
            torch.testing.assert_close(with_grads(op.ours, op.args), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")  # nn.RMSNorm's
@pytest.mark.parametrize("autocast_dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("is_input_half", [False, True])
def test_autocast(op, autocast_dtype, is_input_half):
    op = Op(op.name, op.device, torch.float32)
    if is_input_half:
        op.args[0] = op.args[0].detach().to(autocast_dtype).requires_grad_()

    def step(function):
        with torch.autocast(op.device, autocast_dtype):
            output = function(*op.args)
        leaves = [arg for arg in op.args if arg.requires_grad]
        if op.name.startswith("categorical"):  # no twin: a loss under autocast is float32
            assert output.dtype is torch.float32 or function is op.twin
            output = output.float()
        return output, torch.autograd.grad(output.sum(), leaves)

    tolerance = 4 * torch.finfo(autocast_dtype).eps
    op.agree(step, rtol=tolerance, atol=tolerance)


def test_grad_scaler(plain_device, head_route):
    op = Op("head", plain_device, torch.float32)

    def train(module):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        scaler = torch.amp.GradScaler(plain_device, init_scale=2.0**20)  # overflows at first
        for _ in range(12):
            optimizer.zero_grad()
            with torch.autocast(plain_device, torch.float16):
                loss = module(*op.inputs)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale(), list(module.parameters())

    ours = train(op.module)
    assert ours[0] < 2**20
    torch.testing.assert_close(ours, train(op.twin_module), rtol=0, atol=2e-3)


def test_meta_and_fake_tensors(op):
    expected = with_grads(op.twin, op.args)

    def assert_alike(output, grads):
        for got, real in zip((output, *grads), (expected[0], *expected[1]), strict=True):
            assert (got.shape, got.dtype) == (real.shape, real.dtype)

    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert_alike(*with_grads(op.ours, [mode.from_tensor(arg) for arg in op.args]))
    op.module.to("meta")
    args = [arg.detach().to("meta").requires_grad_(arg.requires_grad) for arg in op.args]
    assert_alike(*with_grads(op.ours, args))


def test_under_a_default_device(op):
    expected = op.twin(*op.args)
    with torch.device("meta"):
        torch.testing.assert_close(op.ours(*op.args), expected)


def test_modules_copy_pickle_and_exchange_state(op):
    stream = io.BytesIO()
    torch.save(op.twin_module.state_dict(), stream)
    stream.seek(0)
    for module in copy.deepcopy(op.module), pickle.loads(pickle.dumps(op.module)):
        op.twin_module.load_state_dict(module.state_dict())
        module.load_state_dict(torch.load(io.BytesIO(stream.getvalue())))
        torch.testing.assert_close(module(*op.inputs), op.twin_module(*op.inputs))


@pytest.fixture
def attention_backends_restored():
    """Attention's twin sets flags of the whole process, which threads restore out of order."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        yield


@pytest.mark.usefixtures("attention_backends_restored")
def test_python_threads(op):
    batches = [op.new_inputs(3000 + i) for i in range(8)]

    def run(module):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda inputs: with_grads(module, inputs), batches))

    torch.testing.assert_close(run(op.module), run(op.twin_module))


class Tagged(torch.Tensor):
    pass


# Each looks like plain memory to a careless reader.
DISGUISES = {
    "negated view": lambda t: torch._neg_view(-t),
    "subclass": lambda t: t.as_subclass(Tagged),
}


@pytest.mark.parametrize("disguise", DISGUISES.values(), ids=DISGUISES)
def test_tensors_that_are_not_plain_memory(op, disguise):
    expected = op.twin(*op.args)
    upstream = torch.randn_like(expected)
    expected = expected, torch.autograd.grad(expected, op.leaves, upstream)
    for place in (*op.floats, "upstream"):
        args = [disguise(arg) if i == place else arg for i, arg in enumerate(op.args)]
        output = op.ours(*args)
        grads = torch.autograd.grad(
            output, op.leaves, disguise(upstream) if place == "upstream" else upstream
        )
        torch.testing.assert_close((output, grads), expected)


def test_zero_tensors(op):
    output = op.ours(*op.args)
    zero = torch._efficientzerotensor(output.shape, dtype=output.dtype, device=output.device)
    assert not any(grad.any() for grad in torch.autograd.grad(output, op.leaves, zero))
    x = torch._efficientzerotensor(op.args[0].shape, dtype=op.dtype, device=op.device)
    torch.testing.assert_close(
        op.ours(x, *op.args[1:]), op.twin(torch.zeros_like(op.args[0]), *op.args[1:])
    )


def test_a_subclass_that_wraps_tensors(op):
    x, *rest = (arg.detach() for arg in op.args)
    output = op.ours(TwoTensor(x, x / 2), *rest)
    torch.testing.assert_close((output.a, output.b), (op.twin(x, *rest), op.twin(x / 2, *rest)))


# The twins of the others refuse sparse input themselves.
@all_but(
    *("dense 3-d, no bias", "relu in place", "sigmoid", "tanh", "silu", "gelu", "gelu, tanh"),
    *("leaky relu", "sequential, gates on inputs", "sequential, options"),
)
def test_sparse_input(op):
    x, *rest = (arg.detach() for arg in op.args)
    if op.name in ("dense", "relu", "sequential"):
        torch.testing.assert_close(op.ours(x.to_sparse(), *rest).to_dense(), op.twin(x, *rest))
    else:
        with pytest.raises(TypeError, match="must be an ordinary strided tensor"):
            op.ours(x.to_sparse(), *rest)


def test_subclasses_leave_the_functions_alone(op):
    for name in set(torchnn.ops.__all__) - {"LossOptions"}:
        backward = staticmethod(lambda *_: pytest.fail("a subclass's backward ran"))
        type("Changed", (getattr(torchnn.ops, name),), {"backward": backward})
    op.agree(lambda function: with_grads(function, op.args))


def test_a_subclass_has_its_own_backward(plain_device):
    class StraightThrough(torchnn.ops.StepFunction):
        @staticmethod
        def backward(ctx, grad):
            return grad

    x = torch.randn(5, device=plain_device, requires_grad=True)
    for apply, slope in (StraightThrough.apply, 1.0), (torchnn.functional.step, 0.0):
        for function in apply, func.vmap(apply):
            assert torch.autograd.grad(function(x).sum(), x)[0].tolist() == [slope] * 5


def test_vmap_obeys_a_subclass_that_saves_tensors(plain_device):
    class Doubled(torchnn.ops.DenseFunction):
        @staticmethod
        def backward(ctx, grad):
            return tuple(2 * g for g in torchnn.ops.DenseFunction.backward(ctx, grad))

    args = [torch.randn(*s, device=plain_device, requires_grad=True) for s in [(4, 3), (2, 3), [2]]]
    got = with_grads(func.vmap(Doubled.apply, (0, None, None)), args)
    output, grads = with_grads(torch.nn.functional.linear, args)
    torch.testing.assert_close(got, (output, [2 * grad for grad in grads]))


def test_a_subclass_has_all_of_ctx_without_gradients():
    class Marking(torchnn.ops.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_forward(x)
            ctx.mark_non_differentiable(y := x + 1)
            return y

    with torch.no_grad():
        assert Marking.apply(torch.zeros(())) == 1


def test_no_upstream_gradient_gives_none(op):
    class Dropping(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    output = Dropping.apply(op.ours(*op.args)).sum()
    assert set(torch.autograd.grad(output, op.leaves, allow_unused=True)) == {None}


def test_saved_tensor_hooks_may_change_strides(op, norms_spelled_out):
    hooks = (lambda t: torch.stack([t.detach()] * 2, -1)), (lambda t: t[..., 0])
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        op.agree(lambda function: with_grads(function, op.args))


def test_expanded_weights(plain_device):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
    x, results = torch.randn(5, 3, device=plain_device), []
    for each in model.to(plain_device), as_ours(copy.deepcopy(model)):
        scalar(call_for_per_sample_grads(each)(x)).backward()
        results.append([parameter.grad_sample for parameter in each.parameters()])
    torch.testing.assert_close(*results)


@only(
    "dense", "sequential", "head", "squared", "absolute", "huber", "binary", "categorical", "loss"
)
def test_long_sums_are_as_accurate_as_the_twins(op):
    """The mean over equal rows is known exactly, and its rounding errors all go one way."""
    row = [tensor[:1].detach() for tensor in op.inputs]

    def mean(module, dtype, rows):
        inputs = [t.to(dtype) if t.is_floating_point() else t for t in row]
        loss = module.to(dtype)(*[t.expand(rows, *t.shape[1:]).contiguous() for t in inputs]).mean()
        parameters = list(module.parameters())
        return loss, *(torch.autograd.grad(loss, parameters) if parameters else ())

    ours, twin = (mean(module, torch.float32, 500_000) for module in (op.module, op.twin_module))
    for mine, theirs, exact in zip(ours, twin, mean(op.twin_module, torch.float64, 1)):
        if (mine - exact).norm() > 2 * (theirs - exact).norm():
            assert_near(mine, exact.detach())


@pytest.mark.parametrize("plain_device", ["cpu"])
def test_bits_do_not_depend_on_threads(op, monkeypatch):
    take_route(torchnn.build_info()["instruction_set"], monkeypatch)  # our products, not torch's
    op, results = Op(op.name, op.device, torch.float32), []
    inputs = op.new_inputs(50_000)
    upstream = torch.randn_like(op.module(*inputs))
    for threads in 1, 2, 3:
        torch.set_num_threads(threads)
        output = op.module(*inputs)
        leaves = [inputs[0], *op.module.parameters()]
        results.append((output, torch.autograd.grad(output, leaves, upstream)))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


class Interrupting(TorchFunctionMode):
    """Any mode, such as a default device, runs Python inside our calls, where Ctrl-C may land."""

    def __init__(self, calls_left):
        super().__init__()
        self.calls_left = calls_left

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.calls_left -= 1
        if self.calls_left == -1:
            raise KeyboardInterrupt
        return function(*args, **kwargs or {})


def test_no_interrupt_is_lost(op):
    op.module(*op.inputs)  # whatever is done only once
    with Interrupting(10**6) as counter:
        op.module(*op.inputs)
    for call in range(10**6 - counter.calls_left):
        with pytest.raises(KeyboardInterrupt), Interrupting(call):
            op.module(*op.inputs)


@only("dense", "sequential", "head")
def test_a_dispatch_mode_sees_only_the_gradients_asked_for(op):
    def flops(function, inputs):
        loss = function(*op.args).sum()
        with FlopCounterMode(display=False) as counter:
            loss.backward(inputs=inputs)
        return counter.get_total_flops()

    x = op.args[:1]
    if op.name.endswith("fused"):  # which has its gradients already, or computes the logits again
        assert flops(op.ours, x) <= 2 * flops(op.twin, x)
    else:
        assert flops(op.ours, x) <= flops(op.twin, x) < flops(op.twin, op.leaves)
