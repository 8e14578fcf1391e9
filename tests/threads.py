"""Watches how the kernels share their loops between threads. That takes no more cores."""

import ctypes
import threading
from collections import Counter
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_int32, c_int64, c_void_p

import torch

from torchnn.core import extension

Body = CFUNCTYPE(None, c_int64, c_int64, c_void_p)
ParallelFor = CFUNCTYPE(c_int32, c_int64, c_int64, c_int64, Body, c_void_p)


@contextmanager
def watched_loops(threads, progress=None):
    """Gives a list that gets a Counter for each parallel loop: how much each thread did.

    That is the number of its items, or else by how much it raised `progress()`.
    """
    loops, lock = [], threading.Lock()
    torchs_loop = ParallelFor(extension._address_of("torch_parallel_for"))

    @ParallelFor
    def watched_loop(begin, end, grain, body, context):
        @Body
        def watched_body(first, last, context):
            with lock:
                before = progress() if progress else first
                body(first, last, context)
                loops[-1][threading.get_ident()] += (progress() if progress else last) - before

        loops.append(Counter())
        return torchs_loop(begin, end, grain, watched_body, context)

    def find(symbol):
        if symbol == "torch_parallel_for":
            return ctypes.cast(watched_loop, c_void_p).value
        return extension._address_of(symbol)

    torch.set_num_threads(threads)
    extension._C.connect(torch, extension._template, find)
    try:
        yield loops
    finally:
        extension._C.connect(torch, extension._template, extension._address_of)


def busy_threads(loop):
    """How many threads did at least half as much as the busiest."""
    return sum(2 * share >= max(loop.values()) > 0 for share in loop.values())
