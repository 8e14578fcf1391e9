"""ReLU.

    y  = max(x, 0)
    dx = g where y > 0, and 0 elsewhere

Backward selects rather than multiplies, so that a NaN in g does not pass an inactive unit.
"""

from typing import Any

import torch
from torch import Tensor

from torchnn.core import checks
from torchnn.core.activation import Activation
from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.extension import _C
from torchnn.core.internals import has_function_mode, is_view, is_watched
from torchnn.core.kernel import kernel, like_last
from torchnn.core.run import run


@kernel(cpu=_C.relu, device=torch.relu, shapes=like_last)
def relu_forward(x: Tensor) -> Tensor:
    return torch.where(x <= 0, 0, x)


@kernel(
    cpu=_C.relu_backward,
    device=lambda grad, y: torch.ops.aten.threshold_backward.default(grad, y, 0),
    shapes=like_last,
)
def relu_backward(grad: Tensor, y: Tensor) -> Tensor:
    # sign(y) is 0 where it is selected. Unlike a constant it keeps y in the graph, so that second
    # derivatives reach the layers before it as zeros, and not as None, which optimizers skip.
    return torch.where(y <= 0, y.sign(), grad)


class ReLUFunction(Activation):
    name, backward_needs_input = "relu", False
    forward_kernel, backward_kernel = relu_forward, relu_backward

    @staticmethod
    def forward(ctx: Any, x: Tensor, inplace: bool = False) -> Tensor:
        y = x.clamp_min_(0) if inplace else relu_forward(x)
        if inplace:
            ctx.mark_dirty(y)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        [y] = ctx.saved_tensors
        return relu_backward(grad, y), None


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`, keeping NaN."""
    if not inplace and checks.are_alike(input):
        return ReLUFunction.apply_directly(input)
    if checks.is_irregular(input):
        return torch.nn.functional.relu(input, inplace)
    checks.real("input", input)
    if input.dtype is torch.bool:
        raise TypeError("input must hold numbers, got torch.bool")
    if input.dtype not in COMPUTE_DTYPE:
        return input.clamp_min_(0) if inplace else input.clamp_min(0)
    if inplace and not _may_overwrite(input):
        return input.copy_(run(ReLUFunction, input, False))
    return run(ReLUFunction, input, inplace)


def _may_overwrite(input: Tensor) -> bool:
    """Autograd refuses some changes in place, but tells a Function only once it has made them."""
    if is_watched() or has_function_mode():  # `mark_dirty` loses an exception from such a mode
        return False
    return not (checks.is_tracked(input) and (input.is_leaf or is_view(input)))
