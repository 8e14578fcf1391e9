"""Plain tensors that nothing is differentiating or tracing, on any device.

Here results can be written in place and control flow can depend on data, which is what it takes to
run a Dense layer and its loss without ever holding all the logits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnn.backends.loss_formula import mean_divisor
from torchnn.backends.reference import Head, HeadResult, Reference, as_rows, predict
from torchnn.dtypes import COMPUTE_DTYPE, computable_with
from torchnn.options import LossOptions


def allocate_loss(logits: Tensor, options: LossOptions, keep: bool) -> tuple[Tensor, Any]:
    """Room for what a loss kernel writes: the loss and, if `keep`, its statistics.

    Those are each position's max, sum, mass and cost, as four arrays, and then the mean's divisor.
    """
    dtype, shape = logits.dtype, logits.shape
    if dtype is not COMPUTE_DTYPE[dtype]:
        logits = logits.new_empty((), dtype=torch.float32)
    loss = logits.new_empty((shape[0], *shape[2:]) if options.reduction == "none" else ())
    if not keep:
        return loss, None
    return loss, logits.new_empty(4 * shape[0] * (shape[2] if len(shape) == 3 else 1) + 1)


class Eager(Reference):
    # What one chunk of rows may take: its logits, and its rows of the input and their gradient.
    chunk_bytes = 56 << 20

    def multiply(self, out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None) -> None:
        """out = left @ right + addend. `out` may be its own addend, and wider than the factors."""
        if out.dtype is not left.dtype:
            # In blocks, or the product before widening would be one more weight's worth of memory.
            rows = max(1, (1 << 20) // out.shape[1])
            for out_block, left_block in zip(out.split(rows), left.split(rows)):
                (out_block.copy_ if addend is None else out_block.add_)(left_block @ right)
        elif addend is None:
            torch.mm(left, right, out=out)
        else:
            torch.addmm(addend, left, right, out=out)

    def dense(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none"
    ) -> Tensor:
        y = x.new_empty(*x.shape[:-1], weight.shape[0])
        Eager.multiply(self, as_rows(y), as_rows(x), weight.t(), bias)
        return self.activate(activation, y)

    def relu(self, x: Tensor) -> Tensor:
        return x.clamp_min(0)

    # ---- Dense and the softmax loss, a chunk of rows at a time.

    def logits_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def kept_rows(self, labels: Tensor, classes: int, ignore_index: int) -> Tensor | None:
        """The numbers of the rows to compute, or None for all of them."""
        kept = (labels != ignore_index).nonzero().squeeze(1)
        return None if len(kept) == len(labels) else kept

    def chunk_rows(self, head: Head, rows: int, itemsize: int) -> int:
        """The size of the fewest equal chunks that fit `chunk_bytes`."""
        classes, features = head.linear_weight.shape
        per_row = (classes * head.target.dim() + 2 * features) * itemsize
        chunks = -(-rows // max(1, self.chunk_bytes // per_row))
        return -(-rows // chunks) if rows else 1

    def predict(self, logits: Tensor, target: Tensor, options: LossOptions) -> Tensor:
        return predict(logits, target, options)

    def head(
        self,
        head: Head,
        options: LossOptions,
        predicts: bool,
        needs: Sequence[bool],
        grad: Tensor | None,
    ) -> HeadResult:
        input, linear_weight, linear_bias, target, weight = head
        (rows, features), classes = input.shape, linear_weight.shape[0]
        wide, logits_dtype = COMPUTE_DTYPE[input.dtype], self.logits_dtype(input.dtype)
        has_labels, is_reduced = target.dim() == 1, options.reduction != "none"
        kept = self.kept_rows(target, classes, options.ignore_index) if has_labels else None
        count = rows if kept is None else kept.shape[0]
        size = self.chunk_rows(head, count, logits_dtype.itemsize)
        starts = range(0, count, size)

        # One chunk is reduced as asked. Several give each row's loss, to be reduced at the end.
        if grad is None and any(needs):
            grad = input.new_ones((), dtype=wide)
        is_whole = is_reduced and len(starts) == 1
        chunk_options = options if is_whole else options.with_reduction("none")
        loss = input if is_whole else input.new_zeros(rows, dtype=wide)
        divisor: Tensor | int = 1
        if options.reduction == "mean" and not is_whole:
            divisor = mean_divisor(target, weight, options, wide) if has_labels else rows
        if grad is not None and not is_whole:
            grad = (grad / divisor).expand(rows)

        predictions = grad_input = grad_weight = grad_bias = None
        if predicts:
            predictions = input.new_full((rows,), options.ignore_index, dtype=torch.int64)
        if needs[0]:
            grad_input = (input.new_empty if kept is None else input.new_zeros)(rows, features)
        allocate = input.new_empty if count else input.new_zeros
        if needs[1]:  # summed over the chunks in full precision, so that rounding does not pile up
            grad_weight = allocate(classes, features, dtype=wide)
        if needs[2]:
            grad_bias = input.new_zeros(classes, dtype=wide)
        buffer = input.new_empty(min(size, count), classes, dtype=logits_dtype)

        for start in starts:
            at: Any = slice(start, start + size) if kept is None else kept[start : start + size]
            x, t = (input, target) if size == rows else (input[at], target[at])
            x, t = self.prepare_chunk(x, t, options)
            logits = buffer if x.shape[0] == size else buffer[: x.shape[0]]
            self.multiply(logits, x, linear_weight.t(), linear_bias)
            if predictions is not None:
                predictions[at] = self.predict(logits, t, options)
            losses, statistics = self.loss(logits, t, weight, chunk_options, grad is not None)
            if is_whole:
                loss = losses
            else:
                loss[at] = losses
            if grad is None:
                continue

            upstream = grad if is_whole else grad[at]
            self.loss_backward(
                upstream, logits, t, weight, chunk_options, statistics, in_place=True
            )
            if grad_input is not None:
                if kept is None:
                    part = grad_input if size == rows else grad_input[at]
                    self.multiply(part, logits, linear_weight, None)
                else:
                    part = torch.empty_like(x)
                    self.multiply(part, logits, linear_weight, None)
                    grad_input[at] = part
            if grad_weight is not None:
                self.multiply(grad_weight, logits.t(), x, grad_weight if start else None)
            if grad_bias is not None:
                self.add_rows(grad_bias, logits)

        if is_reduced and not is_whole:
            loss = loss.sum() / divisor
        return HeadResult(loss, predictions, (grad_input, grad_weight, grad_bias))

    def prepare_chunk(self, x: Tensor, t: Tensor, options: LossOptions) -> tuple[Tensor, Tensor]:
        return x, t if t.dim() == 1 else computable_with(t, x.dtype)

    def add_rows(self, total: Tensor, rows: Tensor) -> None:
        total += rows.sum(0, dtype=total.dtype)


eager = Eager()
