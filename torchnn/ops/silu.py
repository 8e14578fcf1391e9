"""SiLU, with s = sigmoid(x).

    y  = x s
    dx = g s (1 + x (1 - s))

y falls and then rises, so it does not tell x, and backward needs the input.
"""

import torch
from torch import Tensor

from torchnn.core import checks
from torchnn.core.activation import Activation, activate
from torchnn.core.dtypes import widen
from torchnn.core.extension import _C
from torchnn.core.kernel import kernel, like_last
from torchnn.ops.sigmoid import sigmoid_forward


@kernel(cpu=_C.silu, device=torch.nn.functional.silu, shapes=like_last)
def silu_forward(x: Tensor) -> Tensor:
    return (x * sigmoid_forward.formula(widen(x))).to(x.dtype)


@kernel(cpu=_C.silu_backward, device=torch.ops.aten.silu_backward.default, shapes=like_last)
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    # sigmoid(-x) is 1 - s without the cancellation.
    s, complement = sigmoid_forward.formula(widen(x)), sigmoid_forward.formula(-widen(x))
    return (grad * (s * (1 + x * complement))).to(x.dtype)


class SiLUFunction(Activation):
    name, backward_needs_input = "silu", True
    forward_kernel, backward_kernel = silu_forward, silu_backward


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`."""
    if not checks.are_alike(input) and not checks.is_irregular(input):
        checks.floating("input", input)
    if inplace:  # backward needs the old values
        return input.copy_(silu(input.clone()))
    return activate(SiLUFunction, torch.nn.functional.silu, input)
