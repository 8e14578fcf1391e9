"""A head's Dense layer with all its logits at once: in the formulas, and for a small head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchnn.core.autocast import no_autocast
from torchnn.core.dtypes import widen
from torchnn.core.kernel import Grads
from torchnn.ops.dense import (
    DenseFunction,
    WideDenseFunction,
    dense_backward,
    dense_forward,
    dense_jvp,
)


def without_ignored_rows(x: Tensor, kept: Tensor | None) -> Tensor:
    """Zeroes them by selecting, so that not even a NaN in one reaches a sum or a gradient."""
    if kept is None:
        return x
    return torch.where(kept.unsqueeze(-1) if x.dim() > kept.dim() else kept, x, 0)


class WholeLayer:
    """In full precision and in differentiable torch ops. `kept` marks the rows that count."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, kept: Tensor | None) -> None:
        self.x, self.weight = widen(without_ignored_rows(x, kept)), widen(weight)
        with no_autocast(x):
            self.logits = dense_forward.formula(self.x, self.weight, _widened(bias))

    def grads(self, grad_logits: Tensor, needs: Sequence[bool]) -> Grads:
        with no_autocast(self.x):
            return dense_backward.formula(grad_logits, self.x, self.weight, needs)

    def tangent(self, x_dot: Tensor, weight_dot: Tensor, bias_dot: Tensor | None) -> Tensor:
        with no_autocast(self.x):
            dots = widen(x_dot), widen(weight_dot), _widened(bias_dot)
            return dense_jvp(self.x, self.weight, *dots)


def _widened(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else widen(bias)


def unrounded_dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The logits of plain CPU rows, in float32 for half precision."""
    return (DenseFunction if x.itemsize > 2 else WideDenseFunction).apply_directly(x, weight, bias)
