"""Recognises a foreign Dense layer, norm or activation by its values and gradients.

Only smooth operations are allowed, so a module that agrees on random samples has no clamp or
branch that would make it differ on other values.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import permutations, product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnn.adopt.probe import OPAQUE, Description, Operations, Unrecognised, agree, call_stand_in
from torchnn.core.activation import ACTIVATIONS
from torchnn.core.dtypes import COMPUTE_DTYPE

Parameters = dict[str, Tensor]

# A probe holds a random weight and two gradients of it, which must not exhaust the memory.
MOST_PROBED_ELEMENTS = 1 << 25


class DenseForm(NamedTuple):
    weight: str
    bias: str | None
    is_transposed: bool  # the weight is stored as (inputs, outputs)

    def formula(self, x: Tensor, parameters: Parameters) -> Tensor:
        weight = parameters[self.weight]
        bias = parameters[self.bias] if self.bias else None
        return F.linear(x, weight.t() if self.is_transposed else weight, bias)


class NormForm(NamedTuple):
    kind: str  # "rms" or "layer"
    eps: float
    weight: str | None
    bias: str | None
    adds_one: bool  # it scales by 1 + weight
    is_one_op: bool  # the module calls PyTorch's kernel for it

    def formula(self, x: Tensor, parameters: Parameters) -> Tensor:
        normalize = F.rms_norm if self.kind == "rms" else F.layer_norm
        x = normalize(x, x.shape[-1:], eps=self.eps)
        x = x * (parameters[self.weight] + self.adds_one) if self.weight else x
        return x + parameters[self.bias] if self.bias else x


class ActivationForm(NamedTuple):
    name: str
    is_one_op: bool  # the module calls PyTorch's kernel for it

    def formula(self, x: Tensor, parameters: Parameters) -> Tensor:
        return ACTIVATIONS[self.name].forward_kernel.formula(x)


LayerForm = DenseForm | NormForm | ActivationForm


class Call(NamedTuple):
    """What a finding depends on beside the module's description."""

    shape: tuple[int, ...]  # of the input
    dtype: torch.dtype
    autocast: torch.dtype | None
    # Each parameter's name, and its shape and dtype unless it is None.
    parameters: tuple[tuple[str, tuple[torch.Size, torch.dtype] | None], ...]
    buffers: tuple[str, ...]


_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "true_divide", "pow", "square", "neg"}
_OPERATIONS: dict[type, set[str]] = {
    DenseForm: {"addmm", "matmul", "linear", "add", "t", "T", "transpose"},
    NormForm: _ARITHMETIC
    | {"mean", "sum", "var", "sqrt", "rsqrt", "reciprocal", "rdiv", "layer_norm", "rms_norm"},
    ActivationForm: _ARITHMETIC | {"tanh", "sigmoid", "erf", "gelu", "silu"},
}
# From where eps outweighs a norm's variance to where an activation is saturated.
_SCALES = {DenseForm: [1.0], NormForm: [1e-6, 1e-3, 1.0, 1e3], ActivationForm: [0.1, 1.0, 4.0, 1e2]}


class _Probe:
    def __init__(self, description: Description, call: Call) -> None:
        self.description, self.call = description, call
        self.shapes = {name: spec[0] for name, spec in call.parameters if spec}
        self.dtype = COMPUTE_DTYPE[call.dtype]
        self.generator = torch.Generator().manual_seed(0)

    def random(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=self.dtype, device="cpu")

    def run(self, form: type, x: Tensor, parameters: Parameters) -> tuple[Tensor, list[str]]:
        """The module's output, and the operations that gave it."""
        absent = {name: None for name, spec in self.call.parameters if not spec}
        members = absent | parameters, dict.fromkeys(self.call.buffers, OPAQUE)
        with Operations(_OPERATIONS[form]) as operations:
            return call_stand_in(self.description, members, x), operations.names

    def dense_forms(self) -> Iterator[LayerForm]:
        weight, *bias = sorted(self.shapes, key=lambda name: -len(self.shapes[name]))
        # Most modules with a matrix are refused here, before a large one has been allocated.
        blanks = {name: self.random(()).expand(shape) for name, shape in self.shapes.items()}
        self.run(DenseForm, self.random(self.call.shape), blanks)
        for is_transposed in False, True:
            if self.shapes[weight][not is_transposed] == self.call.shape[-1]:
                yield DenseForm(weight, bias[0] if bias else None, is_transposed)

    def norm_forms(self) -> Iterator[LayerForm]:
        # This input has mean 0 and a variance far below eps. With weight 1 and bias 0 the output
        # is x / √eps, or twice that if the scale is 1 + weight.
        tiny, width = 2.0**-60, self.call.shape[-1]
        x = torch.zeros(self.call.shape, dtype=self.dtype, device="cpu")
        x[..., 0], x[..., 1] = tiny, -tiny
        names: list[str | None] = [*self.shapes, None, None]
        for weight, bias in permutations(names[:2]) if len(self.shapes) == 2 else [names[:2]]:
            parameters = {name: x.new_full((width,), name == weight) for name in self.shapes}
            y, operations = self.run(NormForm, x, parameters)
            if not (gain := y.flatten()[0].item() / tiny) > 0:
                continue
            for kind, adds_one in product(["rms", "layer"], [False, True] if weight else [False]):
                eps = ((1 + adds_one) / gain) ** 2
                yield NormForm(kind, eps, weight, bias, adds_one, "layer_norm" in operations)

    def activation_forms(self) -> Iterator[LayerForm]:
        operations = self.run(ActivationForm, self.random(self.call.shape), {})[1]
        for name in "gelu", "gelu_tanh", "silu":
            yield ActivationForm(name, len(operations) == 1)

    def candidates(self) -> list[Callable[[], Iterator[LayerForm]]]:
        if not self.shapes:
            return [self.activation_forms, self.norm_forms]
        is_norm = all(shape == self.call.shape[-1:] for shape in self.shapes.values())
        return [self.norm_forms if is_norm else self.dense_forms]

    def computes(self, form: LayerForm) -> bool:
        parameters = {name: self.random(shape) for name, shape in self.shapes.items()}
        tolerance = 50 * torch.finfo(self.dtype).eps
        for scale in _SCALES[type(form)]:
            x = scale * self.random(self.call.shape)
            leaves = [tensor.requires_grad_() for tensor in (x, *parameters.values())]
            got, expected = self.run(type(form), x, parameters)[0], form.formula(x, parameters)
            if not (
                got.is_contiguous() and agree(got, expected, leaves, tolerance, self.generator)
            ):
                return False
        return True

    def result_dtype(self, form: LayerForm) -> torch.dtype:
        """Modules differ in where they round, and so in what mixed dtypes give. Some also change
        their formula with the dtype, as by another eps, or under `no_grad`.
        """
        call = self.call
        parameters = {name: self.random(s[0]).to(s[1]) for name, s in call.parameters if s}
        wide = {name: each.to(self.dtype) for name, each in parameters.items()}
        dtypes = call.dtype, call.autocast or call.dtype, *(p.dtype for p in parameters.values())
        eps = max(torch.finfo(dtype).eps for dtype in dtypes)
        tolerance = eps * (4 if eps > 1e-4 else 50)
        autocast = torch.autocast("cpu", call.autocast, enabled=call.autocast is not None)
        for scale, has_grad in product(_SCALES[type(form)], [False, True]):
            x = (scale * self.random(call.shape)).to(call.dtype)
            with autocast, torch.set_grad_enabled(has_grad):
                got = self.run(type(form), x, parameters)[0]
            expected = form.formula(x.to(self.dtype), wide)
            if not (got - expected).norm() <= tolerance * expected.norm():
                raise Unrecognised
        return got.dtype


@lru_cache(1024)
def recognise_layer(description: Description, call: Call) -> tuple[LayerForm, torch.dtype] | None:
    """What the module computes in such a call, and the dtype of its result."""
    if any(spec and spec[0].numel() > MOST_PROBED_ELEMENTS for _, spec in call.parameters):
        return None
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        probe = _Probe(description, call)
        for forms in probe.candidates():
            with suppress(Exception):  # a foreign forward may fail in any way
                for form in filter(probe.computes, forms()):
                    return form, probe.result_dtype(form)
    return None
