from typing import Any

from torch import Tensor

from torchnn.backends import choose, reference
from torchnn.ops.function import Function


class SoftmaxFunction(Function):
    """y = eˣ / Σ eˣ along `dim`.

    The Jacobian is diag(y) - y yᵀ, so dx = y (g - Σ g y). It is symmetric, so the jvp is the same.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int = -1) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.dim = dim = dim + x.ndim if dim < 0 else dim
        y = choose(x).softmax(x, dim)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        [y] = ctx.saved_tensors
        return choose(grad, y).softmax_backward(grad, y, ctx.dim), None

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, *_: None) -> Tensor:
        [y] = ctx.saved_tensors
        return reference.softmax_backward(x_dot, y, ctx.dim)
