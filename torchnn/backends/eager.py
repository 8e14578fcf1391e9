"""Plain tensors that nothing is differentiating or tracing, on any device.

Here results can be written in place and control flow can depend on data, which is what it takes to
run a Dense layer and its loss without ever holding all the logits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchnn.backends.chunked_head import ChunkedHead
from torchnn.backends.reference import Head, HeadResult, Reference, as_rows
from torchnn.dtypes import COMPUTE_DTYPE
from torchnn.options import LossOptions


def allocate_statistics(logits: Tensor) -> Tensor:
    """Room for what a loss kernel keeps for backward.

    That is each position's max, sum, mass and cost, as four arrays, and then the mean's divisor.
    """
    positions = logits.shape[0] * (logits.shape[2] if logits.dim() == 3 else 1)
    return logits.new_empty(4 * positions + 1, dtype=COMPUTE_DTYPE[logits.dtype])


class Eager(Reference):
    # What one chunk of rows may take: its logits, and its rows of the input and their gradient.
    chunk_bytes = 56 << 20

    def multiply(self, out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None) -> None:
        """out = left @ right + addend. `out` may be its own addend, and wider than the factors."""
        if out.dtype is not left.dtype:
            # In blocks, or the product before widening would be one more weight's worth of memory.
            rows = max(1, self.chunk_bytes // 64 // out.shape[1])
            for out_block, left_block in zip(out.split(rows), left.split(rows)):
                write = out_block.copy_ if addend is None else out_block.add_
                write(self.product_to_widen(left_block, right))
        elif addend is None:
            torch.mm(left, right, out=out)
        else:
            torch.addmm(addend, left, right, out=out)

    def product_to_widen(self, left: Tensor, right: Tensor) -> Tensor:
        return left @ right

    def dense(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none"
    ) -> Tensor:
        y = x.new_empty(*x.shape[:-1], weight.shape[0])
        Eager.multiply(self, as_rows(y), as_rows(x), weight.t(), bias)
        return self.activate(activation, y)

    def relu(self, x: Tensor) -> Tensor:
        return x.clamp_min(0)

    # ---- Dense and the softmax loss, a chunk of rows at a time. See `ChunkedHead`.

    def head(
        self,
        head: Head,
        options: LossOptions,
        predicts: bool,
        needs: Sequence[bool],
        grad: Tensor | None,
    ) -> HeadResult:
        return ChunkedHead(self, head, options, predicts, needs).run(grad)

    def logits_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def can_count_rows(self, labels: Tensor) -> bool:
        return True

    def kept_rows(self, labels: Tensor, classes: int, ignore_index: int) -> Tensor | None:
        """The numbers of the rows that are not ignored, or None if that is all of them."""
        kept = (labels != ignore_index).nonzero().squeeze(1)
        return None if len(kept) == len(labels) else kept

    def chunk_rows(self, head: Head, rows: int, classes: int, itemsize: int) -> int:
        """The size of the fewest equal chunks that fit `chunk_bytes`."""
        per_row = (classes * head.target.ndim + 2 * head.input.shape[1]) * itemsize
        chunks = -(-rows // max(1, self.chunk_bytes // per_row))
        return -(-rows // chunks) if rows else 1

    def add_rows(self, total: Tensor, rows: Tensor) -> None:
        total += rows.sum(0, dtype=total.dtype)


eager = Eager()
