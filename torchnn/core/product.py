"""The matrix product, and the rule for when it goes to torch's libraries instead of our kernel."""

import torch
from torch import Tensor

from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.extension import _C
from torchnn.core.kernel import kernel

# Up to this many multiply-adds a call into a library costs about as much as the arithmetic.
SMALL_PRODUCT = 1 << 21
ANY_PRODUCT = 1 << 62
# A product that must be widened is taken in blocks of this many elements. Whole, it would need
# as much memory again as a weight.
WIDENED_BLOCK = {"cpu": 1 << 20, "accelerator": 1 << 24}

# For each dtype, the most multiply-adds of a product that our kernel takes.
limits: dict[torch.dtype, int] = {}


def product_limits(
    instruction_set: str, is_amd: bool, has_bfloat16: bool
) -> dict[torch.dtype, int]:
    """MKL is tuned for Intel, and leaves AMD's cores partly idle. Half precision is fast in torch
    only where the processor multiplies it natively. Our blocking is tuned for AVX2 and up.
    """
    library_is_faster = {
        torch.float32: not is_amd,
        torch.float64: not is_amd,
        torch.bfloat16: has_bfloat16 and not is_amd,
        torch.float16: has_bfloat16 and not is_amd,
    }
    return {
        dtype: SMALL_PRODUCT if is_faster or instruction_set == "default" else ANY_PRODUCT
        for dtype, is_faster in library_is_faster.items()
    }


def set_limits(new: dict[torch.dtype, int]) -> None:
    limits.update(new)
    _C.set_product_limits(*[limits[dtype] for dtype in COMPUTE_DTYPE])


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


set_limits(product_limits(_C.instruction_set(), _C.is_amd, _C.has_bfloat16))
