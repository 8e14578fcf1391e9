"""The rotary embedding of x (batch, heads, positions, features).

The cosines c and sines s cover x's first features, and the others pass unchanged. With 1 and 2
for the halves of those that turn:

    y₁  = x₁ c₁ - x₂ s₁        y₂  = x₂ c₂ + x₁ s₂
    dx₁ = g₁ c₁ + g₂ s₂        dx₂ = g₂ c₂ - g₁ s₁

In torch's ops that takes five passes over x, and nine backward. The kernel takes one each way.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnn.core.dtypes import widen
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.kernel import Grads, kernel


class Layout(NamedTuple):
    dtype: torch.dtype
    order: tuple[int, ...]  # of the dimensions in memory, outermost first

    @classmethod
    def of(cls, x: Tensor) -> "Layout":
        return cls(x.dtype, tuple(sorted(range(x.ndim), key=x.stride, reverse=True)))

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty_permuted(shape, self.order, dtype=self.dtype, device="cpu")


def _rotate_in_cpp(x: Tensor, cos: Tensor, sin: Tensor, is_backward: bool, to: Layout) -> Tensor:
    cos, sin = (each.expand(*x.shape[:-1], -1) for each in (cos, sin))
    return _C.rotate(to.empty(x.shape), x, cos, sin, is_backward)


@kernel(cpu=_rotate_in_cpp)
def rotate(x: Tensor, cos: Tensor, sin: Tensor, is_backward: bool, to: Layout) -> Tensor:
    half = cos.shape[-1] // 2
    x1, x2, rest = widen(x).tensor_split([half, 2 * half], -1)
    (c1, c2), (s1, s2) = cos.chunk(2, -1), sin.chunk(2, -1)
    if is_backward:
        s1, s2 = -s2, -s1
    return torch.cat([x1 * c1 - x2 * s1, x2 * c2 + x1 * s2, rest], -1).to(to.dtype)


class RotaryFunction(Function):
    """The cosines and sines get no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, to: Layout) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(cos, sin)
        ctx.layout = Layout.of(x)
        return rotate(x, cos, sin, False, to)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        cos, sin = ctx.saved_tensors
        return rotate(grad, cos, sin, True, ctx.layout), None, None, None
