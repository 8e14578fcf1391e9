"""Importing this tells Dynamo to put each op in its graph whole, for the next stage to trace.

Dynamo can trace a Function by itself, but then not under `torch.func`. The next stage calls `apply`
on stand-in tensors, for which each kernel shows its `torch.library` op.
"""

import torch

from torchnn.core.function import Function


def _allow(function: type[Function]) -> None:
    for subclass in function.__subclasses__():
        torch.compiler.allow_in_graph(subclass)
        _allow(subclass)


_allow(Function)
