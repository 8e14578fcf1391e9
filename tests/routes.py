"""Switches that send the ops down one route or another."""

import os

import pytest

from torchnn import _C
from torchnn.core import product
from torchnn.core.kernel import KERNELS, decline
from torchnn.heads import plan

# These have no other route for a small head than the fused one.
ALWAYS_FUSED = ["reference", "eager", "triton", "cuda"]


def fuse_heads(monkeypatch):
    """A head as small as the tests' otherwise runs as Dense and then the loss."""
    monkeypatch.setattr(plan, "is_faster_unfused", lambda *_: False)


def limit_products(limit, *dtypes):
    """Our kernel takes products up to this size. `seed_and_restore` undoes it."""
    product.set_limits(dict.fromkeys(dtypes or product.limits, limit))


def is_interpreting():
    return any("triton" in str(kernel.cpu.__module__) for kernel in KERNELS if kernel.has_triton)


def take_route(route, monkeypatch):
    """Makes the ops take this route, and returns the device to put tensors on."""
    if route == "cuda":
        return "cuda"
    if route == "triton":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("with a GPU, these cases run on it")
        pytest.importorskip("triton")
    is_ours = route in _C.supported_instruction_sets()
    limit_products(product.ANY_PRODUCT if is_ours else 0)
    if is_ours:
        _C.use_instruction_set(route)
    elif route != "library":
        fuse_heads(monkeypatch)
        for kernel in KERNELS:
            is_triton = route == "triton" and kernel.has_triton
            monkeypatch.setattr(kernel, "cpu", kernel.triton() if is_triton else decline)
            if route == "reference":
                monkeypatch.setattr(kernel, "device", decline)
    return "cpu"
