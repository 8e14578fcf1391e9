from typing import Any

import torch
from torch import Tensor

from torchnn.backends import choose
from torchnn.ops.function import Function


class StepFunction(Function):
    """y = 1 where x > 0, and 0 elsewhere.

    dx = 0: the function is flat wherever it has a slope, so nothing before it can learn.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return choose(x).step(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.zeros_like(grad)

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor) -> Tensor:
        return torch.zeros_like(x_dot)
