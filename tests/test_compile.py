"""Every op under torch.compile, torch.export and the other tracers."""

import pytest
import torch
from every_op import Op, as_ours, scalar, with_grads
from judge import needs_jit, python
from torch import func, nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import torchnn
import torchnn.functional as F

# Torch's compilers use parts of torch that it has deprecated.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def recording(targets):
    def compiler(graph, _):
        targets.append({str(node.target) for node in graph.graph.nodes})
        return make_boxed_func(graph)

    return aot_autograd(fw_compiler=compiler)


@pytest.mark.parametrize("dynamic", [False, True])
def test_fullgraph(op, dynamic):
    graphs = []
    compiled = torch.compile(op.module, fullgraph=True, dynamic=dynamic, backend=recording(graphs))
    for count in (7, 11, 13) if dynamic else (7,):
        results = []
        inputs = op.new_inputs(count)
        for module in compiled, op.twin_module:
            results.append(
                with_grads(lambda *_, m=module, x=inputs: m(*x), [*inputs, *module.parameters()])
            )
        torch.testing.assert_close(*results)
    assert len(graphs) == 2  # forward and backward, whatever the batch
    if op.name.startswith(("loss", "head")) or op.device == "cpu":
        assert any("torchnn" in target for target in graphs[0])


def test_inductor(plain_device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = torchnn.Sequential(
                torchnn.Dense(6, 20), torchnn.ReLU(), torchnn.Dense(20, 8)
            )
            self.head = torchnn.DenseCrossEntropy(8, 5, bias=True, softcap=3.0)

        def forward(self, x, y):
            hidden = F.sigmoid(self.body(x))
            loss, predicted = self.head(hidden, y, return_predictions=True)
            maps = F.softmax(hidden, 1).transpose(1, 2)
            return 3 * loss + F.softmax_cross_entropy(maps, y), predicted, F.accuracy(maps, y)

    model = Model().to(plain_device)
    compiled = torch.compile(model, fullgraph=True)
    for rows in 4, 9:
        x, y = (
            torch.randn(rows, 3, 6).to(plain_device),
            torch.randint(5, (rows, 3)).to(plain_device),
        )
        y[0, 0] = -100
        outputs = compiled(x, y), model(x, y)
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(
            *[torch.autograd.grad(o[0], model.parameters()) for o in outputs]
        )
    if plain_device == "cpu":
        with pytest.raises(IndexError, match="target -95 at index 0 is out of range"):
            compiled(x, y + 5)


@pytest.mark.parametrize(
    "loss",
    [
        F.softmax_cross_entropy,
        lambda x, y: F.dense_cross_entropy(x, torch.eye(5), y),
        lambda x, y: F.categorical_cross_entropy(x.sigmoid(), y),
    ],
    ids=["loss", "head", "categorical"],
)
class TestSizesOfLabels:
    @torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    def test_may_depend_on_data(self, loss):
        def masked(x, y):
            return loss(x[y != 0], y[y != 0])

        args = torch.randn(9, 5, requires_grad=True), torch.arange(9) % 5
        compiled = torch.compile(masked, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(with_grads(compiled, args), with_grads(masked, args))

    def test_are_still_checked(self, loss):
        with pytest.raises(ValueError, match=r"target must have shape \(9,\) for labels"):
            torch.compile(loss, backend="aot_eager")(torch.randn(9, 5), torch.arange(4))


def test_the_first_compiled_call_of_a_process():
    python(
        code="""
        import torch, torchnn
        def loss(x, y):
            return torchnn.functional.softmax_cross_entropy(torchnn.ops.ReLUFunction.apply(x), y)
        x, y = torch.randn(4, 3, requires_grad=True), torch.tensor([0, 1, 2, 0])
        compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
        torch.testing.assert_close(*[torch.autograd.grad(f(x, y), x) for f in (compiled, loss)])
        """
    )


def test_compiled_without_gradients_and_under_autocast(op):
    op = Op(op.name, op.device, torch.float32)
    compiled = torch.compile(op.module, fullgraph=True, backend="aot_eager")
    with torch.no_grad(), torch.autocast(op.device, torch.bfloat16):
        torch.testing.assert_close(
            compiled(*op.inputs), op.module(*op.inputs), rtol=0.02, atol=0.01
        )


@pytest.mark.slow
def test_compiled_per_sample_gradients(op):
    def loss(*inputs):
        return scalar(op.module(*inputs))

    per_sample = func.vmap(func.grad(loss))
    inputs = [torch.stack([t, t.flip(0)]).detach() for t in op.inputs]
    op.module.requires_grad_(False)
    compiled = torch.compile(per_sample, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(*inputs), per_sample(*inputs))


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "torchnn":
            self.seen.append((function, tree_map_only(torch.Tensor, torch.detach, args)))
        return function(*args, **(kwargs or {}))


def test_opcheck(op, monkeypatch):
    monkeypatch.setattr("torchnn.core.kernel.TRACING_TENSORS", (torch.Tensor,))
    with Calls() as calls:
        output = op.ours(*op.args)
        for _ in range(2):  # the head computes its gradients anew the second time
            grads = torch.autograd.grad(scalar(output), op.leaves, retain_graph=True)
    torch.testing.assert_close((output, grads), with_grads(op.twin, op.args))
    for function, args in dict(calls.seen).items():
        torch.library.opcheck(function, args)


@pytest.mark.parametrize("strict", [False, True])
def test_export(op, strict):
    inputs = tuple(t.detach() for t in op.new_inputs(7))
    batch = torch.export.Dim("batch")
    program = torch.export.export(
        op.module, inputs, dynamic_shapes=[{0: batch}] * len(inputs), strict=strict
    )
    assert "torchnn." not in " ".join(str(node.target) for node in program.graph.nodes)
    other, exported = op.new_inputs(9), program.module()
    torch.testing.assert_close(with_grads(exported, other), with_grads(op.twin_module, other))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda module, inputs: torch.fx.symbolic_trace(module),
        lambda module, inputs: make_fx(module)(*inputs),
        lambda module, inputs: make_fx(module, pre_dispatch=True)(*inputs),
        pytest.param(lambda module, inputs: torch.jit.trace(module, inputs), marks=needs_jit),
    ],
    ids=["symbolic_trace", "make_fx", "pre_dispatch", "jit.trace"],
)
def test_other_tracers(op, trace):
    traced, other = trace(op.module, tuple(op.inputs)), op.new_inputs()
    torch.testing.assert_close(traced(*other), op.twin_module(*other))


def test_flop_counter():
    twin = nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 3))
    counts = []
    for model in as_ours(twin), twin:
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(4, 5)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0


def test_onnx(tmp_path):
    import onnxruntime

    layers = nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 9), nn.Sigmoid(), nn.Linear(9, 3)
    model = as_ours(nn.Sequential(*layers, nn.Softmax(1))).eval()
    path, x = tmp_path / "classifier.onnx", torch.randn(11, 6)
    torch.onnx.export(model, (x[:4],), path, input_names=["x"], dynamic_shapes=[{0: "batch"}])
    [output] = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), model(x))
