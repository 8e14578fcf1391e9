from typing import Any

from torch import Tensor

from torchnn.backends import choose, reference
from torchnn.ops.function import Function


class SigmoidFunction(Function):
    """y = 1 / (1 + e⁻ˣ).

    dx = g y (1 - y).
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        y = choose(x).sigmoid(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        [y] = ctx.saved_tensors
        return choose(grad, y).sigmoid_backward(grad, y)

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor) -> Tensor:
        return reference.sigmoid_backward(x_dot, *ctx.saved_tensors)
