from typing import Any

from torch import Tensor

from torchnn.backends import choose
from torchnn.backends.loss_formula import count_positions, reduce, spread_over_classes
from torchnn.backends.reference import clip, log_clip_slope
from torchnn.ops.function import Function


class CategoricalCrossEntropyFunction(Function):
    """loss = -Σ t log(clip(p, eps, 1 - eps)), for probabilities p (N, C) or (N, C, D).

    dp = -g t / p inside the clip and 0 outside it, and dt = -g log(clip(p)). A label stands for a
    one-hot t, so only its own entry of p takes part. Half precision gives a float32 loss.
    """

    @staticmethod
    def forward(
        ctx: Any, p: Tensor, target: Tensor, reduction: str = "mean", eps: float = 1e-7
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(p, target)
        ctx.reduction, ctx.eps = reduction, eps
        return choose(p, target).categorical_cross_entropy(p, target, reduction, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        p, target = ctx.saved_tensors
        grad_p = grad_target = None
        if ctx.needs_input_grad[0]:
            backward = choose(p, grad, target).categorical_cross_entropy_backward
            grad_p = backward(grad, p, target, ctx.reduction, ctx.eps)
        if ctx.needs_input_grad[1]:
            grad = spread_over_classes(grad, ctx.reduction, count_positions(p))
            grad_target = -grad * clip(p, ctx.eps).log()
        return grad_p, grad_target, None, None

    @staticmethod
    def jvp(ctx: Any, p_dot: Tensor, target_dot: Tensor, *_: None) -> Tensor:
        p, target = ctx.saved_tensors
        slope = log_clip_slope(p, ctx.eps)
        if target.dim() < p.dim():
            terms = (slope * p_dot).gather(1, target.unsqueeze(1))
        else:
            terms = target * slope * p_dot + target_dot * clip(p, ctx.eps).log()
        tangents = -terms.sum(1)
        return reduce(tangents, ctx.reduction, tangents.numel())
