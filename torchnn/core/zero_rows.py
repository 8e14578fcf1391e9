"""Leaving out of a backward pass the rows whose upstream gradient is all zero.

Padding gets exact zeros, and so does all but the first token in a classifier's last layer. Such a
row adds nothing to a parameter's gradient, and its own is zero. On padded text they are many.
"""

from collections.abc import Callable, Sequence

from torch import Tensor, is_grad_enabled

from torchnn.core.checks import as_rows
from torchnn.core.extension import _C
from torchnn.core.internals import is_watched
from torchnn.core.kernel import Grads

# Leaving rows out costs a few calls, and copying the other rows in and out. These are the
# multiply-adds that take as long: for the calls, and for each element that is copied.
COMPACTION_COST = 1 << 23
COMPACTION_COST_PER_ELEMENT = 64


def has_zero_rows(grad: Tensor) -> bool:
    """Whether there is a row that may be left out. A second derivative needs them all."""
    return not (is_watched() or is_grad_enabled()) and _C.with_zero_row(grad) is grad


def _kept_rows(grad: Tensor, rowwise: Sequence[Tensor | None], multiply_adds: int) -> Tensor | None:
    """The numbers of the rows to keep, if the others are enough to pay for compacting, or hold a
    NaN or an infinity, which a product with zero would spread.
    """
    elements = sum(tensor.numel() for tensor in {grad, *rowwise} if tensor is not None)
    copying = COMPACTION_COST_PER_ELEMENT * elements
    # The share of zero rows at which the work that they save equals the cost of copying the rest.
    share = (COMPACTION_COST + copying) / (multiply_adds + copying + 1)
    flags = _C.nonzero_rows(grad, rowwise, 1 + int(share * (grad.numel() // grad.shape[-1])))
    return flags.nonzero().squeeze(1) if isinstance(flags, Tensor) else None


def without_zero_rows(
    backward: Callable[[Tensor, list[Tensor | None]], Grads],
    grad: Tensor,
    rowwise: list[Tensor | None],
    multiply_adds: int,
) -> Grads:
    """`backward(grad, rowwise)`, for a `grad` that `has_zero_rows`.

    Its first result is the one that has rows. `multiply_adds` are its cost on all the rows.
    """
    kept = _kept_rows(grad, rowwise, multiply_adds)
    if kept is None:
        return backward(grad, rowwise)
    # In place, so that the whole tensors are freed. Two places may hold one tensor.
    parts = {t: as_rows(t).index_select(0, kept) for t in set(rowwise) if t is not None}
    rowwise[:] = map(parts.get, rowwise)  # type: ignore[arg-type]
    del parts
    part, *others = backward(as_rows(grad).index_select(0, kept), rowwise)
    if part is None:
        return None, *others
    whole = part.new_zeros(*grad.shape[:-1], part.shape[1])
    as_rows(whole).index_copy_(0, kept, part)
    return whole, *others
