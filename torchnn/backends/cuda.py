"""CUDA: the softmax loss in Triton, and matrix products by cuBLAS through torch."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchnn.backends import triton_kernels
from torchnn.backends.eager import Eager, allocate_statistics
from torchnn.dtypes import COMPUTE_DTYPE
from torchnn.options import LossOptions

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
    shard: tuple[int, int] | None,
) -> dict[str, Any]:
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


class Cuda(Eager):
    # Large enough for full-speed products, and for few passes over the weight gradient.
    chunk_bytes = 1 << 30

    def launch(self, kernel: Any, programs: int, **arguments: Any) -> None:
        # Triton launches on the current device's current stream.
        with torch.cuda.device_of(arguments["logits"]):
            kernel[(programs,)](**arguments, **LAUNCH_OPTIONS)

    def loss(
        self,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
        keep: bool,
        shard: tuple[int, int] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        arguments = _arguments(logits, target, weight, options, shard)
        shape = (logits.shape[0], *logits.shape[2:])
        results = logits.new_empty(2, arguments["positions"], dtype=COMPUTE_DTYPE[logits.dtype])
        statistics = allocate_statistics(logits) if keep else None
        programs = triton.cdiv(arguments["positions"], arguments["POSITIONS"])
        self.launch(
            triton_kernels.loss_forward,
            programs,
            results=results,
            statistics=statistics,
            **arguments,
        )
        divisor: Any = 1
        if options.reduction == "none":
            loss = results[0].view(shape).clone()  # a Function must not return a view
        elif options.reduction == "sum":
            loss = results[0].sum()
        else:
            total, divisor = results.sum(1)
            loss = total / divisor
        if statistics is not None:
            statistics[-1].fill_(divisor)
        return loss, statistics

    def loss_backward(
        self,
        grad: Tensor,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        options: LossOptions,
        statistics: Any,
        in_place: bool = False,
        shard: tuple[int, int] | None = None,
    ) -> Tensor:
        arguments = _arguments(logits, target, weight, options, shard)
        grad_logits = logits if in_place else torch.empty_like(logits)
        g_row, g_inner = (*grad.stride(), 0, 0)[:2]
        programs = triton.cdiv(arguments["positions"], arguments["POSITIONS"])
        programs *= triton.cdiv(arguments["classes"], arguments["CLASSES"])
        self.launch(
            triton_kernels.loss_backward,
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

    # ---- The chunked head.

    def product_to_widen(self, left: Tensor, right: Tensor) -> Tensor:
        # cuBLAS can give its float32 sums unrounded.
        return torch.mm(left, right, out_dtype=torch.float32) if left.is_cuda else left @ right

    def can_count_rows(self, labels: Tensor) -> bool:
        # Counting waits for the device, which a CUDA graph cannot do.
        return not (labels.is_cuda and torch.cuda.is_current_stream_capturing())


cuda = Cuda()
