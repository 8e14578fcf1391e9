"""Huber error, for x and t of one shape and dtype. With d = x - t, and c = d clamped to ±δ:

loss = c (d - c / 2)      which is d² / 2 within δ, and δ (|d| - δ / 2) beyond
dx   = c g                and dt is the same with x and t exchanged
"""

import torch
import torch.nn.functional as T
from torch import Tensor

from torchnn.core.dtypes import widen
from torchnn.core.elementwise_loss import (
    ElementwiseLoss,
    apply_loss,
    chained,
    like_input,
    like_loss,
    reduced,
)
from torchnn.core.extension import _C
from torchnn.core.kernel import kernel
from torchnn.core.options import as_number

_TORCH_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}


def _clamped(d: Tensor, delta: float) -> Tensor:
    # Not `clamp`: at ±δ the twin's second derivative is 0.
    return torch.where(d.abs() >= delta, delta * d.sign(), d)


def _torch_forward(x: Tensor, target: Tensor, reduction: str, delta: float) -> Tensor:
    return T.huber_loss(widen(x), widen(target), reduction, delta).to(x.dtype)


def _torch_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: str, delta: float
) -> Tensor:
    tensors = map(widen, (grad, x, target))
    return torch.ops.aten.huber_loss_backward(*tensors, _TORCH_REDUCTIONS[reduction], delta).to(
        x.dtype
    )


@kernel(cpu=_C.huber_error, device=_torch_forward, shapes=like_loss)
def huber_error_forward(x: Tensor, target: Tensor, reduction: str, delta: float) -> Tensor:
    d = widen(x) - target
    c = _clamped(d, delta)
    return reduced(c * (d - c / 2), reduction, x)


@kernel(cpu=_C.huber_error_backward, device=_torch_backward, shapes=like_input)
def huber_error_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: str, delta: float
) -> Tensor:
    return chained(grad, _clamped(widen(x) - target, delta), reduction, x)


class HuberErrorFunction(ElementwiseLoss):
    forward_kernel, backward_kernel = huber_error_forward, huber_error_backward


def check_delta(delta: float) -> float:
    delta = delta if type(delta) is float else as_number("delta", delta)
    if not delta > 0:
        raise ValueError(f"delta must be positive, got {delta}")
    return delta


def huber_error(
    input: Tensor, target: Tensor, *, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """Half the squared error up to `delta`, and linear beyond. The shapes must be equal."""
    return apply_loss(HuberErrorFunction, input, target, reduction, check_delta(delta))
