from typing import Any

import torch
from torch import Tensor

from torchnn.backends import choose, cpu, reference
from torchnn.dtypes import widen
from torchnn.internals import wanted_grads
from torchnn.ops.function import Function


def needs_of_layers(ctx: Any, values: Tensor, width: int) -> tuple[bool, ...]:
    """Which gradients to compute. Where the products are large, it pays to ask which will be used.

    `values` stand on one side of a layer that is `width` wide on the other.
    """
    count = values.numel()
    is_large = type(count) is int and count * width > 1 << 22
    return wanted_grads(ctx) if is_large else ctx.needs_input_grad


def _save_factors(ctx: Any, x: Tensor, weight: Tensor) -> None:
    ctx.set_materialize_grads(False)
    if needs := ctx.needs_input_grad:
        # Each is needed only for the other's gradient.
        ctx.save_for_backward(x if needs[1] else None, weight if needs[0] else None)


class DenseFunction(Function):
    """y = x Wᵀ + b, for x (..., inputs), W (outputs, inputs) and b (outputs,) or None.

    With g the gradient of y:  dx = g W,  dW = gᵀ x,  db = the sum of g's rows.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        _save_factors(ctx, x, weight)
        return choose(x, weight, bias).dense(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        needs = (
            ctx.needs_input_grad if weight is None else needs_of_layers(ctx, grad, weight.shape[1])
        )
        needs = (*needs, False)[:3]
        return tuple(choose(grad, x, weight).dense_backward(grad, x, weight, needs))

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, weight_dot: Tensor, bias_dot: Tensor | None = None) -> Tensor:
        x, weight = ctx.saved_tensors
        return reference.dense(x_dot, weight, None) + reference.dense(x, weight_dot, bias_dot)


class WideDenseFunction(Function):
    """Dense from plain half-precision rows on the CPU to float32, so logits are not rounded.

    Only our kernel mixes dtypes, so the product must be within its limit.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        _save_factors(ctx, x, weight)
        y = x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32)
        cpu.multiply(y, x, weight.t(), bias)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        backend = choose(grad, x, weight)
        if backend is not cpu:
            x, weight = (factor if factor is None else widen(factor) for factor in (x, weight))
        return tuple(backend.dense_backward(grad, x, weight, ctx.needs_input_grad))
