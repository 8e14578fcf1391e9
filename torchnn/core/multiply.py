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
    if out.is_cuda and _cublas_widens(left):
        if addend is None:
            return torch.mm(left, right, out_dtype=out.dtype, out=out)
        return torch.addmm(addend, left, right, out_dtype=out.dtype, out=out)
    if addend is not None and addend is not out:
        out.copy_(addend)
    rows = max(1, WIDENED_BLOCK["cpu" if out.is_cpu else "accelerator"] // out.shape[1])
    for out_block, left_block in zip(out.split(rows), left.split(rows)):
        write = out_block.copy_ if addend is None else out_block.add_
        write(torch.mm(left_block, right))
    return out


def _cublas_widens(factor: Tensor) -> bool:
    """Whether torch lets cuBLAS write its float32 sums unrounded."""
    if factor.dtype is torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(factor.device)[0] >= 8
