from typing import Any

from torch import Tensor

from torchnn.backends import choose
from torchnn.backends.loss_formula import reduce
from torchnn.dtypes import widen
from torchnn.ops.function import Function


class SquaredErrorFunction(Function):
    """loss = (x - t)², for x and t of one shape and dtype.

    dx = 2 (x - t) g, and dt is the same with x and t exchanged.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, target)
        ctx.reduction = reduction
        return choose(x, target).squared_error(x, target, reduction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, target = ctx.saved_tensors
        backward = choose(grad, x, target).squared_error_backward
        return (
            backward(grad, x, target, ctx.reduction) if ctx.needs_input_grad[0] else None,
            backward(grad, target, x, ctx.reduction) if ctx.needs_input_grad[1] else None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, target_dot: Tensor, *_: None) -> Tensor:
        x, target = ctx.saved_tensors
        terms = 2 * (widen(x) - target) * (widen(x_dot) - target_dot)
        return reduce(terms, ctx.reduction, x.numel()).to(x.dtype)
