"""What deferred logits hold in place of their values, and how the values follow from that."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd.graph import Node

from torchnn.core.autocast import no_autocast
from torchnn.ops.dense import dense_forward


class Geometry(NamedTuple):
    """Where a view lies in a contiguous buffer."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor) -> "Geometry":
        return Geometry(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))

    def view(self, buffer: Tensor) -> Tensor:
        return buffer.as_strided(*self)

    def has_whole_rows(self, classes: int) -> bool:
        """Whether the last dimension runs over the classes of one row of the buffer."""
        jumps = [stride for size, stride in zip(self.shape[:-1], self.strides) if size > 1]
        is_row = self.shape[-1:] == (classes,) and self.strides[-1] == 1
        return is_row and all(jump % classes == 0 for jump in (self.offset, *jumps))

    def select_rows(self, by_row: Tensor, classes: int) -> Tensor:
        """From a vector with an entry for each row of the buffer, those of this view's rows."""
        strides = [stride // classes for stride in self.strides[:-1]]
        rows = by_row.as_strided(self.shape[:-1], strides, self.offset // classes)
        return rows.clone(memory_format=torch.contiguous_format).view(prod(rows.shape))


class Step(NamedTuple):
    """An elementwise operation on whole rows of one buffer, which gives the next buffer."""

    source: Geometry
    operation: Callable[..., Tensor]
    operands: tuple[object, ...]  # a bias or a number, if any


class Product:
    """One call of an output layer. It has its own copies of the operands, so they cannot change."""

    node: Node | None = None  # of the logits as the layer returned them
    # Whether someone may look at the gradient of these logits, or of any derived from them.
    is_gradient_observed = False

    def __init__(self, operands: tuple[Tensor, Tensor, Tensor | None] | None) -> None:
        self.operands = operands  # the input, weight and bias, until the product is computed
        self.classes = len(operands[1]) if operands else 0
        self.buffers: WeakSet[Buffer] = WeakSet()

    def compute(self) -> None:
        """Fills every buffer that is still in use, so that one matrix product serves them all.

        A buffer that was filled later could not start from another, which may have been changed.
        """
        if (operands := self.operands) is None:
            return
        with torch.inference_mode(False), torch.no_grad(), no_autocast(operands[0]):
            logits = dense_forward(*operands)
            for buffer in list(self.buffers):
                values = logits
                for source, operation, others in buffer.steps:
                    values = operation(source.view(values), *others).contiguous()
                buffer.values = values
        self.operands = self.node = None


class Buffer:
    """The memory that some logits and their views would share."""

    values: Tensor  # once the product has been computed

    def __init__(self, product: Product, steps: tuple[Step, ...] = ()) -> None:
        self.product, self.steps = product, steps
        product.buffers.add(self)
