"""Dropout, with a mask m that is 0 with probability p and else 1.

    y  = m x / (1 - p)
    dx = m g / (1 - p)

Each element of m is a hash of its index and of a *key*, two numbers drawn from torch's generator.
So backward finds the mask again from the key alone.
"""

from typing import Any

import torch
from torch import Tensor

from torchnn.core import checks
from torchnn.core.dtypes import widen
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.internals import is_recording_for_export
from torchnn.core.kernel import always, kernel
from torchnn.core.options import check_probability
from torchnn.core.run import run


def draw_key() -> Tensor:
    return torch.randint(1 << 32, (2,), device="cpu")


def _draws(index: Tensor, key: Tensor) -> Tensor:
    """30 random bits for each index: three rounds of xor-shift and multiply, on 32-bit words."""
    word = 0xFFFFFFFF
    h = (index + key[0]) & word
    h = ((h ^ h >> 16) * 0x7FEB352D + key[1] + (index >> 32)) & word
    h = (h ^ h >> 15) * 0x6C8E9CF5 & word
    h = (h ^ h >> 15) * 0x2C1B3C6D & word
    return h >> 2


@kernel(cpu=_C.dropout, shapes=lambda x, *_: x.new_empty(x.shape), is_opaque=always)
def apply_dropout(x: Tensor, key: Tensor, p: float) -> Tensor:
    index = torch.arange(x.numel(), device=x.device).reshape(x.shape)
    wide, is_kept = widen(x), _draws(index, key) >= int(p * (1 << 30))
    return (wide * (is_kept.to(wide.dtype) * (1 / (1 - p) if p < 1 else 0))).to(x.dtype)


class DropoutFunction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, key: Tensor, p: float) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(key)
        ctx.p = p
        return apply_dropout(x, key, p)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        [key] = ctx.saved_tensors
        return apply_dropout(grad, key, ctx.p), None, None

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, *_: None) -> Tensor:
        [key] = ctx.saved_tensors
        return apply_dropout(x_dot, key, ctx.p)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zeroes each element with probability `p`, and divides the rest by `1 - p`."""
    p = check_probability("p", p)
    is_usual = checks.are_alike(input)
    if not is_usual and not checks.is_irregular(input):
        checks.real("input", input)
    if not training or p == 0:
        return input
    if is_usual:
        output = DropoutFunction.apply_directly(input, draw_key(), p)
    elif checks.is_ordinary(input) and input.is_cpu and not is_recording_for_export():
        output = run(DropoutFunction, input, draw_key(), p)
    else:  # other devices and kinds of tensor have generators of their own
        if not checks.is_irregular(input):
            checks.floating("input", input)
        return torch.nn.functional.dropout(input, p, True, inplace)
    return input.copy_(output) if inplace else output
