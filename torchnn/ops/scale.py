"""y = s x, for a learned `logit_scale` s of one element.

    dx = s g        ds = Σ g x

A masked logit is -inf and an ignored row may hold anything. Their g is 0, and they add 0 to ds.
"""

from math import frexp
from typing import Any

import torch
from torch import Tensor

from torchnn.core import checks, targets
from torchnn.core.autocast import autocast_dtype
from torchnn.core.dtypes import COMPUTE_DTYPE, widen
from torchnn.core.function import Function
from torchnn.core.internals import is_watched
from torchnn.core.kernel import Grads, check_storage, holds_values
from torchnn.core.options import LARGEST, LossOptions
from torchnn.core.run import run
from torchnn.heads.plan import may_wait_for


class ScaleFunction(Function):
    """The scale is 0-d, and it and the result are in full precision."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, scale)
        ctx.save_for_forward(x, scale)
        return widen(x) * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        x, scale = ctx.saved_tensors
        grad_x = grad * scale if ctx.needs_input_grad[0] else None
        if x is None:
            return grad_x, None
        check_storage(x)
        return grad_x, targets.total(grad * x.nan_to_num(0, 0, 0))

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, scale_dot: Tensor) -> Tensor:
        x, scale = ctx.saved_tensors
        return widen(x_dot) * scale + widen(x).nan_to_num(0, 0, 0) * scale_dot


def _checked_scale(scale: Tensor, x: Tensor) -> Tensor:
    checks.floating("logit_scale", scale)
    if scale.numel() != 1:
        raise ValueError(f"logit_scale must have one element, got shape {tuple(scale.shape)}")
    if checks.is_distributed(x, scale):
        raise TypeError("with a DTensor, logit_scale must be a number")
    if not scale.is_cpu:
        checks.beside("logit_scale", scale, x)
    return scale.reshape(()).to(x.device, COMPUTE_DTYPE[x.dtype], copy=True)


def scaled(x: Tensor, scale: Tensor) -> Tensor:
    """x times a tensor `logit_scale`, in full precision."""
    return run(ScaleFunction, x, _checked_scale(scale, x))


def scaled_layer(
    x: Tensor, bias: Tensor | None, options: LossOptions
) -> tuple[Tensor, Tensor | None, LossOptions]:
    """Moves a tensor `logit_scale` out of a head's options, and into its input and bias.

    s (x Wᵀ + b) is (s x) Wᵀ + s b, so the logits need no pass of their own. Copies are scaled,
    since a Dense layer would let the originals change before backward.
    """
    checks.floating("input", x)
    options, scale = options.split_scale()
    if torch.float16 in (x.dtype, autocast_dtype(x)):
        # s x could overflow, so the kernels multiply the logits by all of s but a factor below 1.
        scale = _checked_scale(scale, x)
        power = _power_of_two_above(scale)
        options, scale = options._replace(logit_scale=power), scale / power
    if bias is not None:
        checks.floating("linear_bias", bias)
        bias = scaled(bias.clone(), scale).to(bias.dtype)
    return scaled(x.clone(), scale).to(x.dtype), bias, options


def _power_of_two_above(scale: Tensor) -> float:
    """At least 1, which is also the answer wherever the scale's value cannot be read."""
    if is_watched() or not (holds_values(scale) and may_wait_for(scale)):
        return 1.0
    return 2.0 ** max(frexp(min(abs(scale.item()), LARGEST))[1], 0)
