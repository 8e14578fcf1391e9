"""Plain tensors that nothing is differentiating or tracing, on any device.

Here results can be written in place and control flow can depend on data, which is what it takes to
run a Dense layer and its loss without ever holding all the logits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchnn.backends.chunked_head import ChunkedHead
from torchnn.backends.loss_formula import count_positions
from torchnn.backends.reference import Head, HeadResult, Reference, as_rows
from torchnn.dtypes import COMPUTE_DTYPE
from torchnn.internals import softmax_backward
from torchnn.options import LossOptions


def allocate_statistics(logits: Tensor) -> Tensor:
    """Room for what a loss kernel keeps for backward.

    That is each position's max, sum, mass and cost, as four arrays, and then the mean's divisor.
    """
    return logits.new_empty(4 * count_positions(logits) + 1, dtype=COMPUTE_DTYPE[logits.dtype])


class Eager(Reference):
    # What one chunk of rows may take: its logits, and its rows of the input and their gradient.
    chunk_bytes = 56 << 20
    sums_grad_input = False  # whether the head's input gradient is only a term of the whole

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

    # ---- A device with no kernel of ours has torch's, where the reference would take many passes.

    def relu(self, x: Tensor) -> Tensor:
        return x.relu()

    def relu_backward(self, grad: Tensor, y: Tensor) -> Tensor:
        return torch.ops.aten.threshold_backward.default(grad, y, 0)

    def sigmoid(self, x: Tensor) -> Tensor:
        return x.sigmoid()

    def sigmoid_backward(self, grad: Tensor, y: Tensor) -> Tensor:
        return torch.ops.aten.sigmoid_backward.default(grad, y)

    def softmax(self, x: Tensor, dim: int) -> Tensor:
        return x.softmax(dim)

    def softmax_backward(self, grad: Tensor, y: Tensor, dim: int) -> Tensor:
        if softmax_backward is None:
            return super().softmax_backward(grad, y, dim)
        return softmax_backward(grad, y, dim, y.dtype)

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

    def kept_rows(self, head: Head, ignore_index: int) -> Tensor | None:
        """The numbers of the rows to compute, or None for all of them."""
        kept = (head.target != ignore_index).nonzero().squeeze(1)
        return None if len(kept) == len(head.target) else kept

    def chunk_rows(
        self, head: Head, rows: int, classes: int, itemsize: int, needs_weight: bool
    ) -> int:
        """The size of the fewest equal chunks that fit the budget."""
        x, budget = head.input, self.chunk_bytes
        if needs_weight and x.itemsize == 2:
            # The weight's gradient is rounded into this much memory once the chunks have left it.
            budget = max(budget, classes * x.shape[1] * x.itemsize)
        per_row = (classes * head.target.ndim + 2 * x.shape[1]) * itemsize
        chunks = -(-rows // max(1, budget // per_row))
        return -(-rows // chunks) if rows else 1

    def add_rows(self, total: Tensor, rows: Tensor) -> None:
        total += rows.sum(0, dtype=total.dtype)


eager = Eager()
