"""Dense, for x (..., inputs), W (outputs, inputs) and b (outputs,) or None.

y  = x Wᵀ + b
dx = g W
dW = gᵀ x
db = the sum of g's rows
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnn.core import checks
from torchnn.core.checks import as_rows
from torchnn.core.dtypes import widen
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.internals import is_recording_for_export, is_watched, wanted_grads
from torchnn.core.kernel import Grads, kernel
from torchnn.core.multiply import multiply
from torchnn.core.run import run
from torchnn.core.zero_rows import has_zero_rows, without_zero_rows

# Asking autograd which gradients it will use takes as long as a product of this many multiply-adds.
WORTH_ASKING = 1 << 22


def empty_output(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def empty_grads(
    grad: Tensor, x: Tensor, weight: Tensor, needs: Sequence[bool], *_: object
) -> Grads:
    return (
        grad.new_empty(*grad.shape[:-1], weight.shape[1]) if needs[0] else None,
        grad.new_empty(grad.shape[-1], x.shape[-1]) if needs[1] else None,
        grad.new_empty(grad.shape[-1]) if needs[2] else None,
    )


def _forward_in_torch(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = empty_output(x, weight)
    multiply.formula(as_rows(y), as_rows(x), weight.t(), bias)
    return y


@kernel(cpu=_C.dense, device=_forward_in_torch, shapes=empty_output)
def dense_forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return x @ weight.t()
    y = torch.addmm(bias, as_rows(x), weight.t())  # one step, so half precision is rounded once
    # A Function's output could not be changed in place if it were a view.
    return y if x.ndim == 2 else y.reshape(*x.shape[:-1], weight.shape[0]).clone()


@kernel(cpu=_C.dense_backward, shapes=empty_grads)
def dense_backward(
    grad: Tensor, x: Tensor | None, weight: Tensor | None, needs: Sequence[bool]
) -> Grads:
    """The gradients that `needs` asks for. `x` and `weight` may be None where none reads them."""
    return (
        grad @ weight.to(grad.dtype) if weight is not None and needs[0] else None,
        as_rows(grad).t() @ as_rows(x).to(grad.dtype) if x is not None and needs[1] else None,
        as_rows(grad).sum(0) if needs[2] else None,
    )


@kernel(cpu=lambda *args: _C.dense_backward(*args, True))
def wide_dense_backward(
    grad: Tensor, x: Tensor | None, weight: Tensor | None, needs: Sequence[bool]
) -> Grads:
    """The same, with a half-precision weight's gradient in float32. Our kernel never rounds it."""
    grad_x, grad_weight, grad_bias = dense_backward.formula(grad, x, weight, needs)
    return grad_x, None if grad_weight is None else widen(grad_weight), grad_bias


def dense_jvp(
    x: Tensor, weight: Tensor, x_dot: Tensor, weight_dot: Tensor, bias_dot: Tensor | None
) -> Tensor:
    return dense_forward(x_dot, weight, None) + dense_forward(x, weight_dot, bias_dot)


def needed_grads(ctx: Any, multiply_adds: int) -> tuple[bool, ...]:
    """Which gradients to compute. `grad(y, x)`, for one, has no use for those of the weights."""
    # A dispatch mode would see even a small product that PyTorch leaves out.
    asks = is_watched() or multiply_adds > WORTH_ASKING
    return wanted_grads(ctx) if asks else ctx.needs_input_grad


def _save_factors(ctx: Any, x: Tensor, weight: Tensor) -> None:
    """Each is needed only for the other's gradient."""
    needs = ctx.needs_input_grad
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None)


def backward_by(compute: Callable[..., Grads], ctx: Any, grad: Tensor) -> Grads:
    """A Dense layer's backward pass, with `compute` for `dense_backward`."""
    x, weight = ctx.saved_tensors
    factor = x if weight is None else weight
    one_product = 0 if factor is None else grad.numel() * factor.shape[-1]
    needs = (*needed_grads(ctx, one_product), False)[:3]
    if not has_zero_rows(grad):
        return tuple(compute(grad, x, weight, needs))
    work = one_product * (needs[0] + needs[1])
    return tuple(
        without_zero_rows(lambda g, rows: compute(g, *rows, weight, needs), grad, [x], work)
    )


class DenseFunction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        _save_factors(ctx, x, weight)
        return dense_forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return backward_by(dense_backward, ctx, grad)

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, weight_dot: Tensor, bias_dot: Tensor | None = None) -> Tensor:
        x, weight = ctx.saved_tensors
        return dense_jvp(x, weight, x_dot, weight_dot, bias_dot)


class AutocastDenseFunction(Function):
    """Dense by the cast of a float32 weight. Its edge leads past the cast to the weight itself, so
    dW is written once in float32, and not rounded first and then copied.

    The cast comes in a tuple, and so gets no edge. It is saved with its own history, through which
    a second derivative finds the weight. `compute` is `wide_dense_backward`, or built on it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cast: tuple[Tensor],
        compute: Callable[..., Grads],
    ) -> Tensor:
        ctx.compute = compute
        return DenseFunction.forward(ctx, x, *cast, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return *backward_by(ctx.compute, ctx, grad), None, None


def may_pass_cast(weight: Tensor | None, cast: Tensor | None) -> bool:
    """Whether autocast has made `cast` of a trainable float32 weight that our kernels can serve."""
    if weight is None or cast is None or weight.dtype is not torch.float32 or cast.itemsize != 2:
        return False
    return checks.are_plain(weight) and checks.is_tracked(cast)


class WideDenseFunction(DenseFunction):
    """From plain half-precision rows on the CPU to float32, so that logits are not rounded."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        _save_factors(ctx, x, weight)
        y = x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32)
        return multiply.direct(y, x, weight.t(), bias)


def foldable(x: Tensor) -> Tensor:
    """x, copied if its leading dimensions may not merge into rows.

    PyTorch saves such a copy too, and so lets the original be changed before backward.
    """
    return x if x.ndim <= 2 else x.contiguous()


def dense(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`: (..., inputs), (outputs, inputs), (outputs,) to (..., outputs)."""
    if checks.are_layers(input, weight, bias):
        return DenseFunction.apply_directly(foldable(input), weight, bias)
    # A recorded `linear` takes input of any rank, where the formula would fix this call's.
    if checks.has_own_linear(input) or checks.has_own_linear(weight) or is_recording_for_export():
        return torch.nn.functional.linear(input, weight, bias)
    return checked_dense(weight, *checks.layers(input, weight, bias))


def checked_dense(given: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Takes the `given` weight, and what `checks.layers` has made of it and the other operands."""
    if may_pass_cast(given, weight) and checks.are_plain(x, bias):
        args = foldable(x), given, bias, (weight,), wide_dense_backward
        return AutocastDenseFunction.apply_directly(*args)
    return run(DenseFunction, foldable(x), weight, bias)
