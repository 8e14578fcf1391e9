"""The rule for when a matrix product goes to torch's libraries instead of our kernel."""

import torch

from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.extension import _C

# Up to this many multiply-adds a call into a library costs about as much as the arithmetic.
SMALL_PRODUCT = 1 << 21
ANY_PRODUCT = 1 << 62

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


set_limits(product_limits(_C.instruction_set(), _C.is_amd, _C.has_bfloat16))
