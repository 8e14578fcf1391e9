"""How a head is computed: whether in chunks, which rows, how many at a time, and how early.

Every threshold that is the heads' own stands here, with its reason.
"""

from collections.abc import Sequence
from math import isfinite
from typing import NamedTuple

import torch
from torch import Tensor

from torchnn.core import product
from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.extension import _C
from torchnn.core.internals import has_saved_tensor_hooks
from torchnn.core.kernel import triton_works
from torchnn.core.zero_rows import COMPACTION_COST, COMPACTION_COST_PER_ELEMENT
from torchnn.heads.class_shard import ClassShard

# What one chunk may take: its logits, and its rows of the input and of the input's gradient. Each
# chunk costs a pass over the weight's gradient, so larger is faster. A GPU also needs large
# products to reach its speed.
CHUNK_BYTES = 56 << 20
CUDA_CHUNK_BYTES = 1 << 30

# On a GPU a chunk's rows start this many elements apart or a multiple of it. cuBLAS has its fast
# kernels only for aligned rows, which those of a vocabulary such as 50,257 are not.
CUDA_ROW_ALIGNMENT = 64

# Where a loss has no kernel, its formula holds up to this many temporaries the size of a chunk.
FORMULA_BUFFERS = 24

# A small head computes up to this share of ignored rows, rather than pay for going in chunks.
TOLERATED_IGNORED_SHARE = 1 / 8

# Early gradients hold a whole weight gradient until backward. With fewer rows than this share of
# the features, as in a loop over time steps, that is far more memory than the logits would take.
FEWEST_ROWS_PER_FEATURE = 1 / 4


class Plan(NamedTuple):
    kept: Tensor | None  # the numbers of the rows to compute, or None for all
    mask: Tensor | None  # if given, all rows are computed, and those that are False are zeroed
    row_count: int  # to compute
    chunk_rows: int
    grad_input_dtype: torch.dtype


def is_faster_unfused(x: Tensor, weight: Tensor, ignored: int) -> bool:
    """Whether Dense and then the loss give the same sooner, and within the memory of one chunk."""
    rows, classes, itemsize = x.shape[0], weight.shape[0], x.itemsize
    if 2 * rows * classes * max(itemsize, 4) > CHUNK_BYTES:  # the logits and their gradient
        return False
    if itemsize == 2 and x.numel() * classes > product.limits[x.dtype]:
        return False  # only our kernel gives float32 logits
    return not ignored or _computes_ignored(x, weight, ignored, TOLERATED_IGNORED_SHARE * rows)


def gradients_go_early(x: Tensor, reduction: str, needs: Sequence[bool]) -> bool:
    """Whether to compute the gradients of x, W and b in forward, while the logits exist."""
    rows, features = x.shape
    has_few_rows = type(rows) is int and rows < FEWEST_ROWS_PER_FEATURE * features
    return (
        # The upstream is multiplied in later, so for a sum over the rows it must be one number.
        (reduction != "none" or not (needs[1] or needs[2]))
        and x.dtype is not torch.float16  # its gradients underflow without the loss scale
        and not (needs[1] and has_few_rows)
        and not has_saved_tensor_hooks()  # checkpointing or offloading is trying to hold less
    )


def plan_chunks(
    x: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    needs_weight: bool = False,
    buffers: int = 1,
    shard: ClassShard | None = None,
) -> Plan:
    """`mask` marks the rows that count. A chunk holds `buffers` tensors the size of its logits."""
    wide, kept = COMPUTE_DTYPE[x.dtype], None
    if mask is not None and may_wait_for(mask):
        kept, mask = mask.nonzero().squeeze(1), None
        ignored = len(x) - len(kept)
        # Every rank must choose alike, whatever its own shard holds.
        if not ignored or (x.is_cpu and shard is None and _computes_ignored(x, weight, ignored)):
            kept = None
    count = len(x if kept is None else kept)

    if shard is None:
        width, itemsize = buffers * len(weight), logits_dtype(x).itemsize
        size = chunk_rows(x, count, width, itemsize, needs_weight and weight.nbytes)
        return Plan(kept, mask, count, size, x.dtype)
    # The input's gradient is one term of a sum over the ranks, so it is not rounded yet.
    size = chunk_rows(x, count, buffers * shard.widest, wide.itemsize, 0)
    return Plan(kept, mask, count, size, wide)


def kernel_buffers(x: Tensor) -> int:
    """The `buffers` of a loss that works in place in C++ and Triton, and else has its formula."""
    return 1 if x.is_cpu or (x.is_cuda and triton_works()) else FORMULA_BUFFERS


def logits_dtype(x: Tensor) -> torch.dtype:
    """Our kernel gives half-precision factors' product unrounded, and at no cost."""
    is_ours = x.is_cpu and product.limits[x.dtype] == product.ANY_PRODUCT
    return COMPUTE_DTYPE[x.dtype] if is_ours else x.dtype


def chunk_rows(x: Tensor, rows: int, width: int, itemsize: int, weight_grad_bytes: int) -> int:
    """The size of the fewest equal chunks that fit the budget, for `width` values a row."""
    budget = CUDA_CHUNK_BYTES if x.is_cuda else CHUNK_BYTES
    if x.itemsize == 2:
        # Rounding the weight's gradient takes this much memory after the chunks anyway.
        budget = max(budget, weight_grad_bytes)
    chunks = -(-rows // max(1, budget // ((width + 2 * x.shape[1]) * itemsize)))
    return -(-rows // chunks) if rows else 1


def may_wait_for(tensor: Tensor) -> bool:
    """Reading a value, or counting rows, waits for the device, which a CUDA graph cannot do."""
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _computes_ignored(x: Tensor, weight: Tensor, ignored: int, tolerated: float = 0) -> bool:
    cost = COMPACTION_COST + COMPACTION_COST_PER_ELEMENT * x.numel()
    saves_little = ignored * weight.numel() < cost or ignored <= tolerated
    # An ignored row's gradient is zero, but 0 × NaN is NaN, so the operands must be finite.
    return saves_little and _is_finite(x) and _is_finite(weight)


def _is_finite(tensor: Tensor) -> bool:
    """A sum is the quickest pass. If it overflows, the cautious answer does no harm."""
    total = _C.sum(tensor)
    return total is not NotImplemented and isfinite(total)
