"""Log-probabilities and entropy in Triton, with the algebra of the C++ kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.options import LossOptions
from torchnn.triton.launch import in_one_layout, launch, logit_transform, require
from torchnn.triton.rows import (
    exp,
    lowest,
    normalize,
    place,
    read_labels,
    read_logits,
    row_sum,
    tile,
    weigh,
)


# fmt: off
@triton.jit(do_not_specialize=["positions", "ignore_index"])
def log_probs_and_entropy(
    log_probs, entropies, grad_logits, labels, ignore_index,
    scale: tl.float64, softcap: tl.float64, SCALED: tl.constexpr, CAPPED: tl.constexpr,
    logits, positions, inner, classes, row_stride, class_stride, inner_stride,
    REAL: tl.constexpr, POSITIONS: tl.constexpr, CLASSES: tl.constexpr, PARTS: tl.constexpr,
):
    # fmt: on
    """Writes `log_probs` and `entropies`. Given `grad_logits`, it reads their gradients there."""
    scale, softcap = tl.full((), scale, REAL), tl.full((), softcap, REAL)
    position, exists, start = place(positions, inner, row_stride, inner_stride, POSITIONS)
    label, kept, is_in_range = read_labels(labels, position, exists, classes, ignore_index)

    total = tl.zeros((POSITIONS, 1), REAL)
    peak, weighted_gap = lowest(total), total  # Σ e^(z - max) (max - z)
    for part in tl.static_range(PARTS):
        done = 0
        while done < (1 if part else classes):
            at, _klass, is_class, _count = tile(
                start, classes, class_stride, done, part, PARTS, CLASSES
            )
            z, _slope = read_logits(logits + at, kept & is_class, scale, softcap, SCALED, CAPPED)
            old_peak, old_total = peak, total
            peak, total = normalize(peak, total, z)
            weighted_gap = weigh(exp(old_peak - peak), weighted_gap + old_total * (peak - old_peak))
            weighted_gap += row_sum(weigh(exp(z - peak), peak - z))
            done += CLASSES
    log_total = tl.where(is_in_range, tl.log(total), float("nan"))
    entropy = log_total + weighted_gap / total

    if grad_logits is None:
        at_label = logits + start + label * class_stride
        z_label, _label_slope = read_logits(
            at_label, kept & is_in_range, scale, softcap, SCALED, CAPPED
        )
        tl.store(log_probs + position, tl.where(kept, z_label - peak - log_total, 0.0), exists)
        tl.store(entropies + position, tl.where(kept, entropy, 0.0), exists)
    else:
        grad_log_prob = tl.load(log_probs + position, kept, 0.0).to(REAL)
        grad_entropy = tl.load(entropies + position, kept, 0.0).to(REAL)
        counts = (grad_log_prob != 0) | (grad_entropy != 0)
        tl.debug_barrier()  # several warps read a small tile, and one of them overwrites it
        for part in tl.static_range(PARTS):
            done = 0
            while done < (1 if part else classes):
                at, klass, is_class, _count = tile(
                    start, classes, class_stride, done, part, PARTS, CLASSES
                )
                z, slope = read_logits(logits + at, kept & is_class, scale, softcap, SCALED, CAPPED)
                log_p = z - peak - log_total
                dz = -weigh(exp(log_p), grad_log_prob + grad_entropy * (log_p + entropy))
                dz = tl.where(klass == label.to(tl.int32), dz + grad_log_prob, dz)
                tl.store(grad_logits + at, tl.where(counts, dz * slope, 0.0), exists & is_class)
                done += CLASSES


def _launch(
    logits: Tensor, target: Tensor, options: LossOptions, out: Tensor | None, **by_row: Tensor
) -> None:
    require(logits.dim() == 2 and target.dtype is torch.int64)
    require(all(t.shape == logits.shape[:1] for t in (target, *by_row.values())))
    launch(
        log_probs_and_entropy,
        logits,
        **{name: tensor.contiguous() for name, tensor in by_row.items()},
        grad_logits=out,
        labels=target.contiguous(),
        ignore_index=options.ignore_index,
        **logit_transform(options),
    )


def log_probs_forward(
    logits: Tensor, target: Tensor, options: LossOptions
) -> tuple[Tensor, Tensor]:
    [logits] = in_one_layout(logits, allocates=False)
    log_probs = logits.new_empty(len(logits), dtype=COMPUTE_DTYPE[logits.dtype])
    entropy = torch.empty_like(log_probs)
    _launch(logits, target, options, None, log_probs=log_probs, entropies=entropy)
    return log_probs, entropy


def log_probs_backward(
    logits: Tensor,
    target: Tensor,
    options: LossOptions,
    grad_log_probs: Tensor,
    grad_entropy: Tensor,
    may_overwrite: bool,
) -> Tensor:
    [logits] = in_one_layout(logits, allocates=not may_overwrite)
    out = logits if may_overwrite else torch.empty_like(logits)
    _launch(logits, target, options, out, log_probs=grad_log_probs, entropies=grad_entropy)
    return out
