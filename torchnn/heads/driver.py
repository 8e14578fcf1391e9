"""A Dense layer and any loss of its logits, a chunk of rows at a time.

A chunk's logits are computed into one buffer, give their losses, are overwritten by their own
gradient, and go through Dense's backward products. So all the logits never exist at once.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.kernel import Grads
from torchnn.core.multiply import multiply
from torchnn.heads.plan import CUDA_ROW_ALIGNMENT, Plan, logits_dtype

Rows = slice | Tensor
# The plug-in. It gets a chunk's logits, which it may overwrite, and which rows they belong to. It
# stores its own results for those rows, and returns the logits' gradient, or None if unneeded.
ChunkLoss = Callable[[Tensor, Rows], Tensor | None]
# A head's loss and, if asked for, each row's likeliest class.
Outcome = Tensor | tuple[Tensor, Tensor]


def run_chunks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    loss: ChunkLoss,
    plan: Plan,
    needs: Sequence[bool],
) -> Grads:
    """The gradients of x, the weight and the bias that `needs` asks for."""
    wide, classes = COMPUTE_DTYPE[x.dtype], weight.shape[0]
    buffer = logits_buffer(x, weight, plan)
    allocate_rows = x.new_empty if plan.kept is None else x.new_zeros
    grad_x = allocate_rows(x.shape, dtype=plan.grad_input_dtype) if needs[0] else None
    # These two are summed over the chunks in full precision, so that rounding does not pile up.
    allocate = x.new_empty if plan.row_count else x.new_zeros
    grad_weight = allocate(weight.shape, dtype=wide) if needs[1] else None
    grad_bias = x.new_zeros(classes, dtype=wide) if needs[2] else None

    for start in range(0, plan.row_count, plan.chunk_rows):
        stop = min(start + plan.chunk_rows, plan.row_count)
        rows = slice(start, stop) if plan.kept is None else plan.kept[start:stop]
        part = x[rows] if isinstance(rows, slice) else x.index_select(0, rows)
        if plan.mask is not None:
            part = torch.where(plan.mask[rows].unsqueeze(1), part, 0)
        grad = loss(logits_of(buffer, part, weight, bias), rows)
        if grad is None:
            continue
        if grad_x is not None and isinstance(rows, slice):
            multiply.direct(grad_x[rows], grad, weight, None)
        elif grad_x is not None and isinstance(rows, Tensor):
            grad_x.index_copy_(
                0, rows, multiply.direct(grad_x.new_empty(part.shape), grad, weight, None)
            )
        if grad_weight is not None:
            multiply.direct(grad_weight, grad.t(), part, grad_weight if start else None)
        if grad_bias is not None:
            _add_rows(grad_bias, grad)
    return grad_x, grad_weight, grad_bias


def empty_grads(x: Tensor, weight: Tensor, needs: Sequence[bool]) -> Grads:
    """The shapes and dtypes of what `run_chunks` gives."""
    wide = COMPUTE_DTYPE[x.dtype]
    return (
        x.new_empty(x.shape) if needs[0] else None,
        x.new_empty(weight.shape, dtype=wide) if needs[1] else None,
        x.new_empty(weight.shape[0], dtype=wide) if needs[2] else None,
    )


def logits_buffer(x: Tensor, weight: Tensor, plan: Plan) -> Tensor:
    classes = weight.shape[0]
    pitch = classes + (-classes % CUDA_ROW_ALIGNMENT if x.is_cuda else 0)
    return x.new_empty(plan.chunk_rows, pitch, dtype=logits_dtype(x))[:, :classes]


def logits_of(buffer: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return multiply.direct(buffer[: len(rows)], rows, weight.t(), bias)


def _add_rows(total: Tensor, rows: Tensor) -> None:
    # On the CPU, Tensor.sum would first widen all of a half-precision chunk.
    if multiply.cpu(total, total.new_ones(len(rows)), rows, total) is NotImplemented:
        total += rows.sum(0, dtype=total.dtype)
