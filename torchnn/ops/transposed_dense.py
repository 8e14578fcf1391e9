"""Dense for a weight that is stored as (inputs, outputs), like that of GPT-2's `Conv1D`.

W is the transposed view of what is stored. The maths is Dense's, but dW is computed as (xᵀ g)ᵀ.
It then has the weight's own layout, and autograd need not copy it into that.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from torchnn.core.kernel import Grads
from torchnn.ops.dense import DenseFunction, backward_by, dense_backward, wide_dense_backward


def transposed_dense_backward(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    needs: Sequence[bool],
    compute: Callable[..., Grads] = dense_backward,
) -> Grads:
    grad_x, _, grad_bias = dense_backward(grad, None, weight, (needs[0], False, needs[2]))
    if x is None or not needs[1]:
        return grad_x, None, grad_bias
    stored = compute(x, grad, None, (False, True, False))[1]
    return grad_x, None if stored is None else stored.t(), grad_bias


wide_transposed_dense_backward = partial(transposed_dense_backward, compute=wide_dense_backward)


class TransposedDenseFunction(DenseFunction):
    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        return backward_by(transposed_dense_backward, ctx, grad)
