"""GELU, with P the normal distribution function.

    y  = x P(x)
    dx = g (P(x) + x P'(x))

The tanh form takes P(x) = (1 + tanh u) / 2 = sigmoid(2u), with u = √(2/π) (x + 0.044715 x³).
"""

from functools import partial
from math import pi, sqrt

import torch
import torch.nn.functional as T
from torch import Tensor

from torchnn.core import checks
from torchnn.core.activation import Activation, activate
from torchnn.core.dtypes import widen
from torchnn.core.extension import _C
from torchnn.core.kernel import kernel, like_last
from torchnn.ops.sigmoid import sigmoid_forward

_torch_backward = torch.ops.aten.gelu_backward.default


def _distribution(x: Tensor) -> Tensor:
    return torch.erfc(x * -sqrt(0.5)) / 2  # 1 + erf would cancel in the negative tail


@kernel(cpu=_C.gelu, device=T.gelu, shapes=like_last)
def gelu_forward(x: Tensor) -> Tensor:
    return (x * _distribution(widen(x))).to(x.dtype)


@kernel(cpu=_C.gelu_backward, device=_torch_backward, shapes=like_last)
def gelu_backward(grad: Tensor, x: Tensor) -> Tensor:
    wide = widen(x)
    density = torch.exp(wide * wide / -2) / sqrt(2 * pi)
    return (grad * (_distribution(wide) + wide * density)).to(x.dtype)


class GELUFunction(Activation):
    name, backward_needs_input = "gelu", True
    forward_kernel, backward_kernel = gelu_forward, gelu_backward


# 2u = x (_LINEAR + _CUBIC x²)
_LINEAR = 2 * sqrt(2 / pi)
_CUBIC = 0.044715 * _LINEAR


@kernel(cpu=_C.gelu_tanh, device=partial(T.gelu, approximate="tanh"), shapes=like_last)
def gelu_tanh_forward(x: Tensor) -> Tensor:
    wide = widen(x)
    return (wide * sigmoid_forward.formula(wide * (_LINEAR + _CUBIC * wide * wide))).to(x.dtype)


@kernel(
    cpu=_C.gelu_tanh_backward, device=partial(_torch_backward, approximate="tanh"), shapes=like_last
)
def gelu_tanh_backward(grad: Tensor, x: Tensor) -> Tensor:
    wide = widen(x)
    cubic = _CUBIC * wide * wide
    twice_u = wide * (_LINEAR + cubic)
    s, complement = sigmoid_forward.formula(twice_u), sigmoid_forward.formula(-twice_u)
    return (grad * (s + wide * s * complement * (_LINEAR + 3 * cubic))).to(x.dtype)


class GELUTanhFunction(Activation):
    name, backward_needs_input = "gelu_tanh", True
    forward_kernel, backward_kernel = gelu_tanh_forward, gelu_tanh_backward


_FORMS: dict[str, type[Activation]] = {"none": GELUFunction, "tanh": GELUTanhFunction}


def checked_form(approximate: str) -> type[Activation]:
    try:
        return _FORMS[approximate]
    except (KeyError, TypeError):
        raise ValueError(f"approximate must be 'none' or 'tanh', got {approximate!r}") from None


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution function of it, or the "tanh" form of that."""
    function = checked_form(approximate)
    if checks.are_alike(input):
        return function.apply_directly(input)
    if not checks.is_irregular(input):
        checks.floating("input", input)
    return activate(function, lambda x: T.gelu(x, approximate=approximate), input)
