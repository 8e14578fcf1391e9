"""Absolute error, for x and t of one shape and dtype. With d = x - t:

    loss = |d|
    dx   = sign(d) g        and dt = -dx

The twin saves only d, which leaves a user free to change x and t before backward. So this loss
has a Function of its own, which does the same.
"""

from typing import Any

import torch.nn.functional as T
from torch import Tensor

from torchnn.core.dtypes import widen
from torchnn.core.elementwise_loss import apply_loss, chained, like_input, like_loss, reduced
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.kernel import Grads, add, kernel


@kernel(
    cpu=_C.absolute_error,
    device=lambda x, t, reduction: T.l1_loss(widen(x), widen(t), reduction=reduction).to(x.dtype),
    shapes=like_loss,
)
def absolute_error_forward(x: Tensor, target: Tensor, reduction: str) -> Tensor:
    return reduced((widen(x) - target).abs(), reduction, x)


@kernel(cpu=_C.absolute_error_backward, shapes=like_input)
def absolute_error_backward(grad: Tensor, d: Tensor, reduction: str) -> Tensor:
    return chained(grad, widen(d).sign(), reduction, d)


class AbsoluteErrorFunction(Function):
    returns_intermediates = True

    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, reduction: str = "mean") -> tuple[Tensor, ...]:
        loss = absolute_error_forward(x, target, reduction)
        if True not in ctx.needs_input_grad:
            return (loss,)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(d := x - target)
        ctx.reduction = reduction
        return loss, d

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, d_grad: Tensor | None = None) -> Grads:
        [d] = ctx.saved_tensors
        if grad is not None:
            d_grad = add(d_grad, absolute_error_backward(grad, d, ctx.reduction))
        return d_grad, -d_grad if d_grad is not None and ctx.needs_input_grad[1] else None, None

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, target_dot: Tensor, *_: None) -> tuple[Tensor, Tensor]:
        [d], d_dot = ctx.saved_tensors, widen(x_dot) - target_dot
        return reduced(d.sign() * d_dot, ctx.reduction, d), d_dot.to(d.dtype)


def absolute_error(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`abs(input - target)`, reduced. The shapes must be equal."""
    return apply_loss(AbsoluteErrorFunction, input, target, reduction)
