"""Checks on the tensors that users pass to any op, and their conversion to what Functions take."""

from collections.abc import Sequence
from math import prod
from typing import Any, TypeGuard

import torch
from torch import Tensor, is_autocast_enabled
from torch.overrides import has_torch_function_unary

from torchnn.core.autocast import autocast_dtype, cast, is_castable
from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.extension import _C
from torchnn.core.internals import is_watched, records_graph
from torchnn.core.kernel import PLAIN_TENSORS, check_storage

# Reading a tensor's attributes from Python takes longer than a small kernel. These five say in one
# call that the usual arguments have come: plain CPU tensors, which nothing is watching and in which
# the checks below would find nothing. `Function.apply_directly` may then follow.


def are_alike(*tensors: object) -> bool:
    return not is_watched() and _C.are_alike(*tensors)


def are_rows_and_labels(input: object, target: object) -> bool:
    return not is_watched() and _C.are_rows_and_labels(input, target)


def are_layers(input: object, *parameters: object) -> bool:
    return not is_watched() and not is_autocast_enabled("cpu") and _C.are_layers(input, *parameters)


def are_plain(*tensors: Tensor | None) -> bool:
    return not is_watched() and _C.are_readable(*tensors)


def are_features(input: object, normalized_shape: object, *vectors: object) -> bool:
    return not is_watched() and _C.are_features(input, normalized_shape, *vectors)


class Deferred(Tensor):
    """Logits that `convert` has not computed yet. PyTorch's cross-entropy of them is fused."""


def is_distributed(*tensors: object) -> bool:
    """Whether any is a DTensor, asked without the slow import of its class."""
    return "DTensor" in [type(tensor).__name__ for tensor in tensors]


def is_tracked(*tensors: object) -> bool:
    """Whether autograd is recording what is done to any of these."""
    return records_graph() and any(
        isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors
    )


def is_irregular(tensor: object) -> bool:
    """Whether this is a tensor without ordinary strides: sparse, nested and the like."""
    return isinstance(tensor, Tensor) and (tensor.layout is not torch.strided or tensor.is_nested)


def is_ordinary(tensor: object) -> TypeGuard[Tensor]:
    """A plain strided tensor of a dtype that the ops take."""
    if not isinstance(tensor, Tensor) or type(tensor) not in PLAIN_TENSORS:
        return False
    return not is_irregular(tensor) and tensor.dtype in COMPUTE_DTYPE


def has_torch_function(tensor: object) -> bool:
    """Whether this is a tensor subclass that intercepts PyTorch's functions."""
    is_subclass = isinstance(tensor, Tensor) and type(tensor) not in PLAIN_TENSORS
    return is_subclass and has_torch_function_unary(tensor)


def has_own_linear(tensor: object) -> bool:
    """Whether PyTorch's `linear` may know something of this tensor that its formula does not."""
    return has_torch_function(tensor) or is_irregular(tensor)


def real(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(tensor).__name__}")
    if is_irregular(tensor):
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} must be an ordinary strided tensor, got a {kind} one")
    if tensor.dtype not in COMPUTE_DTYPE and (
        tensor.is_floating_point() or tensor.is_complex() or tensor.is_quantized
    ):
        raise TypeError(f"{name} has dtype {tensor.dtype}, which torchnn does not support")
    if not is_watched():
        check_storage(tensor)


def floating(name: str, tensor: Tensor) -> None:
    real(name, tensor)
    if tensor.dtype not in COMPUTE_DTYPE:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, got {tensor.dtype}")


def beside(name: str, tensor: Tensor, input: Tensor) -> None:
    """A second operand, which must be on the input's device."""
    real(name, tensor)
    if not (tensor.is_cpu and input.is_cpu) and tensor.device != input.device:
        raise ValueError(f"{name} is on {tensor.device}, but input is on {input.device}")


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    sizes = zip(reversed(shape), reversed(to))
    return len(shape) <= len(to) and all(size == 1 or size == full for size, full in sizes)


def same_shape(input: Tensor, target: Tensor) -> None:
    if input.shape != target.shape:
        raise ValueError(
            f"target must have input's shape {tuple(input.shape)}, got {tuple(target.shape)}"
        )


def layers(
    input: Tensor,
    *parameters: Tensor | None,
    name: str = "input",
    prefix: str = "",
    casts_weights: bool = True,
) -> Sequence[Any]:
    """An input and each Dense layer's weight and bias, in the dtype that autocast wants.

    Without `casts_weights`, a weight is only checked, and its cast is left to the caller.
    """
    floating(name, input)
    if input.dim() == 0:
        raise ValueError(f"{name} must have shape (..., features), got a scalar")
    dtype = autocast_dtype(input)
    input = cast(input, dtype) if dtype else input

    def parameter(kind: str, tensor: Tensor) -> Tensor:
        beside(prefix + kind, tensor, input)
        if not casts_weights and kind == "weight" and input.dtype is dtype and is_castable(tensor):
            return tensor
        tensor = cast(tensor, dtype) if dtype else tensor
        if tensor.dtype is not input.dtype:
            raise TypeError(f"{prefix}{kind} is {tensor.dtype}, but {name} is {input.dtype}")
        return tensor

    width = input.shape[-1]
    checked: list[Tensor | None] = [input]
    for weight, bias in zip(parameters[::2], parameters[1::2]):
        weight = parameter("weight", weight)  # type: ignore[arg-type]
        if weight.dim() != 2 or weight.shape[1] != width:
            raise ValueError(
                f"{prefix}weight must have shape (outputs, {width}) for {name} with {width} "
                f"features, got {tuple(weight.shape)}"
            )
        width = weight.shape[0]
        bias = None if bias is None else parameter("bias", bias)
        if bias is not None and bias.shape != (width,):
            raise ValueError(f"{prefix}bias must have shape ({width},), got {tuple(bias.shape)}")
        checked += weight, bias
    return checked


def fitting_layers(input: object, *parameters: object) -> Sequence[Any] | None:
    """As `layers`, but None for anything unusual or wrong, which the caller leaves to others."""
    if not is_ordinary(input) or not all(t is None or is_ordinary(t) for t in parameters):
        return None
    try:
        return layers(input, *parameters)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None


def as_rows(tensor: Tensor) -> Tensor:
    """(..., features) as (rows, features)."""
    return tensor if tensor.ndim == 2 else tensor.reshape(prod(tensor.shape[:-1]), tensor.shape[-1])
