"""The dtypes that torchnn stores, computes in, and is told to use by autocast."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

# For each dtype that the ops take, the one that their arithmetic is done in.
COMPUTE_DTYPE = {
    torch.float32: torch.float32,
    torch.float64: torch.float64,
    torch.bfloat16: torch.float32,
    torch.float16: torch.float32,
}


def widen(tensor: Tensor) -> Tensor:
    """Half precision as float32, so that a result is rounded once and not at each step."""
    return tensor.to(COMPUTE_DTYPE[tensor.dtype])


def computable_with(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` in a dtype that a kernel can read beside `dtype`, converted only if it must be."""
    wanted = COMPUTE_DTYPE[dtype]
    return tensor if COMPUTE_DTYPE.get(tensor.dtype) is wanted else tensor.to(wanted)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of matrix products on this tensor's device, if autocast is on there."""
    device = "cpu" if tensor.is_cpu else tensor.device.type
    if (device == "cpu" or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(
        device
    ):
        return torch.get_autocast_dtype(device)
    return None


def no_autocast(tensor: Tensor) -> AbstractContextManager[Any]:
    """For arithmetic whose dtypes have been settled."""
    if autocast_dtype(tensor) is None:
        return nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def autocast(dtype: torch.dtype, *arguments: Any) -> list[Any]:
    """What autocast does to arguments: float64, and all that is no float tensor, is left alone."""
    return [
        argument.to(dtype)
        if isinstance(argument, Tensor) and COMPUTE_DTYPE.get(argument.dtype) is torch.float32
        else argument
        for argument in arguments
    ]
