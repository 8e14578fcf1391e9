"""The cross-entropy of probabilities p, (N, C) or (N, C, D), clipped to [eps, 1 - eps].

    loss = -Σ t log clip(p)
    dp   = -g t / p inside the clip, and 0 outside it
    dt   = -g log clip(p)

A label stands for a one-hot t, so only its own entry of p takes part.
"""

from typing import Any

import torch
from torch import Tensor

from torchnn.core import checks, targets
from torchnn.core.dtypes import widen
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.kernel import Grads, always, kernel
from torchnn.core.options import check_eps, check_reduction
from torchnn.core.run import run
from torchnn.core.targets import count_positions, reduce, reduce_backward


def _clip(p: Tensor, eps: float) -> Tensor:
    return widen(p).clamp(eps, 1 - eps)


def _log_clip_slope(p: Tensor, eps: float) -> Tensor:
    clipped = _clip(p, eps)
    return torch.where((clipped == p) | p.isnan(), 1 / clipped, 0)


@kernel(
    cpu=_C.categorical_cross_entropy,
    shapes=lambda p, target, reduction, eps: targets.empty_loss(p, reduction),
    is_opaque=always,
)
def categorical_cross_entropy_forward(
    p: Tensor, target: Tensor, reduction: str, eps: float
) -> Tensor:
    # Rounding may take a probability a little beyond [0, 1].
    if found := targets.first_where((p < -0.01) | (p > 1.01), p):
        raise ValueError(
            f"input must hold probabilities, but holds {found[1]:.3g}. "
            "For logits, use softmax_cross_entropy."
        )
    if target.dim() == p.dim():
        losses = -(target * _clip(p, eps).log()).sum(1)
    else:
        targets.check_labels(target, p.shape[1], 0)  # 0 is a class anyway, so none is ignored
        losses = -_clip(p.gather(1, target.unsqueeze(1)).squeeze(1), eps).log()
    return reduce(losses, reduction, losses.numel())


@kernel(cpu=_C.categorical_cross_entropy_backward, shapes=lambda grad, p, *_: torch.empty_like(p))
def categorical_cross_entropy_backward(
    grad: Tensor, p: Tensor, target: Tensor, reduction: str, eps: float
) -> Tensor:
    grad = -reduce_backward(grad, reduction, count_positions(p))
    if target.dim() == p.dim():
        return (grad * (target * _log_clip_slope(p, eps))).to(p.dtype)
    labels = target.unsqueeze(1)
    at_labels = grad * _log_clip_slope(p.gather(1, labels), eps)
    return torch.zeros_like(p).scatter(1, labels, at_labels.to(p.dtype))


class CategoricalCrossEntropyFunction(Function):
    """Half precision gives a float32 loss."""

    @staticmethod
    def forward(
        ctx: Any, p: Tensor, target: Tensor, reduction: str = "mean", eps: float = 1e-7
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(p, target)
        ctx.reduction, ctx.eps = reduction, eps
        return categorical_cross_entropy_forward(p, target, reduction, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        p, target = ctx.saved_tensors
        grad_p = grad_target = None
        if ctx.needs_input_grad[0]:
            grad_p = categorical_cross_entropy_backward(grad, p, target, ctx.reduction, ctx.eps)
        if ctx.needs_input_grad[1]:
            grad = reduce_backward(grad, ctx.reduction, count_positions(p))
            grad_target = -grad * _clip(p, ctx.eps).log()
        return grad_p, grad_target, None, None

    @staticmethod
    def jvp(ctx: Any, p_dot: Tensor, target_dot: Tensor, *_: None) -> Tensor:
        p, target = ctx.saved_tensors
        slope = _log_clip_slope(p, ctx.eps)
        if target.dim() < p.dim():
            terms = (slope * p_dot).gather(1, target.unsqueeze(1))
        else:
            terms = target * slope * p_dot + target_dot * _clip(p, ctx.eps).log()
        tangents = -terms.sum(1)
        return reduce(tangents, ctx.reduction, tangents.numel())


def categorical_cross_entropy(
    input: Tensor, target: Tensor, *, reduction: str = "mean", eps: float = 1e-7
) -> Tensor:
    """The cross-entropy of *probabilities*, clipped to `[eps, 1 - eps]`.

    Shapes are those of `softmax_cross_entropy`. Train with that instead, on the logits: it is
    faster, and keeps a gradient where the clip here leaves none.
    """
    check_reduction(reduction)
    eps = check_eps(eps)
    checks.floating("input", input)
    p, target = targets.scores_and_target(input, target)
    loss = run(CategoricalCrossEntropyFunction, p, target, reduction, eps)
    return targets.shaped_like(loss, input, reduction)
