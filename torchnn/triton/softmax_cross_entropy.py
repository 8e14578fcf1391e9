"""Launches the softmax loss's Triton kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchnn.core import targets
from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.options import LossOptions
from torchnn.triton.launch import in_one_layout, launch, logit_transform, require
from torchnn.triton.loss_kernels import scale_rows, softmax_loss


def _operands(logits: Tensor, target: Tensor, allocates: bool) -> Sequence[Tensor]:
    if target.dtype is not torch.int64:
        return in_one_layout(logits, target, allocates=allocates)
    require(target.shape == logits.shape[:1] + logits.shape[2:])
    return *in_one_layout(logits, allocates=allocates), target.contiguous()


def _upstream(grad: Tensor | None) -> dict[str, object]:
    row, inner = (0, 0) if grad is None else (*grad.stride(), 0, 0)[:2]
    return {"grad": grad, "grad_row_stride": row, "grad_inner_stride": inner}


def _launch(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    shard: Sequence[int] | None,
    grad: Tensor | None = None,
    **tensors: Tensor | None,
) -> None:
    classes, has_labels = logits.shape[1], target.dtype is torch.int64
    first_class, total_classes = shard or (0, classes)
    require(weight is None or weight.shape == (total_classes,))
    require(0 <= first_class <= total_classes - classes)
    launch(
        softmax_loss,
        logits,
        **dict.fromkeys(["results", "statistics", "copy", "grad_logits", "divisor"]) | tensors,
        **_upstream(grad),
        labels=target if has_labels else None,
        probabilities=None if has_labels else target,
        weight=None if weight is None else weight.contiguous(),
        first_class=first_class,
        total_classes=total_classes,
        ignore_index=options.ignore_index,
        smoothing=options.label_smoothing,
        z_loss=options.z_loss,
        SMOOTHED=options.label_smoothing != 0,
        **logit_transform(options),
    )


def _empty_results(logits: Tensor) -> Tensor:
    return logits.new_empty(2, targets.count_positions(logits), dtype=COMPUTE_DTYPE[logits.dtype])


def _reduced(results: Tensor, logits: Tensor, reduction: str) -> tuple[Tensor, Tensor | int]:
    """The loss, and what it was divided by."""
    if reduction == "none":  # a Function must not return a view
        return results[0].view(logits.shape[0], *logits.shape[2:]).clone(), 1
    total, divisor = results.sum(1)
    return (total / divisor, divisor) if reduction == "mean" else (total.clone(), 1)


def softmax_cross_entropy_forward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    keep: int,
    shard: Sequence[int] | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    logits, target = _operands(logits, target, keep >= 2)
    results = _empty_results(logits)
    statistics = targets.empty_statistics(logits) if keep >= 1 else None
    copy = torch.empty_like(logits) if keep >= 2 else None
    _launch(
        logits, target, weight, options, shard, results=results, statistics=statistics, copy=copy
    )
    loss, divisor = _reduced(results, logits, options.reduction)
    if statistics is not None:
        statistics[-1].fill_(divisor)
    return loss, statistics, copy


def softmax_cross_entropy_backward(
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    statistics: Tensor,
    may_overwrite: bool,
    shard: Sequence[int] | None,
) -> Tensor:
    logits, target = _operands(logits, target, not may_overwrite)
    out = logits if may_overwrite else torch.empty_like(logits)
    saved = {"statistics": statistics, "divisor": statistics[-1]}
    _launch(logits, target, weight, options, shard, grad, grad_logits=out, **saved)
    return out


def softmax_cross_entropy_with_gradient(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
) -> tuple[Tensor, Tensor]:
    logits, target = _operands(logits, target, True)
    results, out, divisor = _empty_results(logits), torch.empty_like(logits), None
    if options.reduction == "mean":
        count = targets.mean_divisor(target, weight, options, results.dtype)
        divisor = count if isinstance(count, Tensor) else results.new_full((), count)
    _launch(
        logits, target, weight, options, None, results=results, grad_logits=out, divisor=divisor
    )
    return _reduced(results, logits, options.reduction)[0], out


def scale_gradient(gradient: Tensor, grad: Tensor, may_overwrite: bool) -> Tensor:
    [gradient] = in_one_layout(gradient, allocates=not may_overwrite)
    out = gradient if may_overwrite else torch.empty_like(gradient)
    launch(scale_rows, gradient, out=out, **_upstream(grad), IN_PLACE=may_overwrite)
    return out
