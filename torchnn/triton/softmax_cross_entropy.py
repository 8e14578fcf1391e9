"""The softmax loss in Triton, with the algebra of the C++ kernel:

q = w ((1 - smoothing) t + smoothing / C)      total_weight = Σ q
weighted_gap = Σ q (max - z)                   lse = max + ln(sum)

loss     = weighted_gap + total_weight ln(sum) + z_loss lse²
dloss/dz = (total_weight + 2 z_loss lse) p - q
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchnn.core import targets
from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.options import LossOptions
from torchnn.core.targets import KEEP_COPY, KEEP_STATISTICS
from torchnn.triton.launch import in_one_layout, launch, logit_transform, require
from torchnn.triton.rows import (
    exp,
    lowest,
    normalize,
    offset_of,
    place,
    read_labels,
    read_logits,
    row_sum,
    tile,
    weigh,
)


@triton.jit
def _dense_weights(probabilities, weight, smoothing, total_classes, offsets, klass, is_class, kept):
    """The part of q that is not on a label. Under smoothing alone it is one number."""
    q = smoothing / total_classes
    if probabilities is not None:
        q += (1 - smoothing) * tl.load(probabilities + offsets, kept & is_class).to(smoothing.dtype)
    if weight is not None:
        q *= tl.load(weight + klass, is_class).to(smoothing.dtype)
    return q


# fmt: off
@triton.jit(do_not_specialize=["positions", "first_class", "total_classes", "ignore_index"])
def softmax_loss(
    results, statistics, copy, grad_logits, grad, grad_row_stride, grad_inner_stride, divisor,
    labels, probabilities, weight, first_class, total_classes, ignore_index,
    smoothing: tl.float64, z_loss: tl.float64, SMOOTHED: tl.constexpr,
    scale: tl.float64, softcap: tl.float64, SCALED: tl.constexpr, CAPPED: tl.constexpr,
    logits, positions, inner, classes, row_stride, class_stride, inner_stride,
    REAL: tl.constexpr, POSITIONS: tl.constexpr, CLASSES: tl.constexpr, PARTS: tl.constexpr,
):
    # fmt: on
    """Goes forward if given `results`, and backward if given `grad_logits`, which may be `logits`.

    `results` holds two arrays: each position's loss, and its share of the mean's divisor.
    A `grad` or a `divisor` of None is 1.
    """
    smoothing, z_loss = tl.full((), smoothing, REAL), tl.full((), z_loss, REAL)
    scale, softcap = tl.full((), scale, REAL), tl.full((), softcap, REAL)
    position, exists, start = place(positions, inner, row_stride, inner_stride, POSITIONS)
    kept, share = exists, tl.full((POSITIONS, 1), 1, REAL)
    if labels is not None:
        label, kept, is_in_range = read_labels(
            labels, position, exists, total_classes, ignore_index
        )
        if weight is not None:
            share = tl.load(weight + label, kept & is_in_range, 0.0).to(REAL)
        share = tl.where(kept, tl.where(is_in_range, share, float("nan")), 0.0)
        label -= first_class

    if results is not None:
        total = tl.zeros((POSITIONS, 1), REAL)
        peak, total_weight, weighted_gap = lowest(total), total, total
        for part in tl.static_range(PARTS):
            done = 0
            while done < (1 if part else classes):
                at, klass, is_class, count = tile(
                    start, classes, class_stride, done, part, PARTS, CLASSES
                )
                inside = kept & is_class
                z, _slope = read_logits(logits + at, inside, scale, softcap, SCALED, CAPPED)
                if copy is not None:
                    x = tl.where(kept, tl.load(logits + at, inside), 0)
                    tl.store(copy + at, x, exists & is_class)
                old_peak = peak
                peak, total = normalize(peak, total, z)
                if SMOOTHED or probabilities is not None:
                    q = _dense_weights(
                        probabilities, weight, smoothing, total_classes,
                        at, first_class + klass, is_class, kept,
                    )
                    weighted_gap += weigh(total_weight, peak - old_peak)
                    if probabilities is None and weight is None:
                        weighted_gap += q * row_sum(tl.where(inside, peak - z, 0.0))
                        total_weight += q * count
                    else:
                        q = tl.where(inside, q, 0.0)
                        weighted_gap += row_sum(weigh(q, peak - z))
                        total_weight += row_sum(q)
                done += CLASSES

        if labels is not None:
            is_here = kept & (label >= 0) & (label < classes)
            at_label = logits + start + label * class_stride
            z_label, _label_slope = read_logits(at_label, is_here, scale, softcap, SCALED, CAPPED)
            label_weight = tl.where(is_here | (share != share), (1 - smoothing) * share, 0.0)
            weighted_gap += weigh(label_weight, peak - z_label)
            total_weight += label_weight

        lse = peak + tl.log(total)
        loss = weighted_gap + total_weight * tl.log(total) + weigh(z_loss, lse * lse)
        tl.store(results + position, tl.where(kept, loss, 0.0), exists)
        tl.store(results + positions + position, share, exists)
        if statistics is not None:
            saved = statistics + position
            tl.store(saved, peak, exists)
            tl.store(saved + positions, total, exists)
            tl.store(saved + positions + positions, total_weight, exists)
            tl.store(saved + positions + positions + positions, weighted_gap, exists)
    else:
        saved = statistics + position
        peak, total = tl.load(saved, kept, 0.0), tl.load(saved + positions, kept, 1.0)
        total_weight = tl.load(saved + positions + positions, kept, 0.0)

    if grad_logits is not None:
        upstream = tl.full((POSITIONS, 1), 1, REAL)
        if grad is not None:
            at_grad = offset_of(position, inner, grad_row_stride, grad_inner_stride)
            upstream = tl.load(grad + at_grad, kept, 0.0).to(REAL)
        if divisor is not None:
            upstream /= tl.load(divisor)
        factor = (total_weight + weigh(2 * z_loss, peak + tl.log(total))) / total
        for part in tl.static_range(PARTS):
            done = 0
            while done < (1 if part else classes):
                at, klass, is_class, _count = tile(
                    start, classes, class_stride, done, part, PARTS, CLASSES
                )
                z, slope = read_logits(logits + at, kept & is_class, scale, softcap, SCALED, CAPPED)
                dz = factor * exp(z - peak)
                if SMOOTHED or probabilities is not None:
                    dz -= _dense_weights(
                        probabilities, weight, smoothing, total_classes,
                        at, first_class + klass, is_class, kept,
                    )
                if labels is not None:
                    dz = tl.where(klass == label.to(tl.int32), dz - (1 - smoothing) * share, dz)
                dz *= upstream
                if SCALED or CAPPED:
                    dz *= slope
                tl.store(grad_logits + at, tl.where(kept, dz, 0.0), exists & is_class)
                done += CLASSES


# fmt: off
@triton.jit(do_not_specialize=["positions"])
def scale_rows(
    out, grad, grad_row_stride, grad_inner_stride, IN_PLACE: tl.constexpr,
    logits, positions, inner, classes, row_stride, class_stride, inner_stride,
    REAL: tl.constexpr, POSITIONS: tl.constexpr, CLASSES: tl.constexpr, PARTS: tl.constexpr,
):
    # fmt: on
    """Multiplies a finished gradient by its upstream. In place, the usual 1 costs nothing."""
    position, exists, start = place(positions, inner, row_stride, inner_stride, POSITIONS)
    at_grad = offset_of(position, inner, grad_row_stride, grad_inner_stride)
    upstream = tl.load(grad + at_grad, exists, 1.0).to(REAL)
    if IN_PLACE:  # noqa: SIM102 (this one is decided when compiling)
        if tl.max((upstream != 1).to(tl.int32)) == 0:
            return
    for part in tl.static_range(PARTS):
        done = 0
        while done < (1 if part else classes):
            at, _klass, is_class, _count = tile(
                start, classes, class_stride, done, part, PARTS, CLASSES
            )
            gradient = tl.load(logits + at, exists & is_class).to(REAL)
            tl.store(out + at, weigh(gradient, upstream), exists & is_class)
            done += CLASSES


# ---- The launchers.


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
    logits, target = _operands(logits, target, keep == KEEP_COPY)
    results = _empty_results(logits)
    statistics = targets.empty_statistics(logits) if keep >= KEEP_STATISTICS else None
    copy = torch.empty_like(logits) if keep == KEEP_COPY else None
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
