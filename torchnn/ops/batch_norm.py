"""BatchNorm, with the mean and the variance of each channel of x (N, C, ...).

    n  = (x - mean) r, with r = 1 / sqrt(variance + eps)
    y  = n w + b
    dw = Σ g n and db = Σ g, over a channel's M values
    dx = r w (g - db / M - n dw / M)

In evaluation the running statistics stand for the batch's. They are constants, so dx = r w g.
The formulas and the Function's methods, which all norms share, are in ops/norm.py.
"""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from torchnn.core import checks
from torchnn.core.dtypes import COMPUTE_DTYPE, widen
from torchnn.core.extension import _C
from torchnn.core.kernel import Grads, kernel
from torchnn.core.options import as_number
from torchnn.core.run import run
from torchnn.ops import norm
from torchnn.ops.norm import Norm, NormFunction, Running


def _fixed_statistics(mean: Tensor, variance: Tensor, eps: float) -> list[Tensor]:
    mean, variance = widen(mean.detach()), widen(variance.detach())
    return [(variance + eps).rsqrt(), mean, torch.zeros_like(mean), variance]


def _forward_in_torch(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, activation: str, *fixed: Tensor
) -> list[Tensor]:
    if activation != "none":
        return NotImplemented
    if training := fixed[0] is None:
        statistics = x.new_zeros(4, x.shape[1], dtype=COMPUTE_DTYPE[x.dtype])
    else:
        statistics = torch.stack(_fixed_statistics(fixed[0], fixed[1], eps))
    r, mean, _, variance = statistics
    weight, bias = (t if t is None else widen(t) for t in (weight, bias))
    # With a momentum of 1 it leaves the batch's own statistics in the running ones.
    y, _, batch_r = torch.native_batch_norm(x, weight, bias, mean, variance, training, 1.0, eps)
    if training:
        r.copy_(batch_r)
    return [y, statistics]


def _backward_in_torch(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    _: Tensor,
    statistics: Tensor,
    eps: float,
    activation: str,
    needs: Sequence[bool],
    training: bool,
) -> Grads:
    if activation != "none":
        return NotImplemented
    r, mean, _, variance = statistics.contiguous()
    weight = torch.ones_like(r) if weight is None else widen(weight)
    return torch.ops.aten.native_batch_norm_backward.default(
        grad, x, weight, mean, variance, mean, r, training, eps, needs
    )


@kernel(
    cpu=_C.batch_norm,
    device=_forward_in_torch,
    shapes=lambda x, *_: norm.empty_results(x, 4, x.shape[1]),
)
def batch_norm_forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str,
    mean: Tensor | None,
    variance: Tensor | None,
) -> list[Tensor]:
    """Given a mean and a variance, it uses those and not the batch's."""
    fixed = [] if mean is None or variance is None else _fixed_statistics(mean, variance, eps)
    return norm.forward_formula(Norm("batch", eps, not fixed), x, weight, bias, activation, fixed)


@kernel(
    cpu=_C.batch_norm_backward,
    device=_backward_in_torch,
    shapes=lambda grad, x, weight, *rest: norm.empty_grads(x, weight, 1, rest[-2]),
)
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    eps: float,
    activation: str,
    needs: Sequence[bool],
    training: bool,
) -> Grads:
    call = Norm("batch", eps, training)
    return norm.backward_formula(call, grad, x, weight, bias, statistics, activation, needs)


class BatchNormFunction(NormFunction):
    kind, forward_kernel, backward_kernel = "batch", batch_norm_forward, batch_norm_backward


def check_batch(
    input: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    batches: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
) -> tuple[Running | None, float | None, float]:
    """The checks that remain once each tensor is known to fit. Returns what it has checked."""
    if type(eps) is not float:
        eps = as_number("eps", eps)
    if type(momentum) is not float and momentum is not None:
        momentum = as_number("momentum", momentum)
    if training and input.shape[0] == 1 and prod(input.shape[2:]) == 1:
        raise ValueError(
            f"Expected more than 1 value per channel when training, got input size {input.shape}"
        )
    if eps < 0 or (training and eps == 0):
        raise ValueError(f"eps must be positive, or in evaluation at least 0, got {eps}")
    if mean is None or variance is None:
        if not training or mean is not variance:
            raise ValueError(
                "running_mean and running_var must both be given, or in training neither"
            )
        return None, momentum, eps
    if (mean.requires_grad or variance.requires_grad) and torch.is_grad_enabled():
        raise ValueError("running_mean and running_var must not require grad")
    return Running(mean, variance, batches), momentum, eps


def _counted_batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    batches: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
) -> Tensor:
    is_usual = checks.are_features(input, None, weight, bias, mean, variance)
    if not is_usual and norm.is_for_twin(input, weight, bias):
        if batches is not None:
            batches.add_(1)
            momentum = 1 / float(batches) if momentum is None else momentum
        options = training, momentum or 0.0, eps
        return torch.nn.functional.batch_norm(input, mean, variance, weight, bias, *options)
    if not is_usual:
        checks.floating("input", input)
        if input.ndim < 2:
            raise ValueError(f"input must have shape (N, C, ...), got {tuple(input.shape)}")
        vectors = {"weight": weight, "bias": bias, "running_mean": mean, "running_var": variance}
        norm.check_vectors(input, (input.shape[1],), **vectors)
    running, momentum, eps = check_batch(input, mean, variance, batches, training, momentum, eps)
    args = input, weight, bias, running, Norm("batch", eps, bool(training), momentum)
    return BatchNormFunction.apply_directly(*args) if is_usual else run(BatchNormFunction, *args)


def batch_norm_1d(input: Tensor, *rest: Tensor | float | None) -> Tensor:
    """The module's call. It counts its batches, and a momentum of None averages over them all."""
    if isinstance(input, Tensor) and input.ndim not in (2, 3):
        raise ValueError(f"expected 2D or 3D input (got {input.ndim}D input)")
    return _counted_batch_norm(input, *rest)  # type: ignore[arg-type]


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Gives each channel of (N, C, ...) mean 0 and variance 1, then scales and shifts.

    In training it uses the batch's statistics, and moves the running ones towards them in place.
    """
    options = training, as_number("momentum", momentum), eps
    return _counted_batch_norm(input, weight, bias, running_mean, running_var, None, *options)
