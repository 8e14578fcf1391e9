"""Softmax along one dimension.

    y  = eˣ / Σ eˣ
    dx = y (g - Σ g y)

The Jacobian, diag(y) - y yᵀ, is symmetric, so the jvp is the same formula.
"""

from typing import Any

import torch
from torch import Tensor

from torchnn.core import checks
from torchnn.core.autocast import autocast_dtype, cast
from torchnn.core.dtypes import widen
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.internals import softmax_backward_in_torch
from torchnn.core.kernel import kernel
from torchnn.core.options import as_integer
from torchnn.core.run import run


def peak_of(x: Tensor, dim: int) -> Tensor:
    """The max, to subtract. Softmax ignores the shift, and after it no exponential overflows."""
    return x.detach().amax(dim, keepdim=True) if x.shape[dim] else x.sum(dim, keepdim=True)


def log_softmax(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """log softmax(x), and logsumexp(x)."""
    shifted = x - (peak := peak_of(x, dim))
    log_sum = shifted.exp().sum(dim, keepdim=True).log()
    return shifted - log_sum, peak + log_sum


@kernel(cpu=_C.softmax, device=torch.softmax, shapes=lambda x, dim: x.new_empty(x.shape))
def softmax_forward(x: Tensor, dim: int) -> Tensor:
    wide = widen(x)
    e = (wide - peak_of(wide, dim)).exp()
    return (e / e.sum(dim, keepdim=True)).to(x.dtype)


@kernel(
    cpu=_C.softmax_backward,
    device=lambda grad, y, dim: softmax_backward_in_torch(grad, y, dim, y.dtype),
    shapes=lambda grad, y, dim: y.new_empty(y.shape),
)
def softmax_backward(grad: Tensor, y: Tensor, dim: int) -> Tensor:
    p = widen(y)
    return (p * (grad - (grad * p).sum(dim, keepdim=True))).to(y.dtype)


class SoftmaxFunction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int = -1) -> Tensor:
        y = softmax_forward(x, dim)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(y)
        ctx.dim = dim
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        [y] = ctx.saved_tensors
        return softmax_backward(grad, y, ctx.dim), None

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, *_: None) -> Tensor:
        [y] = ctx.saved_tensors
        return softmax_backward(x_dot, y, ctx.dim)


def softmax(input: Tensor, dim: int = -1) -> Tensor:
    """`exp(input)`, scaled to sum to 1 along `dim`."""
    is_usual = checks.are_alike(input)
    if not is_usual:
        if checks.is_irregular(input) and input.is_nested:
            return torch.softmax(input, dim)
        checks.floating("input", input)
        if not input.is_cpu and autocast_dtype(input):
            input = cast(input, torch.float32)
    dim, rank = as_integer("dim", dim), input.ndim
    if rank == 0 and dim in (0, -1):
        return softmax(input.unsqueeze(0)).squeeze(0)
    if not -rank <= dim < rank:
        raise ValueError(f"dim {dim} is out of range for input of shape {tuple(input.shape)}")
    return (
        SoftmaxFunction.apply_directly(input, dim) if is_usual else run(SoftmaxFunction, input, dim)
    )
