"""What this machine can do at best, measured."""

from collections.abc import Callable
from functools import cache

import torch
from harness import clock

import torchnn.functional as F


def _best(candidates: list[Callable[[], object]], device: str) -> float:
    return min(clock(run, 1, device) for _ in range(24) for run in candidates)


@cache
def product_peak(device: str, dtype: torch.dtype) -> float:
    """FLOP/s of the fastest square product on offer, in `dtype` or, for half, float32."""
    size = 1536 if device == "cpu" else 8192
    a, b = torch.randn(
        2, size, size, device=device, dtype=torch.promote_types(dtype, torch.float32)
    )
    routes = [lambda: torch.mm(a, b), lambda: F.dense(a, b)]
    if device == "cpu" and a.dtype is torch.float32 and torch.backends.mkldnn.is_available():
        packed = a.to_mkldnn(), b.to_mkldnn()
        routes.append(lambda: torch.nn.functional.linear(*packed))
    if dtype.itemsize == 2:
        halves = a.to(dtype), b.to(dtype)
        routes.append(lambda: F.dense(*halves))
    return 2 * size**3 / _best(routes, device)


@cache
def copy_bandwidth(device: str) -> float:
    """Bytes a second, read and written, of a copy between buffers far larger than the caches."""
    source, target = torch.ones(2, 1 << 27, device=device)
    routes = [lambda: target.copy_(source), lambda: torch.neg(source, out=target)]
    return 2 * source.nbytes / _best(routes, device)
