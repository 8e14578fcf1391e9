"""Sigmoid and binary cross-entropy in one, for logits x and a target t of one shape and dtype.

With weight w, positive weight p, s = sigmoid, and softplus(x) = ln(1 + eˣ) = -ln s(-x):

    loss = w ((1 - t) softplus(x) + p t softplus(-x))
    dx   = w ((1 - t) s(x) - p t s(-x)) g
    dt   = w (p softplus(-x) - softplus(x)) g        which for p = 1 is -w x g

The weights are None, or broadcast to x's shape. They have no gradient.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as T
from torch import Tensor

from torchnn.core import checks
from torchnn.core.dtypes import computable_with, widen
from torchnn.core.elementwise_loss import (
    ElementwiseLoss,
    apply_loss,
    chained,
    checked_pair,
    like_input,
    like_loss,
    reduced,
)
from torchnn.core.extension import _C
from torchnn.core.kernel import kernel
from torchnn.core.options import check_reduction
from torchnn.core.run import run
from torchnn.ops.sigmoid import sigmoid_forward


def _times(weight: Tensor | None, values: Tensor) -> Tensor:
    return values if weight is None else weight * values


def _softplus_both_ways(x: Tensor) -> tuple[Tensor, Tensor]:
    """softplus(x) and softplus(-x), through e^-|x|, which cannot overflow."""
    is_negative = x < 0
    rest, below = torch.where(is_negative, x, -x).exp().log1p(), torch.where(is_negative, -x, 0)
    return (x + below) + rest, below + rest


def _with_expanded_weights(cpu: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(first: Tensor, like: Tensor, *rest: object) -> Tensor:
        if rest[-1] is None and rest[-2] is None:
            return cpu(first, like, *rest)
        weights = [w.expand_as(like) if isinstance(w, Tensor) else w for w in rest[-2:]]
        return cpu(first, like, *rest[:-2], *weights)

    return call


def _torch_forward(
    x: Tensor, target: Tensor, reduction: str, weight: Tensor | None, pos_weight: Tensor | None
) -> Tensor:
    pos_weight = None if pos_weight is None else widen(pos_weight)
    return T.binary_cross_entropy_with_logits(
        widen(x), widen(target), weight, reduction=reduction, pos_weight=pos_weight
    ).to(x.dtype)


@kernel(
    cpu=_with_expanded_weights(_C.sigmoid_cross_entropy), device=_torch_forward, shapes=like_loss
)
def sigmoid_cross_entropy_forward(
    x: Tensor, target: Tensor, reduction: str, weight: Tensor | None, pos_weight: Tensor | None
) -> Tensor:
    t, (if_negative, if_positive) = widen(target), _softplus_both_ways(widen(x))
    return reduced(
        _times(weight, (1 - t) * if_negative + _times(pos_weight, t) * if_positive), reduction, x
    )


@kernel(cpu=_with_expanded_weights(_C.sigmoid_cross_entropy_backward), shapes=like_input)
def sigmoid_cross_entropy_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    reduction: str,
    weight: Tensor | None,
    pos_weight: Tensor | None,
) -> Tensor:
    t, s = widen(target), sigmoid_forward.formula
    slopes = (1 - t) * s(widen(x)) - _times(pos_weight, t) * s(-widen(x))
    return chained(grad, _times(weight, slopes), reduction, x)


@kernel()  # only the formula, but a kernel still refuses a tensor whose storage was freed
def sigmoid_cross_entropy_target_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    reduction: str,
    weight: Tensor | None,
    pos_weight: Tensor | None,
) -> Tensor:
    wide = widen(x)
    slopes = -wide if pos_weight is None else T.logsigmoid(-wide) - pos_weight * T.logsigmoid(wide)
    return chained(grad, _times(weight, slopes), reduction, x)


class SigmoidCrossEntropyFunction(ElementwiseLoss):
    forward_kernel, backward_kernel = sigmoid_cross_entropy_forward, sigmoid_cross_entropy_backward
    target_kernel, takes_weights = sigmoid_cross_entropy_target_backward, True


def _checked_weight(name: str, weight: Tensor | None, input: Tensor) -> Tensor | None:
    if weight is None:
        return None
    checks.beside(name, weight, input)
    if not checks.broadcasts(weight.shape, input.shape):
        raise ValueError(
            f"{name} must broadcast to input's shape {tuple(input.shape)}, "
            f"got {tuple(weight.shape)}"
        )
    if checks.is_tracked(weight):
        raise ValueError(f"{name} has no gradient, so it must not require one")
    return computable_with(weight, input.dtype)


def sigmoid_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The binary cross-entropy of logits and probabilities of the same shape, reduced.

    `weight` multiplies each term, and `pos_weight` only its part for class 1. Both broadcast to
    the input's shape. A mean divides by the number of elements.
    """
    if weight is None and pos_weight is None:
        return apply_loss(SigmoidCrossEntropyFunction, input, target, reduction, None, None)
    check_reduction(reduction)
    input, target = checked_pair(input, target)
    weights = (
        _checked_weight("weight", weight, input),
        _checked_weight("pos_weight", pos_weight, input),
    )
    return run(SigmoidCrossEntropyFunction, input, target, reduction, *weights)
