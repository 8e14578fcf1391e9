from typing import Any

import torch
from torch import Tensor

from torchnn.backends import choose, cpu, reference
from torchnn.backends.reference import Grads, Head
from torchnn.dtypes import no_autocast, widen
from torchnn.internals import has_saved_tensor_hooks
from torchnn.ops.function import Function
from torchnn.options import DEFAULT_OPTIONS, LossOptions


def _may_go_early(x: Tensor, options: LossOptions) -> bool:
    """Whether to compute the gradients in the forward pass, and hold them until backward."""
    rows, features = x.shape
    return (
        options.reduction != "none"
        # Float16 gradients must wait for the loss scale, or they underflow.
        and x.dtype is not torch.float16
        # A weight gradient is too much to hold for a few rows, as in a loop over time steps, or
        # where checkpointing or offloading is trying to hold less.
        and not (type(rows) is int and 4 * rows < features)
        and not has_saved_tensor_hooks()
    )


def _scaled(grads: Grads, grad: Tensor, head: Head, options: LossOptions) -> Grads:
    """Multiplies, in place, gradients that were computed for an upstream of 1."""
    grad_input, *others = grads
    if head.target.dim() == 1:
        # What is zero because rows were ignored stays zero, even under a NaN upstream.
        kept = (head.target != options.ignore_index).unsqueeze(1)
        row_scale, scale = torch.where(kept, grad, 0), torch.where(kept.any(), grad, 0)
    else:
        row_scale = scale = grad
    return (
        None if grad_input is None else grad_input.mul_(row_scale),
        *[None if other is None else other.mul_(scale) for other in others],
    )


class DenseCrossEntropyFunction(Function):
    """The softmax loss of x Wᵀ + b, for x (N, features), without ever holding all the logits.

    Each chunk of rows goes through the backward formulas of the loss and of Dense. A mean or a sum
    has one upstream number, which can be multiplied in afterwards: its gradients are computed
    during the forward pass, while the chunk's logits exist, and that saves computing them twice.

    Returns the loss (float32 for half precision) and, if `predicts`, each row's likeliest class.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        linear_weight: Tensor,
        linear_bias: Tensor | None,
        target: Tensor,
        weight: Tensor | None = None,
        options: LossOptions = DEFAULT_OPTIONS,
        predicts: bool = False,
        shard: Any = None,
    ) -> Any:
        ctx.set_materialize_grads(False)
        head = Head(x, linear_weight, linear_bias, target, weight)
        ctx.choose = choose if shard is None else shard.choose
        backend = ctx.choose(*head)
        needs = ctx.needs_input_grad[:3]
        is_early = (
            True in needs and not hasattr(ctx, "is_transformed") and _may_go_early(x, options)
        )
        result = backend.head(head, options, predicts, needs if is_early else (False,) * 3, None)
        ctx.save_for_backward(*head)
        ctx.options, ctx.predicts = options, predicts
        ctx.early_grads = result.grads if is_early else None
        return (result.loss, result.predictions) if predicts else result.loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
        head, options = Head(*ctx.saved_tensors), ctx.options
        needs = (*ctx.needs_input_grad, False)
        backend = ctx.choose(grad, *head)
        # They are handed over, not copied, so a second backward pass computes its own.
        grads, ctx.early_grads = ctx.early_grads, None
        if grads is None or backend is reference:
            grads = backend.head(head, options, False, needs[:3], grad).grads
        elif backend is not cpu or grad.item() != 1:
            grads = _scaled(grads, grad, head, options)

        grad_target = grad_weight = None
        if needs[3] or needs[4]:
            formula = reference.head_formula(head, options)[2]
            grad_target = formula.grad_target(grad) if needs[3] else None
            grad_weight = formula.grad_weight(grad) if needs[4] else None
        return *grads, grad_target, grad_weight, None, None, None

    @staticmethod
    def jvp(
        ctx: Any,
        x_dot: Tensor,
        linear_weight_dot: Tensor,
        linear_bias_dot: Any,
        target_dot: Any,
        weight_dot: Any = None,
        *_: Any,
    ) -> Any:
        head, _logits, formula = reference.head_formula(Head(*ctx.saved_tensors), ctx.options)
        with no_autocast(x_dot):
            logits_dot = reference.dense(widen(x_dot), head.linear_weight, None)
            logits_dot = logits_dot + reference.dense(head.input, widen(linear_weight_dot), None)
        if linear_bias_dot is not None:
            logits_dot = logits_dot + linear_bias_dot
        tangent = formula.tangent(logits_dot, target_dot, weight_dot)
        return (tangent, None) if ctx.predicts else tangent
