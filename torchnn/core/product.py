"""The rule for when a matrix product goes to torch's libraries instead of our kernel."""

import platform
import sys
from typing import NamedTuple

import torch

from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.extension import _C

# Up to this many multiply-adds a call into a library costs about as much as the arithmetic.
SMALL_PRODUCT = 1 << 21
# Accelerate runs on Apple's matrix unit, at several times the rate of any vector code. So it is
# ahead once ours would take as long as the call, about 5 µs. This is an estimate, and untimed.
SMALL_PRODUCT_ON_APPLE = 1 << 18
# With AVX-512 our kernel is ahead of MKL on Intel too, up to this size. Beyond it MKL draws level.
MEDIUM_PRODUCT = 1 << 27
ANY_PRODUCT = 1 << 62

# For each dtype, the most multiply-adds of a product that our kernel takes.
limits: dict[torch.dtype, int] = {}


class Processor(NamedTuple):
    instruction_set: str  # of our kernels
    is_amd: bool = False
    is_apple: bool = False  # Apple's own, under macOS
    # Whether it multiplies these natively, and torch has oneDNN to do so with.
    has_bfloat16: bool = False
    has_float16: bool = False


def this_processor() -> Processor:
    has_onednn = torch.backends.mkldnn.is_available()
    return Processor(
        _C.instruction_set(),
        is_amd=_C.is_amd,
        is_apple=sys.platform == "darwin" and platform.machine() == "arm64",
        has_bfloat16=_C.has_bfloat16 and has_onednn,
        has_float16=_C.has_float16 and has_onednn,
    )


def product_limits(processor: Processor) -> dict[torch.dtype, int]:
    # MKL is tuned for Intel, and leaves AMD's cores partly idle. We are tuned for AVX2 and up.
    if processor.is_amd and processor.instruction_set != "default":
        return dict.fromkeys(COMPUTE_DTYPE, ANY_PRODUCT)
    small = SMALL_PRODUCT_ON_APPLE if processor.is_apple else SMALL_PRODUCT
    full = MEDIUM_PRODUCT if processor.instruction_set == "avx512" else small
    # Torch emulates a half precision that the processor lacks, many times slower than we widen it.
    return {
        torch.float32: full,
        torch.float64: full,
        torch.bfloat16: small if processor.has_bfloat16 else ANY_PRODUCT,
        torch.float16: small if processor.has_float16 else ANY_PRODUCT,
    }


def set_limits(new: dict[torch.dtype, int]) -> None:
    limits.update(new)
    _C.set_product_limits(*[limits[dtype] for dtype in COMPUTE_DTYPE])


set_limits(product_limits(this_processor()))
