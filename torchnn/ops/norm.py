"""What the norms share. They differ only in which elements have a mean and a variance in common.

    n = (x - mean) r, with r = 1 / sqrt(variance + eps)        y = f(n w + b)

f is an activation or "none". With g the gradient of n w + b:

    P(h) = r (h - mean(h) - n mean(h n))
    dx = P(g w)        dw = Σ g n        db = Σ g

P is the Jacobian of n. It is symmetric, so the jvp uses it too. RMSNorm subtracts no mean, and so
has no mean(h). In evaluation BatchNorm's statistics are constants, and P(h) = r h.

Backward computes n again from x and the `statistics`. Those have a column for each row of x, or in
BatchNorm for each channel. Their rows are r; then, but for RMSNorm, the mean and what rounding took
from it; then, for BatchNorm, the unbiased variance.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from torchnn.core import checks
from torchnn.core.activation import activated, reads_input, times_slope
from torchnn.core.autocast import autocast_dtype, cast
from torchnn.core.dtypes import COMPUTE_DTYPE, widen
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.internals import is_recording_for_export, is_watched
from torchnn.core.kernel import Grads, Kernel, add, kernel
from torchnn.core.options import as_integer
from torchnn.core.run import run
from torchnn.ops.dropout import apply_dropout

INVERSE_STD, MEAN, VARIANCE = 0, 1, 3  # rows of the statistics
NORMS: dict[str, type["NormFunction"]] = {}  # by kind

# The key and the probability of a dropout after the activation. Only plain CPU tensors that nothing
# is watching may have one.
Dropout = tuple[Tensor, float]


class Running(NamedTuple):
    """BatchNorm's buffers."""

    mean: Tensor
    variance: Tensor
    batches: Tensor | None = None


class Norm(NamedTuple):
    """One call of a norm, without its tensors. The features are x's last dimension, or in
    BatchNorm its second.
    """

    kind: str  # "layer", "rms" or "batch"
    eps: float
    # The rest is BatchNorm's.
    training: bool = True  # whether the statistics are x's own, and not the running ones
    momentum: float | None = 0.1  # None for the plain average of all batches
    # PyTorch's op saves the running statistics and changes them without telling autograd. If we
    # told it, backward would fail for an earlier call that PyTorch had made with the same buffers.
    bumps_versions: bool = True

    def versioned(self, running: Running) -> list[Tensor]:
        """The buffers whose versions move in training."""
        return [t for t in (running if self.bumps_versions else running[2:]) if t is not None]

    def forward(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running | None,
        activation: str = "none",
        dropout: Dropout | None = None,
    ) -> Sequence[Tensor]:
        """y and the statistics. In training it updates `running`."""
        compute = NORMS[self.kind].forward_kernel
        args: Sequence[object] = x, weight, bias, self.eps, activation
        if self.kind == "batch":
            args = *args, *(running[:2] if running and not self.training else (None, None))
        results = NotImplemented if dropout is None else compute.cpu(*args, dropout)
        y, statistics = compute(*args) if results is NotImplemented else results
        if dropout and results is NotImplemented:
            y = apply_dropout(y, *dropout)
        if not self.training:
            return y, statistics
        if running and x.numel():
            track_batch(statistics, *running, self.momentum)
            if not is_watched():
                increment_version(self.versioned(running))
        elif running and running.batches is not None:
            running.batches.add_(1)
        return y, statistics

    def backward(
        self,
        grad: Tensor,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Tensor,
        activation: str,
        needs: Sequence[bool],
        dropout: Dropout | None = None,
    ) -> Grads:
        """The gradients of x, the weight and the bias. Only an activation needs `bias`."""
        compute = NORMS[self.kind].backward_kernel
        args: Sequence[object] = x, weight, bias, statistics, self.eps, activation, needs
        args = (*args, self.training) if self.kind == "batch" else args
        if dropout and not (torch.is_grad_enabled() or is_watched()):
            grads = compute.cpu(grad, *args, dropout)
            if grads is not NotImplemented:
                return grads
        return compute(apply_dropout(grad, *dropout) if dropout else grad, *args)

    def jvp(
        self,
        dots: Sequence[Tensor | None],
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        statistics: Tensor,
        activation: str = "none",
    ) -> Tensor:
        """The tangent of y from those of x, the weight and the bias, where None is zero."""
        x_dot, weight_dot, bias_dot = dots
        n, r, _ = _standardize(self, x, statistics)
        z_dot = torch.zeros_like(n) if x_dot is None else _project(self, _rows(self, x_dot), n, r)
        z_dot = _affine(z_dot, weight, bias_dot)
        z_dot = z_dot if weight_dot is None else z_dot + n * weight_dot
        return _like(self, _through_activation(z_dot, n, weight, bias, activation), x)


# Making a Norm takes several times as long as looking it up. Dynamo cannot trace this.
remembered = lru_cache(Norm)


# ---- The formulas. They work with the features last, where the parameters broadcast.


def _rows(norm: Norm, x: Tensor) -> Tensor:
    return widen(x.movedim(1, -1) if norm.kind == "batch" else x)


def _like(norm: Norm, rows: Tensor, x: Tensor) -> Tensor:
    """Undoes `_rows`. A Function's output could not be changed in place if it were a view."""
    if norm.kind == "batch" and x.ndim > 2:
        return rows.movedim(-1, 1).to(x.dtype).clone(memory_format=torch.contiguous_format)
    return rows.to(x.dtype).contiguous()


def _mean(norm: Norm, rows: Tensor) -> Tensor:
    return checks.as_rows(rows).mean(0) if norm.kind == "batch" else rows.mean(-1, keepdim=True)


def _standardize(
    norm: Norm, x: Tensor, fixed: Tensor | Sequence[Tensor]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """n, r and the other statistics. Training computes them anew, so that they have derivatives."""
    d = _rows(norm, x)
    others: list[Tensor] = []
    if not norm.training:
        return (d - fixed[MEAN]) * fixed[INVERSE_STD], fixed[INVERSE_STD], [*fixed[1:]]
    if norm.kind != "rms":
        d = d - (mean := _mean(norm, d.detach()))
        d = d - (rest := _mean(norm, d))
        others += mean, rest
    variance = _mean(norm, d * d)
    if norm.kind == "batch":
        count = prod(d.shape[:-1])
        others.append(variance * count / (count - 1))
    r = (variance + norm.eps).rsqrt()
    return d * r, r, others


def _affine(n: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    n = n if weight is None else n * weight
    return n if bias is None else n + bias


def _project(norm: Norm, h: Tensor, n: Tensor, r: Tensor) -> Tensor:
    if norm.training:
        h = (h if norm.kind == "rms" else h - _mean(norm, h)) - n * _mean(norm, h * n)
    return h * r


def _through_activation(
    grad: Tensor, n: Tensor, weight: Tensor | None, bias: Tensor | None, activation: str
) -> Tensor:
    if activation == "none":  # which needs no z
        return grad
    z = _affine(n, weight, bias)
    return times_slope(activation, grad, z if reads_input(activation) else activated(activation, z))


def forward_formula(
    norm: Norm,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str,
    fixed: Sequence[Tensor] = (),
) -> list[Tensor]:
    n, r, others = _standardize(norm, x, fixed)
    y = activated(activation, _affine(n, weight, bias))
    return [_like(norm, y, x), torch.stack([each.detach().flatten() for each in (r, *others)])]


class _Tie(torch.autograd.Function):
    """A value that requires grad if `x` or `weight` does. PyTorch's parameter gradients
    do, so a penalty on one can be differentiated even when it is a constant.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, x: Tensor, weight: Tensor | None) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


def backward_formula(
    norm: Norm,
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    statistics: Tensor,
    activation: str,
    needs: Sequence[bool],
) -> Grads:
    n, r, _ = _standardize(norm, x, statistics)
    g = _through_activation(_rows(norm, grad), n, weight, bias, activation)
    dtype = n.dtype if weight is None else weight.dtype

    def total(terms: Tensor) -> Tensor:
        value = checks.as_rows(terms).sum(0).to(dtype)
        is_tied = not is_watched() and checks.is_tracked(x, weight)
        return _Tie.apply(value, x, weight) if is_tied else value

    return (
        _like(norm, _project(norm, _affine(g, weight, None), n, r), x) if needs[0] else None,
        total(g * n) if needs[1] else None,
        total(g) if needs[2] else None,
    )


def empty_results(x: Tensor, statistics: int, groups: int) -> list[Tensor]:
    return [x.new_empty(x.shape), x.new_empty(statistics, groups, dtype=COMPUTE_DTYPE[x.dtype])]


def empty_grads(x: Tensor, weight: Tensor | None, dim: int, needs: Sequence[bool]) -> Grads:
    dtype = COMPUTE_DTYPE[x.dtype] if weight is None else weight.dtype
    vectors = [x.new_empty(x.shape[dim], dtype=dtype) if need else None for need in needs[1:]]
    return x.new_empty(x.shape) if needs[0] else None, *vectors


@kernel(cpu=_C.track_batch)
def track_batch(
    statistics: Tensor,
    mean: Tensor,
    variance: Tensor,
    batches: Tensor | None,
    momentum: float | None,
) -> None:
    """Counts a batch, and moves the running statistics towards its own."""
    share: Tensor | float = momentum or 0.0
    if batches is not None:
        batches.add_(1)
        share = batches.to(statistics.dtype).reciprocal() if momentum is None else share
    for running, latest in (mean, statistics[MEAN]), (variance, statistics[VARIANCE]):
        running.copy_(widen(running) * (1 - share) + latest * share)


class NormFunction(Function):
    """A subclass sets the kind and the two kernels."""

    returns_intermediates = True
    kind: ClassVar[str]
    forward_kernel: ClassVar[Kernel[..., list[Tensor]]]
    backward_kernel: ClassVar[Kernel[..., Grads]]

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            NORMS[cls.kind] = cls
        super().__init_subclass__()

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running: Running | None,
        norm: Norm,
        activation: str = "none",
        dropout: Dropout | None = None,
    ) -> tuple[Tensor, ...]:
        y, statistics = norm.forward(x, weight, bias, running, activation, dropout)
        needs, is_activated = ctx.needs_input_grad, activation != "none"
        # An activation's slope needs the bias. PyTorch lets that change before backward, so a copy
        # is saved. Whatever gradient a second derivative sends to the copy is the bias's.
        copies = [bias.clone()] if bias is not None and is_activated and True in needs else []
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(statistics)
        # Only RMSNorm's twin lets go of a weight that it does not need.
        keeps_weight = needs[0] or is_activated or norm.kind != "rms"
        ctx.save_for_backward(x, weight if keeps_weight else None, statistics, *copies)
        ctx.norm, ctx.activation, ctx.dropout = norm, activation, dropout
        return y, statistics, *copies

    @staticmethod
    def backward(
        ctx: Any, grad: Tensor | None, _: None = None, grad_copy: Tensor | None = None
    ) -> Grads:
        x, weight, statistics, bias = (*ctx.saved_tensors, None)[:4]
        needs, grads = ctx.needs_input_grad[:3], (None,) * 3
        if grad is not None:
            grads = ctx.norm.backward(
                grad, x, weight, bias, statistics, ctx.activation, needs, ctx.dropout
            )
        return *grads[:2], add(grads[2], grad_copy) if needs[2] else None, *[None] * 4

    @staticmethod
    def jvp(ctx: Any, *dots: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, statistics, bias = (*ctx.saved_tensors, None)[:4]
        y_dot = ctx.norm.jvp(dots[:3], x, weight, bias, statistics, ctx.activation)
        return (y_dot, None) if bias is None else (y_dot, None, dots[2])


# ---- Checks.


def is_for_twin(input: object, *vectors: object) -> bool:
    """Exporters, nested and sharded tensors and per-sample weights know PyTorch's op by name."""
    if is_recording_for_export() or getattr(input, "is_nested", False):
        return True
    tensors = input, *vectors
    return checks.is_distributed(*tensors) or any(map(checks.has_torch_function, tensors))


def check_vectors(input: Tensor, shape: tuple[int, ...], **vectors: Tensor | None) -> None:
    """They have one dtype: the input's, or float32 beside half precision."""
    allowed = input.dtype, COMPUTE_DTYPE[input.dtype]
    first = None
    for name, vector in vectors.items():
        if vector is None:
            continue
        checks.beside(name, vector, input)
        if vector.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(vector.shape)}")
        if vector.dtype not in allowed:
            raise TypeError(f"{name} is {vector.dtype}, but input is {input.dtype}")
        first = first or (name, vector.dtype)
        if vector.dtype is not first[1]:
            raise TypeError(f"{name} is {vector.dtype}, but {first[0]} is {first[1]}")


def over_last_dimensions(
    norm: Norm, input: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    """Checks the arguments of LayerNorm or RMSNorm, and applies it to the dimensions as one."""
    if not isinstance(shape, Sequence):
        raise TypeError(f"normalized_shape must be a sequence, got {type(shape).__name__}")
    shape = tuple(
        size if isinstance(size, torch.SymInt) else as_integer("normalized_shape", size)
        for size in shape
    )
    if not shape or input.shape[-len(shape) :] != shape:
        raise ValueError(
            f"normalized_shape must be the last dimensions of input, {tuple(input.shape)}, "
            f"got {shape}"
        )
    if not input.is_cpu and autocast_dtype(input):
        input = cast(input, torch.float32)
        weight, bias = cast(weight, torch.float32), cast(bias, torch.float32)
    check_vectors(input, shape, weight=weight, bias=bias)
    if len(shape) == 1:
        return run(NORMS[norm.kind], input, weight, bias, None, norm)
    flat = [None if each is None else each.flatten(-len(shape)) for each in (input, weight, bias)]
    return run(NORMS[norm.kind], *flat, None, norm).view(input.shape)
