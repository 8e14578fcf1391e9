"""Sigmoid.

y  = 1 / (1 + e⁻ˣ)
dx = g y (1 - y)
"""

import torch
from torch import Tensor

from torchnn.core.activation import Activation, activate
from torchnn.core.dtypes import widen
from torchnn.core.extension import _C
from torchnn.core.kernel import kernel, like_last


@kernel(cpu=_C.sigmoid, device=torch.sigmoid, shapes=like_last)
def sigmoid_forward(x: Tensor) -> Tensor:
    # In terms of e^-|x|, which cannot overflow.
    wide, is_positive = widen(x), x >= 0
    e = torch.where(is_positive, -wide, wide).exp()
    return (torch.where(is_positive, 1, e) / (1 + e)).to(x.dtype)


@kernel(cpu=_C.sigmoid_backward, device=torch.ops.aten.sigmoid_backward.default, shapes=like_last)
def sigmoid_backward(grad: Tensor, y: Tensor) -> Tensor:
    wide = widen(y)
    return (grad * ((1 - wide) * wide)).to(y.dtype)


class SigmoidFunction(Activation):
    name, backward_needs_input = "sigmoid", False
    forward_kernel, backward_kernel = sigmoid_forward, sigmoid_backward


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-input))`."""
    return activate(SigmoidFunction, torch.sigmoid, input)
