"""Checks on the tensors that users pass, and their conversion to what the Functions take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_autocast_enabled
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from torchnn.backends import PLAIN_TENSORS
from torchnn.dtypes import COMPUTE_DTYPE, autocast, autocast_dtype, computable_with
from torchnn.extension import _C
from torchnn.internals import assume
from torchnn.options import LossOptions

# Reading a tensor's attributes from Python takes longer than a small kernel. These three say in
# one call that the usual arguments have come and that the checks below would find nothing.


def are_alike(*tensors: Tensor) -> bool:
    return not is_dynamo_compiling() and _C.are_alike(*tensors)


def are_rows_and_labels(input: Tensor, target: Tensor) -> bool:
    return not is_dynamo_compiling() and _C.are_rows_and_labels(input, target)


def are_layers(input: Tensor, *parameters: Tensor | None) -> bool:
    if is_dynamo_compiling() or is_autocast_enabled("cpu"):
        return False
    return _C.are_layers(input, *parameters)


def is_distributed(*tensors: object) -> bool:
    """Whether any is a DTensor, asked without the slow import of its class."""
    return "DTensor" in [type(tensor).__name__ for tensor in tensors]


def is_tracked(*tensors: object) -> bool:
    """Whether autograd is recording what is done to any of these."""
    return torch.is_grad_enabled() and any(
        isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors
    )


def is_irregular(tensor: object) -> bool:
    """Whether this is a tensor with no strides to speak of: sparse, nested and the like."""
    return isinstance(tensor, Tensor) and (tensor.layout is not torch.strided or tensor.is_nested)


def is_ordinary(tensor: Any) -> bool:
    """A plain strided tensor of a dtype that the ops take."""
    is_plain = type(tensor) in PLAIN_TENSORS and not is_irregular(tensor)
    return is_plain and tensor.dtype in COMPUTE_DTYPE


def has_own_linear(tensor: Any) -> bool:
    """Whether PyTorch's `linear` may know something of this tensor that its formula does not."""
    is_subclass = isinstance(tensor, Tensor) and type(tensor) not in PLAIN_TENSORS
    return (is_subclass and has_torch_function_unary(tensor)) or is_irregular(tensor)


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


def floating(name: str, tensor: Tensor) -> None:
    real(name, tensor)
    if tensor.dtype not in COMPUTE_DTYPE:
        raise TypeError(f"{name} must be float32, float64, bfloat16 or float16, got {tensor.dtype}")


def beside(name: str, tensor: Tensor, input: Tensor) -> None:
    """A second operand, which must be on the input's device."""
    real(name, tensor)
    if not (tensor.is_cpu and input.is_cpu) and tensor.device != input.device:
        raise ValueError(f"{name} is on {tensor.device}, but input is on {input.device}")


def layers(input: Tensor, *parameters: Any, prefix: str = "") -> Sequence[Any]:
    """An input and each Dense layer's weight and bias, in the dtype that autocast wants."""
    floating("input", input)
    if input.dim() == 0:
        raise ValueError("input must have shape (..., features), got a scalar")
    if dtype := autocast_dtype(input):
        input, *parameters = autocast(dtype, input, *parameters)  # type: ignore[assignment]
    width = input.shape[-1]
    for weight, bias in zip(parameters[::2], parameters[1::2]):
        _parameter(prefix + "weight", weight, input)
        if weight.dim() != 2 or weight.shape[1] != width:
            raise ValueError(
                f"{prefix}weight must have shape (outputs, {width}) for input with {width} "
                f"features, got {tuple(weight.shape)}"
            )
        width = weight.shape[0]
        if bias is not None:
            _parameter(prefix + "bias", bias, input)
            if bias.shape != (width,):
                raise ValueError(
                    f"{prefix}bias must have shape ({width},), got {tuple(bias.shape)}"
                )
    return input, *parameters


def _parameter(name: str, tensor: Tensor, input: Tensor) -> None:
    beside(name, tensor, input)
    if tensor.dtype is not input.dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but input is {input.dtype}")


def target(target: Tensor, input: Tensor, scores: Sequence[int], class_dim: int) -> Tensor:
    """Probabilities of shape `scores` as they are, or labels, which lack `class_dim`, as int64."""
    labels = (*scores[:class_dim], *scores[class_dim + 1 :])
    beside("target", target, input)
    # For a single row, PyTorch takes a list of one label too.
    if len(labels) == 0 and target.shape == (1,) and scores != (1,):
        target = target[0]
    shape = target.shape
    if torch.compiler.is_compiling() and len(shape) == len(labels):
        for size, wanted in zip(shape, labels):  # two masks give sizes that it cannot compare
            assume(size == wanted)
    if len(shape) == len(labels) and shape == labels:
        if scores[class_dim] == 0 and target.numel():
            raise ValueError("target holds labels, so input must have at least one class")
        if target.dtype is torch.int64:
            return target
        if target.is_floating_point():
            raise TypeError(f"target holds class labels, so must be integer, got {target.dtype}")
        return target.long()
    if len(shape) != len(scores) or shape != scores:
        raise ValueError(
            f"target must have shape {labels} for labels or {tuple(scores)} for "
            f"probabilities, got {tuple(shape)}"
        )
    return target


def classification(input: Tensor, given: Tensor) -> tuple[Tensor, Tensor]:
    """Scores with classes on dimension 1 and their target, as (N, C) or (N, C, D) and to match."""
    shape = input.shape
    rank = len(shape)
    if rank == 0:
        raise ValueError("input must have shape (C,), (N, C) or (N, C, ...), got a scalar")
    if rank == 1:
        return input.unsqueeze(0), target(given, input, shape, 0).unsqueeze(0)
    if rank == 2:
        return input, target(given, input, shape, 1)
    given = target(given, input, shape, 1)
    return input.flatten(2), given.flatten(2 if given.dim() == rank else 1)


def class_weight(
    weight: Tensor | None, input: Tensor, classes: int, has_labels: bool, options: LossOptions
) -> Tensor | None:
    """The class weights, and what a kind of target rules out."""
    if not has_labels and options.ignore_index >= 0:
        raise ValueError(
            f"ignore_index={options.ignore_index} needs class labels, not probabilities"
        )
    if weight is None:
        return None
    beside("weight", weight, input)
    if weight.shape != (classes,):
        raise ValueError(
            f"weight must have shape ({classes},), one for each class, got {tuple(weight.shape)}"
        )
    if has_labels and weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("weight requires grad, but gets none when target holds class labels")
    return computable_with(weight, input.dtype)
