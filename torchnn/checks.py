"""Checks on the tensors that users pass, and their conversion to what the Functions take."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchnn.dtypes import COMPUTE_DTYPE, computable_with
from torchnn.options import LossOptions


def is_irregular(tensor: object) -> bool:
    """Whether this is a tensor with no strides to speak of: sparse, nested and the like."""
    return isinstance(tensor, Tensor) and (tensor.layout is not torch.strided or tensor.is_nested)


def real(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(tensor).__name__}")
    if tensor.layout is not torch.strided or tensor.is_nested:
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


def layer(input: Tensor, width: int, weight: Tensor, bias: Tensor | None, prefix: str = "") -> int:
    """A Dense layer that is given `width` features like those of `input`. Returns its own width."""
    beside(prefix + "weight", weight, input)
    shape = weight.shape
    if len(shape) != 2 or shape[1] != width:
        raise ValueError(
            f"{prefix}weight must have shape (outputs, {width}) for input with {width} features, "
            f"got {tuple(shape)}"
        )
    if weight.dtype is not input.dtype:
        raise TypeError(f"{prefix}weight is {weight.dtype}, but input is {input.dtype}")
    if bias is not None:
        beside(prefix + "bias", bias, input)
        if bias.shape != (shape[0],):
            raise ValueError(f"{prefix}bias must have shape ({shape[0]},), got {tuple(bias.shape)}")
        if bias.dtype is not input.dtype:
            raise TypeError(f"{prefix}bias is {bias.dtype}, but input is {input.dtype}")
    return shape[0]


def features(input: Tensor) -> int:
    floating("input", input)
    if input.dim() == 0:
        raise ValueError("input must have shape (..., features), got a scalar")
    return input.shape[-1]


def target(target: Tensor, input: Tensor, scores: Sequence[int], labels: Sequence[int]) -> Tensor:
    """Probabilities of shape `scores` as they are, or labels of shape `labels` as int64."""
    beside("target", target, input)
    shape = target.shape
    if len(shape) == len(labels) and shape == labels:
        if target.dtype is torch.int64:
            return target
        if target.is_floating_point():
            raise TypeError(f"target holds class labels, so must be integer, got {target.dtype}")
        return target.long()
    if len(shape) != len(scores) or shape != scores:
        raise ValueError(
            f"target must have shape {tuple(labels)} for labels or {tuple(scores)} for "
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
        beside("target", given, input)
        if given.shape == (1,) and shape != (1,):  # PyTorch takes this for one label
            given = given[0]
        return input.unsqueeze(0), target(given, input, shape, ()).unsqueeze(0)
    if rank == 2:
        return input, target(given, input, shape, (shape[0],))
    given = target(given, input, shape, (shape[0], *shape[2:]))
    return input.flatten(2), given.flatten(2 if given.dim() == rank else 1)


def class_weight(
    weight: Tensor | None, input: Tensor, classes: int, has_labels: bool, options: LossOptions
) -> Tensor | None:
    """The class weights, and what a kind of target rules out."""
    if not has_labels and options.ignore_index >= 0:
        raise ValueError(
            f"ignore_index={options.ignore_index} needs class labels, but target holds probabilities"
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
