from typing import Any

import torch
from torch import Tensor

from torchnn.backends import choose
from torchnn.backends.loss_formula import count_positions, reduce, spread
from torchnn.backends.reference import clip
from torchnn.ops.function import Function


def _log_and_slope(p: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """log(clip(p)) and its derivative, which is zero where the clip holds p still."""
    clipped = clip(p, eps)
    return clipped.log(), torch.where((clipped == p) | p.isnan(), 1 / clipped, 0)


class CategoricalCrossEntropyFunction(Function):
    """loss = -Σ t log(clip(p, eps, 1 - eps)), for probabilities p (N, C) or (N, C, D).

    dp = -g t / p inside the clip and 0 outside it, and dt = -g log(clip(p)). A label stands for a
    one-hot t, so only its own entry of p takes part. Half precision gives a float32 loss.
    """

    @staticmethod
    def forward(
        ctx: Any, p: Tensor, target: Tensor, reduction: str = "mean", eps: float = 1e-7
    ) -> Tensor:
        ctx.save_for_backward(p, target)
        ctx.reduction, ctx.eps = reduction, eps
        return choose(p, target).categorical_cross_entropy(p, target, reduction, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        p, target = ctx.saved_tensors
        grad = -spread(grad, ctx.reduction, count_positions(p))
        grad = grad.unsqueeze(1) if grad.dim() else grad
        if target.dim() < p.dim():
            labels = target.unsqueeze(1)
            at_labels = grad * _log_and_slope(p.gather(1, labels), ctx.eps)[1]
            return torch.zeros_like(p).scatter(1, labels, at_labels.to(p.dtype)), None, None, None
        log, slope = _log_and_slope(p, ctx.eps)
        return grad * (target * slope), grad * log if ctx.needs_input_grad[1] else None, None, None

    @staticmethod
    def jvp(ctx: Any, p_dot: Tensor, target_dot: Tensor, *_: None) -> Tensor:
        p, target = ctx.saved_tensors
        log, slope = _log_and_slope(p, ctx.eps)
        if target.dim() < p.dim():
            terms = (slope * p_dot).gather(1, target.unsqueeze(1))
        else:
            terms = target * slope * p_dot + target_dot * log
        tangents = -terms.sum(1)
        return reduce(tangents, ctx.reduction, tangents.numel())
