"""The matrix product into a given tensor, on our kernel or in torch's libraries."""

import torch
from torch import Tensor

from torchnn.core.extension import _C
from torchnn.core.kernel import kernel

# A product that must be widened is taken in blocks of this many elements. Whole, it would need
# as much memory again as a weight.
WIDENED_BLOCK = {"cpu": 1 << 20, "accelerator": 1 << 24}


@kernel(cpu=_C.multiply)
def multiply(out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None) -> Tensor:
    """out = left @ right + addend. `out` may be its own addend, and wider than the factors."""
    if out.dtype is left.dtype:
        if addend is None:
            return torch.mm(left, right, out=out)
        return torch.addmm(addend, left, right, out=out)
    rows = max(1, WIDENED_BLOCK["cpu" if out.is_cpu else "accelerator"] // out.shape[1])
    # cuBLAS can give its float32 sums unrounded.
    unrounded = {"out_dtype": torch.float32} if out.is_cuda else {}
    for out_block, left_block in zip(out.split(rows), left.split(rows)):
        write = out_block.copy_ if addend is None else out_block.add_
        write(torch.mm(left_block, right, **unrounded))  # type: ignore[call-overload]
    return out
