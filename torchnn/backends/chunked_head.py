"""A Dense layer and its softmax loss, a chunk of rows at a time, for any eager back end.

A chunk's logits are computed into one buffer, give their losses, are overwritten by their own
gradient, and go through Dense's backward products. Ignored rows are left out, where that pays.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnn.backends.loss_formula import mean_divisor
from torchnn.backends.reference import Head, HeadResult, without_ignored_rows
from torchnn.dtypes import COMPUTE_DTYPE, computable_with
from torchnn.options import LossOptions


class ChunkedHead:
    def __init__(
        self, backend: Any, head: Head, options: LossOptions, predicts: bool, needs: Sequence[bool]
    ) -> None:
        self.backend, self.head, self.options, self.needs = backend, head, options, needs
        x, target = head.input, head.target
        self.rows, classes = x.shape[0], head.linear_weight.shape[0]
        self.wide, self.logits_dtype = COMPUTE_DTYPE[x.dtype], backend.logits_dtype(x.dtype)

        self.must_mask = target.ndim == 1 and not backend.can_count_rows(target)
        self.kept = None
        if target.ndim == 1 and not self.must_mask:
            self.kept = backend.kept_rows(head, options.ignore_index)
        self.count = self.rows if self.kept is None else self.kept.shape[0]
        self.size = backend.chunk_rows(
            head, self.count, classes, self.logits_dtype.itemsize, needs[1]
        )

        self.predictions = None
        if predicts:
            self.predictions = x.new_full((self.rows,), options.ignore_index, dtype=torch.int64)

    def run(self, grad: Any) -> HeadResult:
        """`grad` is the upstream gradient, or None for 1."""
        x, linear_weight, _, target, weight = self.head
        options, rows, wide = self.options, self.rows, self.wide
        if grad is None and True in self.needs:
            grad = x.new_ones((), dtype=wide)
        buffer = x.new_empty(self.size, linear_weight.shape[0], dtype=self.logits_dtype)

        allocate = x.new_empty if self.count else x.new_zeros
        allocate_rows = x.new_empty if self.kept is None else x.new_zeros
        rows_dtype = wide if self.backend.sums_grad_input else x.dtype
        grads = (
            allocate_rows(x.shape, dtype=rows_dtype) if self.needs[0] else None,
            # These two are summed over the chunks in full precision, so rounding does not pile up.
            allocate(linear_weight.shape, dtype=wide) if self.needs[1] else None,
            x.new_zeros(linear_weight.shape[0], dtype=wide) if self.needs[2] else None,
        )

        if self.size == self.count == rows:
            loss = self.run_chunk(..., x, target, buffer, options, grad, grads, True)
            return HeadResult(loss, self.predictions, grads)

        divisor: Tensor | int = 1
        if options.reduction == "mean":
            divisor = mean_divisor(target, weight, options, wide) if target.ndim == 1 else rows
        upstream = None if grad is None else (grad / divisor).expand(rows)
        losses, unreduced = x.new_zeros(rows, dtype=wide), options.with_reduction("none")
        for start in range(0, self.count, self.size):
            stop = min(start + self.size, self.count)
            at = slice(start, stop) if self.kept is None else self.kept[start:stop]
            part = x[at] if isinstance(at, slice) else x.index_select(0, at)
            grad = None if upstream is None else upstream[at]
            logits = buffer[: stop - start]
            losses[at] = self.run_chunk(
                at, part, target[at], logits, unreduced, grad, grads, not start
            )
        loss = losses if options.reduction == "none" else losses.sum() / divisor
        return HeadResult(loss, self.predictions, grads)

    def run_chunk(
        self,
        at: Any,
        x: Tensor,
        target: Tensor,
        logits: Tensor,
        options: LossOptions,
        grad: Tensor | None,
        grads: Sequence[Any],
        is_first: bool,
    ) -> Tensor:
        """The loss of the rows `at`. Their part of each gradient goes to `grads`."""
        backend, (_, linear_weight, linear_bias, _, weight) = self.backend, self.head
        if self.must_mask:
            x = without_ignored_rows(x, target, options)
        if target.ndim == 2:
            target = computable_with(target, x.dtype)

        backend.multiply(logits, x, linear_weight.t(), linear_bias)
        if self.predictions is not None:
            self.predictions[at] = backend.predict_kept(logits, target, options)
        loss, statistics = backend.loss(logits, target, weight, options, grad is not None)
        if grad is None:
            return loss

        backend.loss_backward(grad, logits, target, weight, options, statistics, in_place=True)
        grad_x, grad_weight, grad_bias = grads
        if grad_x is not None and self.kept is None:
            backend.multiply(grad_x[at], logits, linear_weight, None)
        elif grad_x is not None:
            scattered = grad_x.new_empty(x.shape)
            backend.multiply(scattered, logits, linear_weight, None)
            grad_x.index_copy_(0, at, scattered)
        if grad_weight is not None:
            backend.multiply(grad_weight, logits.t(), x, None if is_first else grad_weight)
        if grad_bias is not None:
            backend.add_rows(grad_bias, logits)
        return loss
