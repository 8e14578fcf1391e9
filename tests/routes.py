"""Switches that send the ops down one route or another."""

import os
from importlib import import_module

import pytest

import torchnn
from torchnn import _C, backends
from torchnn.backends.cpu import ANY_PRODUCT

# These have no other route for a small head than the fused one.
ALWAYS_FUSED = ["reference", "eager", "triton", "cuda"]


def fuse_heads(monkeypatch):
    """A head as small as the tests' otherwise runs as Dense and then the loss."""
    monkeypatch.setattr(torchnn.functional, "is_faster_unfused", lambda *_: False)


def take_route(route, monkeypatch):
    """Makes the ops take this route, and returns the device to put tensors on."""
    if route == "cuda":
        return "cuda"
    if route in ALWAYS_FUSED:
        fuse_heads(monkeypatch)
    if route in ("reference", "eager"):
        monkeypatch.setattr(backends, "cpu", getattr(backends, route))
    elif route == "triton":
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("with a GPU, these cases run on it")
        pytest.importorskip("triton")
        monkeypatch.setattr(backends, "cpu", import_module("torchnn.backends.cuda").cuda)
    else:
        limit = 0 if route == "library" else ANY_PRODUCT
        monkeypatch.setattr(backends.cpu, "limits", dict.fromkeys(backends.cpu.limits, limit))
        if route != "library":
            _C.use_instruction_set(route)
    return "cpu"
