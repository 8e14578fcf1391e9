"""The tests that every norm gets. A test file subclasses `NormTests`."""

from functools import partial

import judge
import pytest
import torch
import torch.nn.functional as T
from cases import Case
from every_op import as_ours, trained
from hypothesis import given
from hypothesis import strategies as st
from judge import FLOATS, LAYOUTS, check, leaf, restrided
from torch import nn

import torchnn
from torchnn.core.activation import ACTIVATIONS
from torchnn.norms import describe

dtypes = pytest.mark.parametrize("dtype", FLOATS, ids=str)
NAMES = [f"{name}:0.2" if name == "leaky_relu" else name for name in ACTIVATIONS]


class NormTests:
    """`ours` and `twin` take x (rows, features) and then `vectors` parameters."""

    vectors = 2

    def args(self, *shape, dtype=torch.float32, device="cpu", of_vectors=None):
        vectors = [(shape[1], of_vectors or dtype)] * self.vectors
        return [
            leaf(*shape, dtype=dtype, device=device),
            *[leaf(size, dtype=kind, device=device) for size, kind in vectors],
        ]

    def check(self, *args, **options):
        check(self.ours, self.twin, *args, **options)

    @dtypes
    def test_values(self, device, dtype):
        for shape in (7, 5), (33, 48), (300, 131), (6, 4500):
            self.check(*self.args(*shape, dtype=dtype, device=device))

    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
    def test_float32_parameters_beside_half_precision(self, device, dtype):
        self.check(*self.args(40, 19, dtype=dtype, device=device, of_vectors=torch.float32))

    def test_missing_and_frozen_parameters(self, device):
        x, *vectors = self.args(40, 19, device=device)
        for i in range(self.vectors):
            self.check(x, *vectors[:i], None, *vectors[i + 1 :])
        self.check(x, *[None] * self.vectors)
        self.check(x.detach(), *vectors)

    @pytest.mark.parametrize("layout", LAYOUTS[1:-1])
    def test_layouts(self, instruction_set, layout):
        args = [restrided(arg, layout) for arg in self.args(70, 37)]
        self.check(*args, upstream=restrided(torch.randn(70, 37), layout))

    @pytest.mark.parametrize("shape", [(0, 3), (3, 1)])
    def test_degenerate_shapes(self, device, shape, monkeypatch):
        monkeypatch.setattr(T, "layer_norm", judge.layer_norm)  # whose cancellation is measurable
        self.check(*self.args(*shape, dtype=torch.float64, device=device), cancels=True)

    @pytest.mark.parametrize("shape", [(50, 40), (5000, 9), (9, 5000)])
    def test_a_large_mean_costs_no_digits(self, instruction_set, shape):
        x, *vectors = self.args(*shape)
        self.check((x.detach() + 1e4).requires_grad_(), *vectors)

    @pytest.mark.parametrize("shape", [(300_000, 4), (4, 300_000)])
    def test_long_sums(self, shape):
        x, *vectors = self.args(*shape)
        self.check((x.detach() + 3).requires_grad_(), *vectors, upstream=x.detach().exp())

    @pytest.mark.parametrize("junk", [torch.nan, torch.inf])
    def test_junk_stays_in_its_row_or_channel(self, instruction_set, junk):
        x, *vectors = self.args(9, 11)
        x.detach()[2, 3] = junk
        with torch.no_grad():
            torch.testing.assert_close(
                self.ours(x, *vectors), self.twin(x, *vectors), equal_nan=True
            )

    @pytest.mark.parametrize("junk", [torch.nan, 1e30])
    @pytest.mark.parametrize("shape", [(70, 3), (70, 37), (5, 4099)], ids=str)
    def test_ragged_rows_take_in_nothing_beside_them(self, instruction_set, shape, junk):
        (x, *vectors), upstream = self.args(*shape), torch.randn(shape)

        def results(value):
            inside, grad = (T.pad(t, (3, 2), value=value)[:, 3:-2] for t in (x, upstream))
            y = self.ours(inside, *vectors)
            return y, *torch.autograd.grad(y, [x, *vectors], grad)

        torch.testing.assert_close(results(junk), results(0), rtol=0, atol=0)

    def test_random_cases(self):
        @given(st.data())
        def test(data):
            case = Case(data)
            rows, features = (size + 3 for size in case.shape()[:2])
            vectors = [case.pick([None, case.tensor(features)]) for _ in range(self.vectors)]
            x = case.tensor(rows, features)
            if x.stride(0):  # equal rows leave BatchNorm only its rounding errors
                self.check(x, *vectors, cancels=True)

        test()

    def check_fused(self, module, activation, x):
        weight, bias, running, norm = describe(module, x)

        class Fused(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, *_):
                y, ctx.statistics = norm.forward(x, weight, bias, running, activation)
                return y

            @staticmethod
            def backward(ctx, grad):
                needs = (*ctx.needs_input_grad, False)[:3]
                return norm.backward(grad, x, weight, bias, ctx.statistics, activation, needs)

        check(Fused.apply, partial(activated, module, activation), x, *module.parameters())

    @pytest.mark.parametrize("activation", NAMES)
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
    def test_with_an_activation(self, device, activation, dtype):
        if device != "cpu":
            pytest.skip("only the CPU fuses")
        for training in True, False:
            module = trained(self.module(21, 1e-5)).train(training)
            self.check_fused(module, activation, leaf(90, 21, dtype=dtype))

    @pytest.mark.parametrize("activation", NAMES)
    def test_tangents_with_an_activation(self, activation):
        module = trained(self.module(5)).double().eval()
        tensors = torch.randn(4, 5).double(), *[p.detach() for p in module.parameters()]
        dots = tuple(map(torch.randn_like, tensors))
        weight, bias, running, norm = describe(module, tensors[0])
        _, statistics = norm.forward(tensors[0], weight, bias, running, activation)
        torch.testing.assert_close(
            norm.jvp((*dots, None)[:3], tensors[0], weight, bias, statistics, activation),
            torch.func.jvp(partial(activated, module, activation), tensors, dots)[1],
        )

    def test_convert_takes_large_inputs(self):
        module = torchnn.convert(self.module(512))
        assert "Function" in module(torch.randn(1024, 512)).grad_fn.name()
        with pytest.raises(RuntimeError):  # the twin's own
            module(torch.randn(1024, 513))

    def test_bad_input(self):
        x, weight = self.args(4, 5)[:2]
        for error, words, args in [
            (TypeError, "input must be a Tensor", ([1.0], weight)),
            (TypeError, "input must be float32", (x.long(), weight)),
            (ValueError, r"weight must have shape \(5,\), got \(4,\)", (x, weight[1:])),
            (ValueError, "weight is on meta", (x, weight.to("meta"))),
            (TypeError, "weight .*int64", (x, weight.long())),
        ]:
            module = as_ours(self.module(5))
            del module.weight
            module.weight = args[1]
            with pytest.raises(error, match=words):
                module(args[0])


def activated(module: nn.Module, activation, x, *parameters):
    state = {name: b.double() if b.dim() else b.clone() for name, b in module.named_buffers()}
    state |= dict(zip(dict(module.named_parameters()), parameters))
    z = torch.func.functional_call(module, state, (x,))
    return ACTIVATIONS[activation].forward_kernel.formula(z)
