"""Fewer page faults: huge pages for large tensors, and a way to keep the memory that is freed."""

import ctypes
import platform
from collections.abc import Sequence

from torch import Tensor

from torchnn.core.extension import _C

# The numbers of mallopt's parameters, from glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
_KEEPING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# By default glibc raises its two thresholds as large blocks are freed. It never does so again once
# either has been set, so these are the highest that it would reach.
_USUAL = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 32 << 20, _TRIM_THRESHOLD: 64 << 20}


def empty_in_huge_pages(shape: Sequence[int], like: Tensor) -> Tensor:
    """`like.new_empty(shape)`. On Linux its first use faults once in 2 MB, not once in 4 KB."""
    tensor = like.new_empty(shape)
    _C.ask_for_huge_pages(tensor)
    return tensor


def keep_memory(enabled: bool = True) -> None:
    """Has the whole process keep freed CPU memory for reuse. `keep_memory(False)` gives it back.

    Otherwise each large tensor comes fresh from the operating system, which clears it a page at a
    time. This works where the C library is glibc, as on most Linux, and does nothing elsewhere.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    for parameter, value in (_KEEPING if enabled else _USUAL).items():
        libc.mallopt(parameter, value)
    if not enabled:
        libc.malloc_trim(0)
