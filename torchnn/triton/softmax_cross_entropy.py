"""Launches the softmax loss's Triton kernels."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.options import LossOptions
from torchnn.core.targets import count_positions, empty_statistics
from torchnn.triton import loss_kernels

TILE = 4096  # elements that a program holds at once
# Device assertions are compiled only under `debug`, which alone would also check every addition.
LAUNCH_OPTIONS = {"num_warps": 8, "debug": True, "sanitize_overflow": False}


def _strides(prefix: str, scores: Tensor) -> dict[str, int]:
    row, klass, inner = (*scores.stride(), 0)[:3]
    return {f"{prefix}_row": row, f"{prefix}_class": klass, f"{prefix}_inner": inner}


def _arguments(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    shard: Sequence[int] | None,
) -> dict[str, object]:
    """What both kernels take."""
    rows, classes, inner = (*logits.shape, 1, 1)[:3]
    first_class, total_classes = shard or (0, classes)
    has_labels = target.dtype is torch.int64
    # A Function may be called directly, and no mistake must let a kernel leave its tensors.
    if not (
        logits.dim() in (2, 3)
        and logits.dtype in COMPUTE_DTYPE
        and target.shape == ((rows, *logits.shape[2:]) if has_labels else logits.shape)
        and (weight is None or weight.shape == (total_classes,))
        and 0 <= first_class <= total_classes - classes
    ):
        raise ValueError("an operand has the wrong shape or dtype")
    # A tile is long in the direction in which memory is contiguous.
    tile_classes = min(triton.next_power_of_2(classes), TILE if logits.stride(1) == 1 else 32)
    return {
        "logits": logits,
        "labels": target.contiguous() if has_labels else None,
        "probabilities": None if has_labels else target,
        "weight": None if weight is None else weight.contiguous(),
        "positions": rows * inner,
        "inner": inner,
        "classes": classes,
        "first_class": first_class,
        "total_classes": total_classes,
        "ignore_index": options.ignore_index,
        **_strides("x", logits),
        **_strides("t", logits if has_labels else target),
        "smoothing": options.label_smoothing,
        "scale": options.logit_scale,
        "softcap": options.softcap,
        "z_loss": options.z_loss,
        "REAL": tl.float64 if logits.dtype is torch.float64 else tl.float32,
        "SMOOTHED": options.label_smoothing != 0,
        "SCALED": options.logit_scale != 1,
        "CAPPED": options.softcap != 0,
        "POSITIONS": min(TILE // tile_classes, 256),
        "CLASSES": tile_classes,
    }


def launch(kernel: triton.JITFunction, programs: int, **arguments: object) -> None:
    # Triton launches on the current device's current stream.
    with torch.cuda.device_of(arguments["logits"]):
        kernel[(programs,)](**arguments, **LAUNCH_OPTIONS)


def softmax_cross_entropy_forward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    keep: int,
    shard: Sequence[int] | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    arguments = _arguments(logits, target, weight, options, shard)
    positions = count_positions(logits)
    results = logits.new_empty(2, positions, dtype=COMPUTE_DTYPE[logits.dtype])
    statistics = empty_statistics(logits) if keep >= 1 else None
    copy = torch.empty_like(logits) if keep >= 2 else None
    launch(
        loss_kernels.loss_forward,
        triton.cdiv(positions, arguments["POSITIONS"]),
        results=results,
        statistics=statistics,
        copy=copy,
        **_strides("copy", logits if copy is None else copy),
        **arguments,
    )
    divisor: Tensor | int = 1
    if options.reduction == "none":
        # A Function must not return a view.
        loss = results[0].view(logits.shape[0], *logits.shape[2:]).clone()
    elif options.reduction == "sum":
        loss = results[0].sum()
    else:
        total, divisor = results.sum(1)
        loss = total / divisor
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
    arguments = _arguments(logits, target, weight, options, shard)
    grad_logits = logits if may_overwrite else torch.empty_like(logits)
    g_row, g_inner = (*grad.stride(), 0, 0)[:2]
    programs = triton.cdiv(arguments["positions"], arguments["POSITIONS"])
    programs *= triton.cdiv(arguments["classes"], arguments["CLASSES"])
    launch(
        loss_kernels.loss_backward,
        programs,
        grad_logits=grad_logits,
        grad=grad,
        statistics=statistics,
        g_row=g_row,
        g_inner=g_inner,
        **_strides("out", grad_logits),
        **arguments,
    )
    return grad_logits
