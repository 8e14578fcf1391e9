"""Tanh.

y  = (eˣ - e⁻ˣ) / (eˣ + e⁻ˣ)
dx = g (1 - y²)
"""

import torch
from torch import Tensor

from torchnn.core.activation import Activation, activate
from torchnn.core.dtypes import widen
from torchnn.core.extension import _C
from torchnn.core.kernel import kernel, like_last


@kernel(cpu=_C.tanh, shapes=like_last)
def tanh_forward(x: Tensor) -> Tensor:
    return x.tanh()


@kernel(cpu=_C.tanh_backward, device=torch.ops.aten.tanh_backward.default, shapes=like_last)
def tanh_backward(grad: Tensor, y: Tensor) -> Tensor:
    return (grad * (1 - widen(y).square())).to(y.dtype)


class TanhFunction(Activation):
    name, backward_needs_input = "tanh", False
    forward_kernel, backward_kernel = tanh_forward, tanh_backward


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return activate(TanhFunction, torch.tanh, input)
