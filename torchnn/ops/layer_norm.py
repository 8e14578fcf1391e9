"""LayerNorm, with the mean and the variance of each row.

    n  = (x - mean) r, with r = 1 / sqrt(variance + eps)
    y  = n w + b
    dx = r (h - mean(h) - n mean(h n)), with h = g w
    dw = Σ g n and db = Σ g, over the rows

The formulas and the Function's methods, which all norms share, are in ops/norm.py.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from torchnn.core import checks
from torchnn.core.extension import _C
from torchnn.core.kernel import Grads, kernel
from torchnn.core.options import as_number
from torchnn.ops import norm
from torchnn.ops.norm import INVERSE_STD, MEAN, Norm, NormFunction


def _torch_takes(x: Tensor, weight: Tensor | None, bias: Tensor | None, activation: str) -> bool:
    return activation == "none" and all(t is None or t.dtype is x.dtype for t in (weight, bias))


def _forward_in_torch(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, activation: str
) -> list[Tensor]:
    if not (x.is_cuda or x.itemsize > 2) or not _torch_takes(x, weight, bias, activation):
        return NotImplemented  # only CUDA's kernel gives float32 statistics for half precision
    y, mean, r = torch.native_layer_norm(x, x.shape[-1:], weight, bias, eps)
    return [y, torch.stack([r, mean, torch.zeros_like(mean)]).view(3, -1)]


def _backward_in_torch(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    _: Tensor,
    statistics: Tensor,
    eps: float,
    activation: str,
    needs: Sequence[bool],
) -> Grads:
    if not (x.is_cuda or x.itemsize > 2) or not _torch_takes(x, weight, None, activation):
        return NotImplemented
    weight = x.new_ones(x.shape[-1]) if weight is None else weight
    statistics = statistics.contiguous().view(3, *x.shape[:-1], 1)
    # Of the bias it reads only the shape and the dtype.
    return torch.ops.aten.native_layer_norm_backward.default(
        grad, x, x.shape[-1:], statistics[MEAN], statistics[INVERSE_STD], weight, weight, needs
    )


@kernel(
    cpu=_C.layer_norm,
    device=_forward_in_torch,
    shapes=lambda x, *_: norm.empty_results(x, 3, prod(x.shape[:-1])),
)
def layer_norm_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, activation: str
) -> list[Tensor]:
    return norm.forward_formula(Norm("layer", eps), x, weight, bias, activation)


@kernel(
    cpu=_C.layer_norm_backward,
    device=_backward_in_torch,
    shapes=lambda grad, x, weight, *rest: norm.empty_grads(x, weight, -1, rest[-1]),
)
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    eps: float,
    activation: str,
    needs: Sequence[bool],
) -> Grads:
    call = Norm("layer", eps)
    return norm.backward_formula(call, grad, x, weight, bias, statistics, activation, needs)


class LayerNormFunction(NormFunction):
    kind, forward_kernel, backward_kernel = "layer", layer_norm_forward, layer_norm_backward


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Gives the dimensions `normalized_shape` mean 0 and variance 1, then scales and shifts."""
    if type(eps) is float and checks.are_features(input, normalized_shape or (), weight, bias):
        call = norm.remembered("layer", eps)
        return LayerNormFunction.apply_directly(input, weight, bias, None, call)
    if norm.is_for_twin(input, weight, bias):
        return torch.nn.functional.layer_norm(input, normalized_shape, weight, bias, eps)
    checks.floating("input", input)
    call = Norm("layer", as_number("eps", eps))
    return norm.over_last_dimensions(call, input, normalized_shape, weight, bias)
