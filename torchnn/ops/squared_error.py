"""Squared error, for x and t of one shape and dtype.

loss = (x - t)²
dx   = 2 (x - t) g        and dt is the same with x and t exchanged
"""

from torch import Tensor

from torchnn.core.dtypes import widen
from torchnn.core.elementwise_loss import (
    ElementwiseLoss,
    apply_loss,
    chained,
    like_input,
    like_loss,
    reduced,
)
from torchnn.core.extension import _C
from torchnn.core.kernel import kernel


@kernel(cpu=_C.squared_error, shapes=like_loss)
def squared_error_forward(x: Tensor, target: Tensor, reduction: str) -> Tensor:
    return reduced((widen(x) - target).square(), reduction, x)


@kernel(cpu=_C.squared_error_backward, shapes=like_input)
def squared_error_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: str) -> Tensor:
    return chained(grad, 2 * (widen(x) - target), reduction, x)


class SquaredErrorFunction(ElementwiseLoss):
    forward_kernel, backward_kernel = squared_error_forward, squared_error_backward


def squared_error(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`(input - target) ** 2`, reduced. The shapes must be equal."""
    return apply_loss(SquaredErrorFunction, input, target, reduction)
