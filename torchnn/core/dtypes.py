"""The dtypes that torchnn stores and computes in."""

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
