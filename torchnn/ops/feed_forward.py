"""A transformer's feed-forward block as one node: two Dense layers, or three with a gate.

    z = x Wᵀ + b        u = x Uᵀ + c        h = f(z) u        y = h Vᵀ + d

    dh = g V        dz = dh u f'(z)        du = dh f(z)        dx = dz W + du U

Without a gate, u is 1. Separate layers would save z, u, f(z) and h. This saves z and u, and
backward computes the other two again, which takes no matrix product.

`parameters` holds the weight and bias of the last layer, then of z's, then of u's if there is one.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchnn.core.activation import ACTIVATIONS
from torchnn.core.function import Function
from torchnn.core.internals import is_watched, release_saved_tensors, wanted_grads
from torchnn.core.kernel import Grads, add
from torchnn.core.zero_rows import has_zero_rows, without_zero_rows
from torchnn.ops.dense import dense_backward, dense_forward, wide_dense_backward
from torchnn.ops.transposed_dense import transposed_dense_backward, wide_transposed_dense_backward


def _times(temporary: Tensor, factor: Tensor) -> Tensor:
    """The product, in the temporary's memory unless autograd or a transform may still need that."""
    is_needed = torch.is_grad_enabled() or is_watched()
    return temporary * factor if is_needed else temporary.mul_(factor)


class FeedForwardFunction(Function):
    returns_intermediates = True

    @staticmethod
    def forward(ctx: Any, activation: str, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        weights, biases, needs = parameters[::2], parameters[1::2], ctx.needs_input_grad
        z, *gate = [dense_forward(x, *layer) for layer in zip(weights[1:], biases[1:])]
        h = ACTIVATIONS[activation].forward_kernel(z)
        y = dense_forward(_times(h, *gate) if gate else h, weights[0], biases[0])
        # As in separate layers, each factor is saved only for the other's gradient.
        ctx.save_for_backward(
            x if any(needs[4::2]) else None,
            weights[0] if needs[1] or any(needs[4:]) else None,
            *[weight if needs[1] else None for weight in weights[1:]],
            z,
            *gate,
        )
        ctx.set_materialize_grads(False)
        ctx.activation = activation
        ctx.backwards = [
            dense_backward if weight.is_contiguous() else transposed_dense_backward
            for weight in weights
        ]
        return y, z, *gate

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *second_grads: Tensor | None) -> Grads:
        """Only a second derivative brings `second_grads`, which are those of z and u."""
        count, needs = len(ctx.backwards), wanted_grads(ctx)
        x, *saved = ctx.saved_tensors
        release_saved_tensors(ctx)
        weights, rowwise = saved[:count], [x, *saved[count:]]
        del x, saved
        backward = partial(_backward, ctx, weights, needs, second_grads)
        if grad is None or second_grads or not has_zero_rows(grad):
            return None, *backward(grad, rowwise)
        work = rowwise[1].numel() * grad.shape[-1] * count * (needs[1] + needs[2])
        return None, *without_zero_rows(backward, grad, rowwise, work)


class AutocastFeedForwardFunction(FeedForwardFunction):
    """As AutocastDenseFunction. The parameters are followed by a tuple of their casts."""

    @staticmethod
    def forward(ctx: Any, activation: str, x: Tensor, *parameters: Tensor) -> tuple[Tensor, ...]:
        outputs = FeedForwardFunction.forward(ctx, activation, x, *parameters[-1])
        ctx.backwards = [_WIDE[backward] for backward in ctx.backwards]
        return outputs


_WIDE = {
    dense_backward: wide_dense_backward,
    transposed_dense_backward: wide_transposed_dense_backward,
}


def _backward(
    ctx: Any,
    weights: Sequence[Tensor | None],
    needs: Sequence[bool],
    second_grads: Sequence[Tensor | None],
    grad: Tensor | None,
    rowwise: Sequence[Tensor],
) -> Grads:
    """The gradients of x and the parameters. `rowwise` holds x, z and u."""
    x, *hidden = rowwise
    grads: list[Tensor | None] = [None] * len(needs)
    hidden_grads: Sequence[Tensor | None] = [None] * len(hidden)
    if grad is not None:
        wanted = needs[1] or any(needs[4:]), *needs[2:4]
        grads[2:4], hidden_grads = _last_layer_backward(ctx, grad, weights[0], hidden, wanted)
    for i, own in enumerate(hidden_grads, 1):
        if (own := add(own, second_grads[i - 1] if second_grads else None)) is not None:
            at = slice(2 * i + 2, 2 * i + 4)
            grad_x, *grads[at] = ctx.backwards[i](own, x, weights[i], (needs[1], *needs[at]))
            grads[1] = add(grads[1], grad_x)
    return grads[1:]


def _last_layer_backward(
    ctx: Any, grad: Tensor, weight: Tensor | None, hidden: Sequence[Tensor], needs: Sequence[bool]
) -> tuple[Grads, Grads]:
    """The gradients of V and d, and those of z and u."""
    f, (z, *gate) = ACTIVATIONS[ctx.activation], hidden
    is_used = gate or needs[1] or not f.backward_needs_input
    activated = f.forward_kernel(z) if is_used else z  # z stands in where nothing reads it
    h = activated * gate[0] if gate and needs[1] else activated
    grad_h, *parameter_grads = ctx.backwards[0](grad, h, weight, needs)
    del h
    if grad_h is None:
        return parameter_grads, [None] * len(hidden)
    grad_z = f.backward_kernel(grad_h, z if f.backward_needs_input else activated)
    if not gate:
        return parameter_grads, [grad_z]
    return parameter_grads, [_times(grad_z, gate[0]), _times(grad_h, activated)]
