"""What the losses with one term for each element share: their checks, reduction and Function."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchnn.core import checks
from torchnn.core.autocast import autocast_dtype, cast
from torchnn.core.dtypes import widen
from torchnn.core.function import Function
from torchnn.core.kernel import Grads, Kernel
from torchnn.core.options import check_reduction
from torchnn.core.run import run
from torchnn.core.targets import reduce


def reduced(terms: Tensor, reduction: str, x: Tensor) -> Tensor:
    """The loss, in x's dtype."""
    return reduce(terms, reduction, x.numel()).to(x.dtype)


def chained(grad: Tensor, slopes: Tensor, reduction: str, x: Tensor) -> Tensor:
    """The gradient, in x's dtype, from each term's derivative."""
    grad = widen(grad) / x.numel() if reduction == "mean" else widen(grad)
    return (slopes * grad).to(x.dtype)


def like_loss(x: Tensor, target: Tensor, reduction: str, *_: object) -> Tensor:
    return torch.empty_like(x) if reduction == "none" else x.new_empty(())


def like_input(grad: Tensor, x: Tensor, *_: object) -> Tensor:
    return torch.empty_like(x)


class ElementwiseLoss(Function):
    """Takes x, a target of its shape and dtype, the reduction, and then weights or numbers.

    A subclass sets the kernels, which take the same; those of backward take the gradient first.
    """

    forward_kernel: ClassVar[Kernel[..., Tensor]]
    backward_kernel: ClassVar[Kernel[..., Tensor]]
    # A loss that is symmetric in x and the target needs none.
    target_kernel: ClassVar[Kernel[..., Tensor] | None] = None
    takes_weights: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "forward_kernel" in vars(cls):
            for method in _methods(cls):
                setattr(cls, method.__name__, staticmethod(method))
        super().__init_subclass__()


def _methods(loss: type[ElementwiseLoss]) -> list[Callable[..., object]]:
    def by_target(grad: Tensor, x: Tensor, target: Tensor, *options: object) -> Tensor:
        if loss.target_kernel is None:
            return loss.backward_kernel(grad, target, x, *options)
        return loss.target_kernel(grad, x, target, *options)

    def forward(
        ctx: Any, x: Tensor, target: Tensor, reduction: str = "mean", *more: object
    ) -> Tensor:
        weights, ctx.numbers = (more, ()) if loss.takes_weights else ((), more)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, target, *weights)
        ctx.reduction = reduction
        return loss.forward_kernel(x, target, reduction, *more)

    def backward(ctx: Any, grad: Tensor) -> Grads:
        (x, target, *weights), needs = ctx.saved_tensors, ctx.needs_input_grad
        args = grad, x, target, ctx.reduction, *weights, *ctx.numbers
        return (
            loss.backward_kernel(*args) if needs[0] else None,
            by_target(*args) if needs[1] else None,
            *[None] * (len(needs) - 2),
        )

    def jvp(ctx: Any, x_dot: Tensor, target_dot: Tensor, *_: object) -> Tensor:
        x, target, *weights = ctx.saved_tensors
        x_slope, target_slope = (
            slope(widen(dot), widen(x), widen(target), "none", *weights, *ctx.numbers)
            for slope, dot in ((loss.backward_kernel, x_dot), (by_target, target_dot))
        )
        terms = x_slope + target_slope
        return reduced(terms, ctx.reduction, x)

    return [forward, backward, jvp]


def checked_pair(input: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """A user's input and target, in the dtype that they promote to, or that autocast wants."""
    checks.real("input", input)
    checks.beside("target", target, input)
    checks.same_shape(input, target)
    dtype = torch.promote_types(input.dtype, target.dtype)
    input, target = input.to(dtype), target.to(dtype)
    checks.floating("input", input)
    if autocast_dtype(input):
        return cast(input, torch.float32), cast(target, torch.float32)
    return input, target


def apply_loss(
    function: type[Function], input: Tensor, target: Tensor, reduction: str, *more: object
) -> Tensor:
    """Checks a user's first three arguments, and applies the Function."""
    check_reduction(reduction)
    if checks.are_alike(input, target) and (input.itemsize > 2 or not autocast_dtype(input)):
        return function.apply_directly(input, target, reduction, *more)
    return run(function, *checked_pair(input, target), reduction, *more)
