"""When a head computes its gradients, and what it holds from forward until backward.

A chunk's logits exist only for a moment. If the upstream gradient can be multiplied in afterwards,
the gradients are computed *early*, in the forward pass. Otherwise backward recomputes the logits.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnn.core.checks import is_tracked
from torchnn.core.internals import TRACING_TENSORS, is_transformed, is_watched, retains_graph
from torchnn.core.kernel import Grads, holds_values
from torchnn.core.transforms import Tape
from torchnn.heads import plan

Layer = tuple[Tensor, Tensor, Tensor | None]  # x, W and b


class EarlyGrads(NamedTuple):
    """The gradients of x, W and b, for an upstream of 1."""

    grads: Grads
    kept: Tensor | None  # the rows that count, or None for all
    dtype: torch.dtype  # the layer's


def early_needs(ctx: Any, x: Tensor, reduction: str) -> Sequence[bool]:
    """Which of the gradients of x, W and b to compute in forward."""
    needs = ctx.needs_input_grad[:3]
    # A transform differentiates backward itself, and so has no use for early gradients.
    is_early = True in needs and not isinstance(ctx, Tape)
    return needs if is_early and plan.gradients_go_early(x, reduction, needs) else (False,) * 3


def take_early(ctx: Any, grad: Tensor) -> Grads | None:
    """`ctx.early_grads` times the upstream, or None if backward must compute its own."""
    early: EarlyGrads | None = ctx.early_grads
    is_last_use = not retains_graph()
    if is_last_use:
        ctx.early_grads = None
    if early is None or not _can_scale_in_place(grad):
        return None
    if is_last_use and not grad.dim() and grad.is_cpu and not is_watched() and grad.item() == 1:
        return early.grads

    def scaled(each: Tensor, scale: Tensor) -> Tensor:
        if each.is_cuda and each.dtype is not early.dtype and not is_watched():
            return torch.mul(each, scale, out=torch.empty_like(each, dtype=early.dtype))  # one pass
        return each.mul_(scale) if is_last_use else each * scale

    # What is zero because rows were ignored stays zero, even under a NaN upstream.
    by_row = grad if early.kept is None else torch.where(early.kept, grad, 0)
    if grad.dim():  # only x has a gradient, and a row with no upstream adds nothing, not even NaN
        grad_x, by_row = early.grads[0], by_row.unsqueeze(1)
        assert grad_x is not None
        return scaled(grad_x, by_row).masked_fill_(by_row == 0, 0), None, None
    whole = grad if early.kept is None else torch.where(early.kept.any(), grad, 0)
    scales = by_row.unsqueeze(-1), whole, whole
    return [None if g is None else scaled(g, scale) for g, scale in zip(early.grads, scales)]


def _can_scale_in_place(grad: Tensor) -> bool:
    if torch.is_grad_enabled() or is_transformed():
        return False
    return torch.compiler.is_compiling() or type(grad) in TRACING_TENSORS or holds_values(grad)


def safe_to_recompute(
    x: Tensor, weight: Tensor, bias: Tensor | None, reduction: str | None, *others: Tensor | None
) -> Layer:
    """A layer's tensors for a head with this reduction, or with None one that is never early.

    Separate layers would let a user change the bias before backward, and either factor if the other
    is frozen. A head that will compute its logits again therefore gets copies of those.
    `others` are the head's further tensors, whose gradients are never early.
    """
    if is_watched() or not is_tracked(x, weight, bias, *others):
        return x, weight, bias
    needs = x.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad
    if reduction and not is_tracked(*others) and plan.gradients_go_early(x, reduction, needs):
        return x, weight, bias
    return (
        x if needs[1] else x.clone(),
        weight if needs[0] else weight.clone(),
        None if bias is None else bias.clone(),
    )
