"""Squared error, for x and t of one shape and dtype.

loss = (x - t)²
dx   = 2 (x - t) g        and dt is the same with x and t exchanged
"""

from typing import Any

import torch
from torch import Tensor

from torchnn.core import checks
from torchnn.core.autocast import autocast_dtype, cast
from torchnn.core.dtypes import widen
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.kernel import Grads, kernel
from torchnn.core.options import check_reduction
from torchnn.core.run import run
from torchnn.core.targets import reduce


@kernel(
    cpu=_C.squared_error,
    shapes=lambda x, _, reduction: torch.empty_like(x) if reduction == "none" else x.new_empty(()),
)
def squared_error_forward(x: Tensor, target: Tensor, reduction: str) -> Tensor:
    return reduce((widen(x) - target).square(), reduction, x.numel()).to(x.dtype)


@kernel(cpu=_C.squared_error_backward, shapes=lambda grad, x, *_: torch.empty_like(x))
def squared_error_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: str) -> Tensor:
    grad = widen(grad) / x.numel() if reduction == "mean" else widen(grad)
    return (2 * (widen(x) - target) * grad).to(x.dtype)


class SquaredErrorFunction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, target)
        ctx.reduction = reduction
        return squared_error_forward(x, target, reduction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        (x, target), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            squared_error_backward(grad, x, target, ctx.reduction) if needs[0] else None,
            squared_error_backward(grad, target, x, ctx.reduction) if needs[1] else None,
            None,
        )

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, target_dot: Tensor, *_: None) -> Tensor:
        x, target = ctx.saved_tensors
        terms = 2 * (widen(x) - target) * (widen(x_dot) - target_dot)
        return reduce(terms, ctx.reduction, x.numel()).to(x.dtype)


def squared_error(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`(input - target) ** 2`, reduced. The shapes must be equal."""
    check_reduction(reduction)
    if checks.are_alike(input, target) and (input.itemsize > 2 or not autocast_dtype(input)):
        return SquaredErrorFunction.apply_directly(input, target, reduction)
    checks.real("input", input)
    checks.beside("target", target, input)
    if input.shape != target.shape:
        raise ValueError(
            f"target must have input's shape {tuple(input.shape)}, got {tuple(target.shape)}"
        )
    dtype = torch.promote_types(input.dtype, target.dtype)
    input, target = input.to(dtype), target.to(dtype)
    checks.floating("input", input)
    if autocast_dtype(input):
        input, target = cast(input, torch.float32), cast(target, torch.float32)
    return run(SquaredErrorFunction, input, target, reduction)
