"""The C++ extension. Its tensors must be readable, and their dimensions merge into two or three."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from torch import Tensor

from torchnn.options import LossOptions

is_amd: bool
has_bfloat16: bool
compiler: str

def connect(
    torch: ModuleType, model_tensor: Callable[..., Tensor], parallel_for: int, /
) -> None: ...
def supported_instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...
def instruction_set() -> str: ...

# Questions about any objects; see csrc/fits.h.
def are_readable(*tensors: object) -> bool: ...
def are_alike(*tensors: object) -> bool: ...
def are_rows_and_labels(rows: object, labels: object, /) -> bool: ...
def are_layers(input: object, /, *parameters: object) -> bool: ...

# Kernels; see csrc/calls.h.
def check_labels(labels: Tensor, classes: int, ignore_index: int, /) -> int: ...
def loss(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    keep: bool,
    shard: tuple[int, int] | None,
    /,
) -> tuple[Tensor, Tensor | None]: ...
def loss_backward(
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    statistics: Tensor,
    in_place: bool,
    shard: tuple[int, int] | None,
    /,
) -> Tensor: ...
def categorical(p: Tensor, target: Tensor, reduction: str, eps: float, /) -> Tensor: ...
def categorical_backward(
    grad: Tensor, p: Tensor, target: Tensor, reduction: str, eps: float, /
) -> Tensor: ...
def softmax(input: Tensor, grad: Tensor | None, dim: int, /) -> Tensor: ...
def map(formula: str, inputs: Sequence[Tensor], scale: float, sums: bool, /) -> Tensor: ...
def multiply(out: Tensor, left: Tensor, right: Tensor, addend: Tensor | None, /) -> None: ...
def chain(
    input: Tensor,
    parameters: Sequence[Tensor | None],
    activations: Sequence[str],
    keep: bool,
    limits: tuple[int, int],
    /,
) -> list[Any] | None: ...
def chain_backward(
    grad: Tensor,
    inputs: Sequence[Tensor],
    parameters: Sequence[Tensor | None],
    activations: Sequence[str],
    input_activation: str,
    needs: Sequence[bool],
    limits: tuple[int, int],
    /,
) -> list[Tensor | None] | None: ...
