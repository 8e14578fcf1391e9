"""Foreign modules are recognised by what they compute, and anything else is left alone."""

import copy
import gc
import pickle
import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from adoption import assert_near, is_ours, unchanged
from families import perturbed
from routes import limit_products
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GPT2Config, LlamaConfig
from transformers.activations import ACT2FN
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm
from transformers.models.nemotron.modeling_nemotron import NemotronLayerNorm1P
from transformers.models.olmo.modeling_olmo import OlmoLayerNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm
from transformers.pytorch_utils import Conv1D

import torchnn
from torchnn.core.product import ANY_PRODUCT

pytestmark = pytest.mark.usefixtures("always_pays")

WIDTH = 12


def llama_mlp(**options):
    return LlamaMLP(
        LlamaConfig(hidden_size=WIDTH, intermediate_size=20, num_attention_heads=1, **options)
    )


def gpt2_mlp(dropout=0.0):
    return GPT2MLP(20, GPT2Config(n_embd=WIDTH, resid_pdrop=dropout))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift, self.gain = (nn.Parameter(torch.randn(WIDTH)) for _ in range(2))

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return self.gain * centred / (centred.square().mean(-1, True) + 0.01).sqrt() + self.shift


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(WIDTH, 20), nn.Linear(WIDTH, 20), nn.Linear(20, WIDTH)

    def forward(self, x):
        return self.c(self.a(x) * F.relu(self.b(x)))


class OneLayerGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.last = nn.Linear(WIDTH, 40), nn.Linear(20, WIDTH)

    def forward(self, x):
        value, gate = torch.chunk(self.both(x), 2, dim=-1)
        return F.dropout(self.last(value * F.gelu(gate, approximate="tanh")), 0.0, self.training)


BLOCKS = {
    "Conv1D": lambda: Conv1D(5, WIDTH),
    "square Conv1D": lambda: Conv1D(WIDTH, WIDTH),
    "FalconLinear": lambda: FalconLinear(WIDTH, WIDTH),
    "LlamaRMSNorm": lambda: LlamaRMSNorm(WIDTH, 0.1),
    "GemmaRMSNorm": lambda: GemmaRMSNorm(WIDTH),
    "T5LayerNorm": lambda: T5LayerNorm(WIDTH),
    "CohereLayerNorm": lambda: CohereLayerNorm(WIDTH),
    "OlmoLayerNorm": lambda: OlmoLayerNorm(WIDTH),
    "NemotronLayerNorm1P": lambda: NemotronLayerNorm1P(WIDTH),
    "own norm": Norm,
    **{
        name: lambda name=name: ACT2FN[name]
        for name in ("gelu", "gelu_new", "gelu_fast", "gelu_python", "gelu_pytorch_tanh", "silu")
    },
    "LlamaMLP": llama_mlp,
    "LlamaMLP with biases": lambda: llama_mlp(mlp_bias=True, hidden_act="gelu_new"),
    "GPT2MLP": gpt2_mlp,
    "own MLP": MLP,
    "one layer for both factors": OneLayerGate,
}
every_block = pytest.mark.parametrize("make", BLOCKS.values(), ids=BLOCKS)


def trained(module, x):
    output = module(x)
    output.backward(torch.randn(output.shape))
    return output, {name: t.grad for name, t in [("x", x), *module.named_parameters()]}


def sample(*shape, scale=1.0, dtype=torch.float32):
    return (scale * torch.randn(*(shape or (2, 3)), WIDTH)).to(dtype).requires_grad_()


def assert_as_stock(make, program, tolerance=1e-5):
    """Returns what the converted module gave."""
    results = []
    for convert in unchanged, torchnn.convert:
        torch.manual_seed(0)
        results.append(program(convert(perturbed(make()))))
    assert_near(results[1], results[0], tolerance)
    return results[1]


@every_block
@pytest.mark.parametrize("shape", [(5,), (1, 1), (2, 3), (2, 3, 4)], ids=str)
def test_ours_runs_and_is_right(make, shape):
    output, _ = assert_as_stock(make, lambda module: trained(module, sample(*shape)))
    assert is_ours(output)


@every_block
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "dtypes", ["float32 bfloat16", "bfloat16 bfloat16", "bfloat16 float32", "float32 float32"]
)
def test_half_precision_gives_the_modules_own_dtypes(make, dtypes, autocast):
    weights, input = (getattr(torch, name) for name in dtypes.split())

    def program(module):
        x = sample(dtype=input)
        try:
            with torch.autocast("cpu", enabled=autocast):
                output = module.to(weights)(x)
        except RuntimeError:  # the module refuses this mix, before and after
            return []
        return output, torch.autograd.grad(output, [x, *module.parameters()], output.detach().cos())

    assert_as_stock(make, program, 0.03)


@every_block
def test_float64_loses_no_digits(make):
    assert_as_stock(make, lambda m: trained(m.double(), sample(dtype=torch.float64)), 1e-12)


@every_block
def test_a_gradient_penalty(make):
    def program(module):
        output = module(x := sample())
        [slope] = torch.autograd.grad(output.sin().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return {name: t.grad for name, t in [("x", x), *module.named_parameters()]}

    assert_as_stock(make, program, 1e-4)


@every_block
@pytest.mark.parametrize("how", ["checkpoint", "reentrant", "compile", "vmap", "strided", "empty"])
def test_other_ways_to_call(make, how):
    def program(module):
        torch.compiler.reset()
        call = {
            "checkpoint": lambda x: checkpoint(module, x, use_reentrant=False),
            "reentrant": lambda x: checkpoint(module, x, use_reentrant=True),
            "compile": lambda x: torch.compile(module, backend="eager", fullgraph=True)(x),
            "vmap": torch.vmap(module),
            "strided": lambda x: module(x[0, ::2]),
            "empty": lambda x: module(x[:0]),
        }[how]
        (output := call(x := sample())).sin().sum().backward()
        return output, x.grad

    assert_as_stock(make, program)


@pytest.mark.parametrize("name", ["CohereLayerNorm", "gelu_python"])
def test_an_input_that_the_module_does_not_save_may_change(name):
    def program(module):
        hidden = (x := sample()) * 1
        hidden += module(hidden)
        return torch.autograd.grad(hidden.sin().sum(), x)

    assert_as_stock(BLOCKS[name], program)


@every_block
def test_copies_revert_and_lifetime(make, request):
    module, x = perturbed(make()), sample()
    expected, before, seed = module(x), set(vars(module)), torch.get_rng_state()
    assert "not converted yet" in torchnn.explain(module)
    torchnn.convert(module)
    assert "left" not in torchnn.explain(module)
    for each in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert is_ours(each(x))
        assert_near(each(x), expected)
    assert_near(copy.copy(module)(x), expected)
    assert torch.equal(torch.get_rng_state(), seed)
    assert all(parameter.grad is None for parameter in module.parameters())
    assert not is_ours(torchnn.revert(module)(x)) and set(vars(module)) == before

    gc.disable()
    request.addfinalizer(gc.enable)
    forward = torchnn.convert(copy.deepcopy(module)).forward
    assert_near(forward(x), expected)
    weights = [weakref.ref(each) for each in forward.__self__.module().parameters()]
    del forward
    assert not any(weight() is not None for weight in weights)


@pytest.mark.parametrize("make", [llama_mlp, gpt2_mlp], ids=["gated", "two layers"])
def test_an_mlp_saves_at_most_half_of_its_hidden_values(make):
    def saved(module):
        sizes = {}

        def pack(tensor):
            if tensor.numel() == 7 * 20:
                sizes[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            output = module(sample(7))
        return sum(sizes.values()), output

    (stock, _), (ours, output) = saved(make()), saved(torchnn.convert(make()))
    assert 0 < ours <= stock / 2 and output.grad_fn.name() == "FeedForwardFunctionBackward"


def test_an_mlps_dropout_is_kept():
    mlp, x = torchnn.convert(gpt2_mlp(0.5)), sample(50)
    output, expected = mlp(x), mlp.eval()(x)
    assert 0.4 < (output == 0).float().mean() < 0.6
    assert_near(output, 2 * expected * (output != 0))


def test_small_calls_run_the_modules_own_forward(monkeypatch):
    monkeypatch.setattr("torchnn.adopt.rules.ALWAYS_PAYS", False)
    for limit, rows, is_fused in [
        (ANY_PRODUCT, 2730, False),
        (ANY_PRODUCT, 2731, True),
        (0, 2731, False),
        (0, 30_000, True),
    ]:
        limit_products(limit)
        node = torchnn.convert(llama_mlp())(sample(rows)).grad_fn
        assert (node.name() == "FeedForwardFunctionBackward") == is_fused
    limit_products(ANY_PRODUCT)
    layer = torchnn.convert(Conv1D(1024, WIDTH))
    assert is_ours(layer(sample(64))) and not is_ours(layer(sample(8)))


# ---- What is changed after `convert`.


def negate(module, args, output):
    return -output


CHANGES = {
    "eps": ("LlamaRMSNorm", lambda m: setattr(m, "variance_epsilon", 3.0)),
    "weight's shape": (
        "LlamaRMSNorm",
        lambda m: setattr(m, "weight", nn.Parameter(torch.randn(3, WIDTH))),
    ),
    "function": ("gelu", lambda m: setattr(m, "act", torch.relu)),
    "activation": ("LlamaMLP", lambda m: setattr(m, "act_fn", nn.Tanh())),
    "unknown activation": ("LlamaMLP", lambda m: setattr(m, "act_fn", nn.Softplus())),
    "layer": ("LlamaMLP", lambda m: setattr(m, "up_proj", nn.Sequential(m.up_proj, nn.Tanh()))),
    "broadcast gate": ("LlamaMLP", lambda m: setattr(m, "up_proj", nn.Linear(WIDTH, 1))),
    "broadcast activation": ("LlamaMLP", lambda m: setattr(m, "gate_proj", nn.Linear(WIDTH, 1))),
    "hook on a layer": ("LlamaMLP", lambda m: m.up_proj.register_forward_hook(negate)),
    "hook on the activation": ("GPT2MLP", lambda m: m.act.register_forward_hook(negate)),
    "hook on an idle dropout": ("GPT2MLP", lambda m: m.dropout.register_forward_hook(negate)),
    "forward": ("GPT2MLP", lambda m: setattr(m.act, "forward", torch.sin)),
    "parametrization": ("LlamaMLP", lambda m: nn.utils.parametrizations.weight_norm(m.up_proj)),
}


@pytest.mark.parametrize(("name", "change"), CHANGES.values(), ids=CHANGES)
def test_later_changes_are_obeyed(name, change):
    def program(module):
        module(sample())
        change(module)
        return trained(module, sample())

    assert_as_stock(BLOCKS[name], program)


@pytest.mark.parametrize("method", ["forward", "_norm"])
def test_a_class_that_is_patched_later_is_obeyed(method, monkeypatch):
    norm, x = torchnn.convert(GemmaRMSNorm(WIDTH)), sample()
    assert is_ours(norm(x))
    monkeypatch.setattr(GemmaRMSNorm, method, lambda self, x: x.sin())
    assert_near(norm(x), x.sin())


# ---- Near misses.


def rms(x):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


def hidden(self, x):
    return F.silu(self.a(x)) * self.b(x)


def keeping(self, x):
    self.last = x
    return self.c(hidden(self, x))


def counting(self, x):
    self.calls += 1
    return rms(x) * self.gain


def listing(self, x):
    self.seen.append(x)
    return F.gelu(x)


SEEN = []


def listing_outside(self, x):
    SEEN.append(x)
    return F.gelu(x)


def listing_by_helper(self, x):
    return listing_outside(self, x)


def foreign(base, forward, **attributes):
    module = type("Foreign", (base,), {"forward": forward})()
    vars(module).update(attributes)
    if base is Norm:
        del module.shift
    return module


def frozen_gate(self, x):
    with torch.no_grad():
        gate = F.silu(self.a(x))
    return self.c(gate * self.b(x))


def without_autocast(self, x):
    with torch.autocast("cpu", enabled=False):
        return self.c(hidden(self, x))


def dropping_in_place(self, x):
    self.extra(h := hidden(self, x))
    return self.c(h)


def with_child(forward, child):
    module = foreign(MLP, forward)
    module.extra = child
    return module


class ClippedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view(x.shape)

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-10, 10)


class Listing(nn.Module):
    seen, factor = SEEN, 1.0
    count = property(lambda self: len(SEEN))
    note = staticmethod(lambda x: SEEN.append(x) or x)
    forward = listing_outside


class Inheriting(Listing):
    def forward(self, x):
        return super().forward(x)


NEAR_MISSES = {
    "MLP with a frozen gate": lambda: foreign(MLP, frozen_gate),
    "MLP without autocast": lambda: foreign(MLP, without_autocast),
    "MLP by chance": lambda: foreign(
        MLP, lambda m, x: x if torch.rand(()) < 1e-6 else m.c(hidden(m, x))
    ),
    "MLP that drops in place": lambda: with_child(dropping_in_place, nn.Dropout(inplace=True)),
    "MLP by a child's class": lambda: with_child(
        lambda m, x: x if isinstance(m.extra, nn.LayerNorm) else m.c(hidden(m, x)), nn.LayerNorm(1)
    ),
    "MLP by a child's attribute": lambda: foreign(
        MLP, lambda m, x: x if hasattr(m.c, "weight") else m.c(hidden(m, x))
    ),
    "optional mask": lambda: foreign(
        nn.Module, lambda m, x: x * m.on if torch.is_tensor(m.on) else F.gelu(x), on=torch.ones(1)
    ),
    "clipped gradient": lambda: foreign(nn.Module, lambda m, x: ClippedGradient.apply(F.gelu(x))),
    "other without a gradient": lambda: foreign(
        nn.Module, lambda m, x: F.gelu(x) if torch.is_grad_enabled() else x
    ),
    "property's list": lambda: foreign(Listing, lambda m, x: F.gelu(x) * (1 + m.count)),
    "static method's list": lambda: foreign(Listing, lambda m, x: F.gelu(m.note(x))),
    "class's list": lambda: foreign(Listing, lambda m, x: type(m).seen.append(x) or F.gelu(x)),
    "base's list": Inheriting,
    "another class's setting": lambda: foreign(nn.Module, lambda m, x: F.gelu(x) * Listing.factor),
    "clipped GELU": lambda: ACT2FN["gelu_10"],
    "quick GELU": lambda: ACT2FN["quick_gelu"],
    "far clamp": lambda: foreign(nn.Module, lambda m, x: F.silu(x).clamp(max=1e6)),
    "another gradient": lambda: foreign(nn.Module, lambda m, x: x + (F.gelu(x) - x).detach()),
    "in place": lambda: foreign(nn.Module, lambda m, x: F.silu(x, inplace=True)),
    "noise": lambda: foreign(nn.Module, lambda m, x: F.gelu(x) + 1e-9 * torch.randn_like(x)),
    "chance": lambda: foreign(nn.Module, lambda m, x: F.gelu(x) if random.random() > 1e-6 else x),
    "list": lambda: foreign(nn.Module, listing, seen=[]),
    "global list": lambda: foreign(nn.Module, listing_outside),
    "helper's list": lambda: foreign(nn.Module, listing_by_helper),
    "attribute's list": lambda: foreign(nn.Module, lambda m, x: m.f(m, x), f=listing_outside),
    "eps outside": lambda: foreign(
        Norm, lambda m, x: m.gain * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6)
    ),
    "unbiased": lambda: foreign(
        Norm, lambda m, x: m.gain * (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt()
    ),
    "groups": lambda: foreign(
        Norm, lambda m, x: m.gain * rms(x.view(-1, WIDTH // 2)).view(x.shape)
    ),
    "branch on values": lambda: foreign(Norm, lambda m, x: m.gain * rms(x) if x.max() < 1e9 else x),
    "count": lambda: foreign(Norm, counting, calls=0),
    "configuration": lambda: foreign(
        Norm, lambda m, x: m.gain * rms(x) * m.config["scale"], config={"scale": 1.0}
    ),
    "clamped MLP": lambda: foreign(MLP, lambda m, x: m.c(hidden(m, x).clamp(max=1e6))),
    "residual MLP": lambda: foreign(MLP, lambda m, x: x + m.c(hidden(m, x))),
    "scaled MLP": lambda: foreign(MLP, lambda m, x: m.c(hidden(m, x)) * 1.000001),
    "MLP by size": lambda: foreign(MLP, lambda m, x: m.c(hidden(m, x)) if len(x) < 99 else x),
    "MLP with dropout inside": lambda: foreign(MLP, lambda m, x: m.c(F.dropout(hidden(m, x)))),
    "MLP on half": lambda: foreign(MLP, lambda m, x: m.c(F.silu(m.a(x).chunk(2, -1)[0]))),
    "MLP that keeps": lambda: foreign(MLP, keeping),
}


@pytest.mark.parametrize("make", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses_are_left_alone_and_untouched(make):
    module = make()
    before = repr(vars(module)), torch.get_rng_state().tolist(), random.getstate()
    explanation = torchnn.explain(torchnn.convert(module))
    assert "forward" not in vars(module)
    assert "left: " in next(row for row in explanation.splitlines() if type(module).__name__ in row)
    assert (repr(vars(module)), torch.get_rng_state().tolist(), random.getstate()) == before
    assert not SEEN


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.gain * rms(x) * (1 + m.training),
        lambda m, x: m.gain * rms(x) * (1 + (x.ndim == 2)),
        lambda m, x: m.gain * rms(x) * (1 + (x.shape[0] == 1)),
        lambda m, x, scale=1: m.gain * rms(x) * scale,
    ],
    ids=["mode", "rank", "single row", "option"],
)
def test_each_kind_of_call_is_probed(forward):
    def program(module):
        results = [module(sample()), module.train()(sample(1))]
        return *results, *[module(sample(), 2) for _ in forward.__defaults__ or ()]

    assert is_ours(assert_as_stock(lambda: foreign(Norm, forward).eval(), program)[0])


def test_a_setting_of_a_later_mixin_is_obeyed():
    mixin = type("Mixin", (), {"factor": 1.0})
    kind = type("Mixed", (nn.Module, mixin), {"forward": lambda m, x: F.gelu(x) * m.factor})
    module, x = torchnn.convert(kind()), sample()
    assert is_ours(module(x))
    mixin.factor = 2.0
    assert_near(module(x), 2 * F.gelu(x))


def test_an_eps_that_depends_on_the_dtype():
    def forward(m, x):
        eps = 1e-5 if x.dtype == torch.float32 else 1e-3
        return m.gain * x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()

    def program(module):
        return module.bfloat16()(sample(scale=0.02, dtype=torch.bfloat16))

    assert_as_stock(lambda: foreign(Norm, forward), program, 0.03)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(8, WIDTH))

    def forward(self, x):
        return F.linear(x.float(), self.weight.float())


@pytest.mark.parametrize(
    "make",
    [Router, lambda: foreign(Norm, lambda m, x: m.gain.float() * rms(x.float()))],
    ids=["router", "norm"],
)
def test_a_float32_result_of_half_precision_is_not_rounded(make):
    assert_as_stock(make, lambda module: module.bfloat16()(sample(dtype=torch.bfloat16)))


def test_a_half_precision_input_that_a_norm_widens_may_change():
    def program(module):
        hidden = (x := sample(dtype=torch.bfloat16)) * 1
        hidden += module(hidden)
        return torch.autograd.grad(hidden.sin().sum(), x)

    assert_as_stock(BLOCKS["OlmoLayerNorm"], program, 0.03)
