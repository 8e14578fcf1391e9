"""Step.

    y  = 1 where x > 0, and 0 elsewhere
    dx = 0

The function is flat wherever it has a slope, so nothing before it can learn.
"""

from typing import Any

import torch
from torch import Tensor

from torchnn.core import checks
from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.kernel import kernel, like_last
from torchnn.core.run import run


@kernel(cpu=_C.step, shapes=like_last)
def step_forward(x: Tensor) -> Tensor:
    return x.sign().clamp_min(0)  # the sign of NaN is 0


class StepFunction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return step_forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.zeros_like(grad)

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor) -> Tensor:
        return torch.zeros_like(x_dot)


def step(input: Tensor) -> Tensor:
    """1 where `input > 0` and else 0, in the input's dtype. Its gradient is zero."""
    if checks.are_alike(input):
        return StepFunction.apply_directly(input)
    checks.real("input", input)
    return run(StepFunction, input) if input.dtype in COMPUTE_DTYPE else (input > 0).to(input.dtype)
