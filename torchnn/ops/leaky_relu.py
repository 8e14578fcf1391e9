"""Leaky ReLU, with slope a.

    y  = x where x > 0, and a x elsewhere
    dx = g where x > 0, and a g elsewhere

Backward reads x, as the twin's does. So a may be negative, and y may be changed in place.
"""

from typing import Any

import torch
import torch.nn.functional as T
from torch import Tensor

from torchnn.core import checks
from torchnn.core.activation import Activation
from torchnn.core.extension import _C
from torchnn.core.kernel import kernel
from torchnn.core.options import as_number
from torchnn.core.run import run


@kernel(cpu=_C.leaky_relu, device=T.leaky_relu, shapes=lambda x, _: torch.empty_like(x))
def leaky_relu_forward(x: Tensor, slope: float) -> Tensor:
    return torch.where(x > 0, x, slope * x)


@kernel(
    cpu=_C.leaky_relu_backward,
    device=lambda grad, x, slope: torch.ops.aten.leaky_relu_backward.default(grad, x, slope, False),
    shapes=lambda grad, x, _: torch.empty_like(x),
)
def leaky_relu_backward(grad: Tensor, x: Tensor, slope: float) -> Tensor:
    # sign(x) is never selected. It keeps x in the graph, so that second derivatives reach the
    # layers before it as zeros, and not as None, which optimizers skip.
    sign = x.sign()
    return torch.where(sign > 1, sign, torch.where(x > 0, grad, slope * grad))


class LeakyReLUFunction(Activation):
    name, backward_needs_input = "leaky_relu", True
    forward_kernel, backward_kernel = leaky_relu_forward, leaky_relu_backward

    @staticmethod
    def forward(ctx: Any, x: Tensor, slope: float = 0.01) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        ctx.slope = slope
        return leaky_relu_forward(x, slope)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        [x] = ctx.saved_tensors
        return leaky_relu_backward(grad, x, ctx.slope), None

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, *_: None) -> Tensor:
        [x] = ctx.saved_tensors
        return leaky_relu_backward(x_dot, x, ctx.slope)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`input` where it is positive, and `negative_slope * input` elsewhere."""
    slope = negative_slope
    slope = slope if type(slope) is float else as_number("negative_slope", slope)
    if not inplace and checks.are_alike(input):
        return LeakyReLUFunction.apply_directly(input, slope)
    if checks.is_irregular(input):
        return T.leaky_relu(input, slope, inplace)
    checks.floating("input", input)
    if inplace:  # torch's op saves its result, where ours would need a copy of the input
        return T.leaky_relu_(input, slope)
    return run(LeakyReLUFunction, input, slope)
