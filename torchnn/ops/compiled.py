"""Tells Dynamo to put each op in its graph whole, for the next stage to trace.

Dynamo can trace a Function by itself, but then not under `torch.func`. The next stage calls `apply`
on stand-in tensors, for which the registered back end is chosen.
"""

import torch

from torchnn.ops.function import Function

for function in Function.__subclasses__():
    torch.compiler.allow_in_graph(function)
