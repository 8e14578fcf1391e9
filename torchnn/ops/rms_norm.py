"""RMSNorm, with the mean square of each row.

    n  = x r, with r = 1 / sqrt(mean(x²) + eps)
    y  = n w
    dx = r (h - n mean(h n)), with h = g w
    dw = Σ g n, over the rows

The formulas and the Function's methods, which all norms share, are in ops/norm.py.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from torchnn.core import checks
from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.extension import _C
from torchnn.core.internals import rms_norm_backward_in_torch, rms_norm_in_torch
from torchnn.core.kernel import Grads, kernel
from torchnn.core.options import as_number
from torchnn.ops import norm
from torchnn.ops.norm import Norm, NormFunction

DEFAULT_EPS = {dtype: torch.finfo(wide).eps for dtype, wide in COMPUTE_DTYPE.items()}


def _torch_takes(x: Tensor, weight: Tensor | None, activation: str) -> bool:
    """Only CUDA has a kernel. Elsewhere PyTorch computes a formula too."""
    return x.is_cuda and activation == "none" and weight is not None and weight.dtype is x.dtype


def _forward_in_torch(
    x: Tensor, weight: Tensor, _: None, eps: float, activation: str
) -> list[Tensor]:
    if not (rms_norm_in_torch and _torch_takes(x, weight, activation)):
        return NotImplemented
    y, r = rms_norm_in_torch(x, x.shape[-1:], weight, eps)
    return [y, r.reshape(1, -1).clone()]


def _backward_in_torch(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    _: None,
    statistics: Tensor,
    eps: float,
    activation: str,
    needs: Sequence[bool],
) -> Grads:
    if not (rms_norm_backward_in_torch and _torch_takes(x, weight, activation)):
        return NotImplemented
    r = statistics.contiguous().view(*x.shape[:-1], 1)
    return *rms_norm_backward_in_torch(grad, x, x.shape[-1:], r, weight, needs[:2]), None


@kernel(
    cpu=_C.rms_norm,
    device=_forward_in_torch,
    shapes=lambda x, *_: norm.empty_results(x, 1, prod(x.shape[:-1])),
)
def rms_norm_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, activation: str
) -> list[Tensor]:
    return norm.forward_formula(Norm("rms", eps), x, weight, bias, activation)


@kernel(
    cpu=_C.rms_norm_backward,
    device=_backward_in_torch,
    shapes=lambda grad, x, weight, *rest: norm.empty_grads(x, weight, -1, rest[-1]),
)
def rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    eps: float,
    activation: str,
    needs: Sequence[bool],
) -> Grads:
    call = Norm("rms", eps)
    return norm.backward_formula(call, grad, x, weight, bias, statistics, activation, needs)


class RMSNormFunction(NormFunction):
    kind, forward_kernel, backward_kernel = "rms", rms_norm_forward, rms_norm_backward


def savable(x: Tensor, weight: Tensor | None) -> Tensor:
    """x, copied where PyTorch saves only what it computed from x, and so lets x be changed."""
    if x.itemsize > 2 and x.requires_grad:
        return x
    return x.clone() if x.is_cpu and checks.is_tracked(x, weight) else x


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Gives the last dimensions, `normalized_shape`, a mean square of 1, then scales.

    `eps` defaults to the machine epsilon of float32, or of float64 for such input.
    """
    is_usual = checks.are_features(input, normalized_shape or (), weight)
    if not is_usual:
        if norm.is_for_twin(input, weight):
            return torch.nn.functional.rms_norm(input, normalized_shape, weight, eps)  # type: ignore[arg-type]
        checks.floating("input", input)
        if weight is not None:  # of any float dtype, as in PyTorch
            checks.floating("weight", weight)
            if weight.dtype is not input.dtype:
                weight = weight.to(COMPUTE_DTYPE[input.dtype])
    eps = DEFAULT_EPS[input.dtype] if eps is None else eps
    call = Norm("rms", eps if type(eps) is float else as_number("eps", eps))
    input = savable(input, weight)
    if is_usual:
        return RMSNormFunction.apply_directly(input, weight, None, None, call)
    return norm.over_last_dimensions(call, input, normalized_shape, weight, None)
