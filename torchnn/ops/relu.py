from typing import Any

from torch import Tensor

from torchnn.backends import choose, reference
from torchnn.ops.function import Function


class ReLUFunction(Function):
    """y = max(x, 0).

    dx = g where y > 0, and 0 elsewhere. It selects rather than multiplies, so that a NaN in g does
    not pass a closed unit.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, inplace: bool = False) -> Tensor:
        ctx.set_materialize_grads(False)
        if inplace:
            y = x.clamp_min_(0)
            ctx.mark_dirty(y)
        else:
            y = choose(x).relu(x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        [y] = ctx.saved_tensors
        return choose(grad, y).relu_backward(grad, y), None

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, *_: None) -> Tensor:
        return reference.relu_backward(x_dot, *ctx.saved_tensors)
