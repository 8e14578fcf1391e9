"""Tools that read, wrap or record a model give the same after `convert`."""

import io
from functools import partial

import pytest
import torch
from adoption import assert_same, mlp, trained
from judge import leaf, needs_jit
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torchnn

# The tools warn about themselves and about each other.
pytestmark = [pytest.mark.usefixtures("either_route"), pytest.mark.filterwarnings("ignore")]


def count(model, package):
    return sum(package in type(module).__module__ for module in model.modules())


@pytest.mark.parametrize("how", ["dynamic", "static", "aware", "fx"])
@pytest.mark.parametrize("is_converted_first", [True, False])
def test_torch_quantization(how, is_converted_first):
    ao = pytest.importorskip("torch.ao.quantization")
    engine = torch.backends.quantized.engine

    def quantize(model, x):
        if how == "dynamic":
            return ao.quantize_dynamic(model)
        if how == "aware":
            model.qconfig = ao.get_default_qat_qconfig(engine)
            return ao.prepare_qat(model)
        if how == "fx":
            fx = pytest.importorskip("torch.ao.quantization.quantize_fx")
            observed = fx.prepare_fx(model.eval(), ao.get_default_qconfig_mapping(engine), (x,))
            observed(x)
            return fx.convert_fx(observed)
        model.qconfig = ao.get_default_qconfig(engine)
        observed = ao.prepare(model.eval())
        observed(x)
        return ao.convert(observed)

    def program(convert):
        model, x = nn.Sequential(ao.QuantStub(), *mlp(), ao.DeQuantStub()), torch.randn(6, 4)
        model = quantize(convert(model), x) if is_converted_first else convert(quantize(model, x))
        return model(x), count(model, "torch.ao.nn")

    assert assert_same(program)[1] >= 3


@pytest.mark.parametrize("is_converted_first", [True, False])
def test_torchao(is_converted_first):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def program(convert):
        model = convert(mlp()) if is_converted_first else mlp()
        quantize_(model, Int8WeightOnlyConfig())
        assert "torchao" in type(model[0].weight).__module__
        return (model if is_converted_first else convert(model))(torch.randn(6, 4))

    assert_same(program)


@pytest.mark.parametrize("method", ["DeepLift", "GuidedBackprop", "LRP", "IntegratedGradients"])
def test_captum(method):
    from captum import attr

    def program(convert):
        model = convert(mlp()[:3] if method == "LRP" else mlp())  # which has no rule for Sigmoid
        return getattr(attr, method)(model).attribute(leaf(6, 4, scale=3), target=1)

    assert assert_same(program).any()


@pytest.mark.parametrize("mode", ["hooks", "functorch", "ew"])
def test_opacus(mode):
    from opacus import PrivacyEngine

    def program(convert):
        model, criterion = convert(mlp()), convert(nn.CrossEntropyLoss())
        data = torch.utils.data.TensorDataset(torch.randn(12, 4), torch.randint(3, (12,)))
        model, optimizer, loader = PrivacyEngine().make_private(
            module=model,
            optimizer=torch.optim.SGD(model.parameters(), 1.0),
            data_loader=torch.utils.data.DataLoader(data, 6),
            noise_multiplier=0.1,
            max_grad_norm=0.1,
            poisson_sampling=False,
            grad_sample_mode=mode,
        )
        for x, labels in loader:
            optimizer.zero_grad()
            criterion(model(x), labels).backward()
            optimizer.step()
        return [(parameter, parameter.grad_sample) for parameter in model.parameters()]

    assert_same(program)


@pytest.mark.parametrize("when", ["before", "after", "before and after"])
def test_peft(when):
    from peft import LoraConfig, get_peft_model

    def program(convert):
        config = LoraConfig(
            r=2, target_modules=["0", "2"], modules_to_save=["4"], init_lora_weights=False
        )
        model = get_peft_model(convert(mlp()) if "before" in when else mlp(), config)
        model, x = convert(model) if "after" in when else model, torch.randn(6, 4)
        output, grads = trained(model, x)
        assert sum(grad is not None for grad in grads) == 6
        with model.disable_adapter():
            plain = model(x)
        return output, grads, plain, model.merge_and_unload()(x)

    assert_same(program)


@pytest.mark.parametrize("when", ["before", "after"])
def test_accelerate_hooks(when):
    from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

    class Doubling(ModelHook):
        def post_forward(self, module, output):
            return 2 * output

    def program(convert):
        model, x = convert(mlp()) if when == "before" else mlp(), leaf(6, 4)
        for module in model, model[1], model[2]:
            add_hook_to_module(module, Doubling())
        hooked = trained(convert(model), x), torchnn.revert(model)(x), convert(model)(x)
        remove_hook_from_module(model, recurse=True)
        return hooked, model(x), convert(model)(x), torchnn.revert(model)(x)

    assert_same(program)


def test_accelerate_offloading():
    from accelerate import cpu_offload

    assert_same(lambda convert: cpu_offload(convert(mlp()), torch.device("cpu"))(leaf(6, 4)))


@pytest.mark.parametrize("when", ["before", "after"])
def test_accelerate_mixed_precision(request, when):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    request.addfinalizer(partial(AcceleratorState._reset_state, reset_partial_state=True))
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")

    def program(convert):
        model, x = convert(mlp()) if when == "before" else mlp(), leaf(6, 4)
        expected = model(x)
        model = convert(accelerator.prepare(model))
        output = model(x)
        assert torch.equal(output, output.bfloat16().float())
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        torch.testing.assert_close(model(x), expected)
        return output

    assert_same(program, rtol=0.02, atol=0.005)


def test_flop_counter():
    def program(convert):
        model, criterion = convert(mlp()), convert(nn.CrossEntropyLoss())
        with FlopCounterMode(display=False) as counter:
            criterion(model(torch.randn(6, 4)), torch.randint(3, (6,))).backward()
        return counter.get_flop_counts()

    assert "Sequential.2" in assert_same(program)


def classifier():
    return nn.Sequential(mlp(), nn.Softmax(-1))


def reloaded(script):
    torch.jit.save(script, stream := io.BytesIO())
    return torch.jit.load(io.BytesIO(stream.getvalue()))


def exported(model, x, strict):
    program = torch.export.export(
        model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=strict
    )
    assert "torchnn." not in " ".join(str(node.target) for node in program.graph.nodes)
    return program.module()


def symbolic_trace(model, x):
    traced = torch.fx.symbolic_trace(model)
    assert "torchnn" not in traced.code
    return traced


def compiled(model, x):
    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend="aot_eager")


RECORDERS = [
    pytest.param(lambda m, x: reloaded(torch.jit.script(m)), id="script", marks=needs_jit),
    pytest.param(lambda m, x: reloaded(torch.jit.trace(m, x)), id="trace", marks=needs_jit),
    pytest.param(partial(exported, strict=False), id="export"),
    pytest.param(partial(exported, strict=True), id="strict export"),
    symbolic_trace,
    compiled,
]


@pytest.mark.parametrize("make", [classifier, lambda: nn.Linear(4, 3)], ids=["network", "layer"])
@pytest.mark.parametrize("record", RECORDERS)
def test_tracers_and_compilers(record, make):
    assert_same(lambda convert: trained(record(convert(make()), torch.randn(6, 4)), leaf(9, 4)))


@needs_jit
def test_a_traced_softmax_keeps_its_negative_dim():
    def program(convert):
        return torch.jit.trace(convert(nn.Softmax(-1)), torch.randn(2, 3))(torch.randn(2, 3, 4))

    assert_same(program)


@needs_jit
def test_a_torchscript_child():
    def program(convert):
        model = nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.Linear(4, 4)), nn.ReLU())
        return trained(convert(model), leaf(6, 4))

    assert_same(program)


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_sizes_that_depend_on_data_still_compile_whole(either_route):
    def program(convert):
        model = convert(nn.ModuleList([nn.Linear(4, 3), nn.Sigmoid(), nn.CrossEntropyLoss()]))

        def loss(x, y):
            return model[2](model[1](model[0](x[y > 0])), y[y > 0])

        torch.compiler.reset()
        compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
        result = compiled(torch.randn(9, 4), torch.arange(9) % 3)
        return result, torch.autograd.grad(result, model.parameters())

    assert_same(program)
