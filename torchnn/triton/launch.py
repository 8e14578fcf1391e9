"""Launches a kernel that is written on `rows.py`."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.options import LossOptions

TILE = 4096  # elements that a program holds at once
STRIDED_TILE_CLASSES = 32  # if classes lie apart, a tile is long across the positions instead
MOST_POSITIONS = 256
FEWEST_CLASSES_IN_PARTS = 512  # in shorter rows, vector loads do not pay for a second tile
# Device assertions are compiled only under `debug`, which alone would also check every addition.
OPTIONS = {"num_warps": 8, "debug": True, "sanitize_overflow": False, "enable_fp_fusion": True}


def require(is_right: bool) -> None:
    """A Function may be called directly, and no mistake must let a kernel leave its tensors."""
    if not is_right:
        raise ValueError("an operand has the wrong shape or dtype")


def in_one_layout(*scores: Tensor, allocates: bool) -> Sequence[Tensor]:
    """The tensors with equal strides. If a result is allocated, `empty_like` gives those too."""
    first = scores[0]
    require(first.dim() in (2, 3))
    require(all(t.shape == first.shape and t.dtype in COMPUTE_DTYPE for t in scores))
    strides = (torch.empty_like(first, device="meta") if allocates else first).stride()
    return (
        scores if all(t.stride() == strides for t in scores) else [t.contiguous() for t in scores]
    )


def logit_transform(options: LossOptions) -> dict[str, object]:
    """What a kernel hands on to `read_logits`."""
    scale, softcap = options.logit_scale, options.softcap
    return {"scale": scale, "softcap": softcap, "SCALED": scale != 1, "CAPPED": softcap != 0}


def launch(kernel: triton.JITFunction, logits: Tensor, **arguments: object) -> None:
    """Adds the arguments that say how the logits, (N, C) or (N, C, D), are laid out and tiled."""
    rows, classes, inner = (*logits.shape, 1)[:3]
    row_stride, class_stride, inner_stride = (*logits.stride(), 0)[:3]
    longest = TILE if class_stride == 1 else STRIDED_TILE_CLASSES
    tile_classes = min(1 << (classes - 1).bit_length(), longest)
    tile_positions = min(TILE // tile_classes, MOST_POSITIONS)
    # Triton compiles a variant for integers that 16 divides, and only there knows them aligned.
    is_ragged = class_stride == 1 and (classes | row_stride | inner_stride) % 16 != 0
    arguments |= {
        "logits": logits,
        "positions": rows * inner,
        "inner": inner,
        "classes": classes,
        "row_stride": row_stride,
        "class_stride": class_stride,
        "inner_stride": inner_stride,
        "REAL": tl.float64 if logits.dtype is torch.float64 else tl.float32,
        "POSITIONS": tile_positions,
        "CLASSES": tile_classes,
        "PARTS": 2 if is_ragged and classes >= FEWEST_CLASSES_IN_PARTS else 1,
    }
    with torch.cuda.device_of(logits):  # Triton launches on the current device's current stream
        kernel[(-(-rows * inner // tile_positions),)](**arguments, **OPTIONS)
