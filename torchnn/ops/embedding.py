"""Rows of a table W (entries, features), by their numbers i.

    y  = W[i]
    dW = zeros, with each row of g added to row i

With a vocabulary's table, most of PyTorch's time goes into the page faults of those zeros.
"""

from typing import Any

import torch
from torch import Tensor

from torchnn.core.checks import as_rows
from torchnn.core.function import Function
from torchnn.core.kernel import Grads, kernel
from torchnn.memory import empty_in_huge_pages


def _backward_in_place(grad: Tensor, indices: Tensor, entries: int, padding: int) -> Tensor:
    table = empty_in_huge_pages((entries, grad.shape[-1]), grad).zero_()
    table.index_add_(0, indices.flatten(), as_rows(grad))
    if padding >= 0:
        table[padding] = 0
    return table


@kernel(device=_backward_in_place)
def embedding_backward(grad: Tensor, indices: Tensor, entries: int, padding: int) -> Tensor:
    """The row numbered `padding` does not learn. -1 stands for none."""
    return torch.ops.aten.embedding_dense_backward(grad, indices, entries, padding, False)


class EmbeddingFunction(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, indices: Tensor, padding: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(indices)
        ctx.options = len(weight), padding
        return torch.embedding(weight, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return embedding_backward(grad, *ctx.saved_tensors, *ctx.options), None, None
