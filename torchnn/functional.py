"""The ops as functions. Each checks its arguments, follows autocast, and applies its Function.

`torch.fx.wrap` makes each one node of a symbolic trace, as PyTorch's own functions are.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import wrap

from torchnn import checks, ops
from torchnn.backends import check_labels, is_faster_unfused
from torchnn.backends.reference import Head, as_rows
from torchnn.dtypes import COMPUTE_DTYPE, autocast, autocast_dtype, computable_with
from torchnn.internals import is_intercepted, is_view
from torchnn.ops.dense import WideDenseFunction
from torchnn.ops.function import run
from torchnn.options import LossOptions, as_integer, check_eps, check_reduction, loss_options

__all__ = [
    "accuracy",
    "categorical_cross_entropy",
    "dense",
    "dense_cross_entropy",
    "relu",
    "sigmoid",
    "softmax",
    "softmax_cross_entropy",
    "squared_error",
    "step",
]


@wrap
def dense(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`: (..., inputs), (outputs, inputs), (outputs,) to (..., outputs)."""
    if not checks.are_layers(input, weight, bias):
        if checks.has_own_linear(input) or checks.has_own_linear(weight):
            return torch.nn.functional.linear(input, weight, bias)
        input, weight, bias = checks.layers(input, weight, bias)
    return run(ops.DenseFunction, input, weight, bias)


@wrap
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`, keeping NaN."""
    if not checks.are_alike(input):
        if checks.is_irregular(input):
            return torch.nn.functional.relu(input, inplace)
        checks.real("input", input)
        if input.dtype is torch.bool:
            raise TypeError("input must hold numbers, got torch.bool")
        if input.dtype not in COMPUTE_DTYPE:
            return input.clamp_min_(0) if inplace else input.clamp_min(0)
    if inplace and not _may_overwrite(input):
        return input.copy_(run(ops.ReLUFunction, input, False))
    return run(ops.ReLUFunction, input, inplace)


def _may_overwrite(input: Tensor) -> bool:
    """Autograd refuses some changes in place, but tells a Function only once it has made them."""
    if is_intercepted():
        return False
    is_tracked = input.requires_grad and torch.is_grad_enabled()
    return not (is_tracked and (input.is_leaf or is_view(input)))


@wrap
def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-input))`."""
    if not checks.are_alike(input):
        if checks.is_irregular(input):
            return torch.sigmoid(input)
        checks.real("input", input)
        if input.dtype not in COMPUTE_DTYPE:
            input = input.to(torch.get_default_dtype())
    return run(ops.SigmoidFunction, input)


@wrap
def step(input: Tensor) -> Tensor:
    """1 where `input > 0` and else 0, in the input's dtype. Its gradient is zero."""
    checks.real("input", input)
    if input.dtype not in COMPUTE_DTYPE:
        return (input > 0).to(input.dtype)
    return run(ops.StepFunction, input)


@wrap
def softmax(input: Tensor, dim: int = -1) -> Tensor:
    """`exp(input)`, scaled to sum to 1 along `dim`."""
    if not checks.are_alike(input):
        if checks.is_irregular(input) and input.is_nested:
            return torch.softmax(input, dim)
        checks.floating("input", input)
        if not input.is_cpu and autocast_dtype(input):
            [input] = autocast(torch.float32, input)
    dim, rank = as_integer("dim", dim), input.ndim
    if rank == 0 and dim in (0, -1):
        return softmax(input.unsqueeze(0)).squeeze(0)
    if not -rank <= dim < rank:
        raise ValueError(f"dim {dim} is out of range for input of shape {tuple(input.shape)}")
    return run(ops.SoftmaxFunction, input, dim)


@wrap
def squared_error(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """`(input - target) ** 2`, reduced. The shapes must be equal."""
    check_reduction(reduction)
    if not checks.are_alike(input, target):
        checks.real("input", input)
        checks.beside("target", target, input)
        if input.shape != target.shape:
            raise ValueError(
                f"target must have input's shape {tuple(input.shape)}, got {tuple(target.shape)}"
            )
        dtype = torch.promote_types(input.dtype, target.dtype)
        input, target = input.to(dtype), target.to(dtype)
        checks.floating("input", input)
    if input.dtype is not torch.float32 and autocast_dtype(input):
        input, target = autocast(torch.float32, input, target)
    return run(ops.SquaredErrorFunction, input, target, reduction)


def _as_given(loss: Tensor, input: Tensor, reduction: str) -> Tensor:
    """A loss of scores that `checks.classification` reshaped, in the shape and dtype expected."""
    if reduction == "none" and input.dim() != 2:
        loss = loss.reshape(input.shape[:1] + input.shape[2:] if input.dim() > 1 else ())
    return _rounded(loss, input)


def _rounded(loss: Tensor, input: Tensor) -> Tensor:
    return loss if loss.dtype is input.dtype or autocast_dtype(input) else loss.to(input.dtype)


@wrap
def softmax_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """The cross-entropy of `softmax(input)`, as `torch.nn.functional.cross_entropy` gives it.

    `input` holds logits (C,), (N, C) or (N, C, ...). `target` holds integer labels in that shape
    without C, or probabilities in that very shape. `weight` (C,) weighs the classes.

    The logits are multiplied by `logit_scale`, and then with `softcap=c` become `c * tanh(z / c)`.
    `z_loss` adds that multiple of `logsumexp(z) ** 2` to each kept position's loss.
    """
    options = loss_options(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    if weight is None and checks.are_rows_and_labels(input, target):
        return _rounded(ops.SoftmaxCrossEntropyFunction.apply(input, target, None, options), input)
    checks.floating("input", input)
    if checks.is_distributed(input, target, weight):
        from torchnn import sharding

        return sharding.softmax_cross_entropy(partial(_loss, options), input, target, weight)
    return _loss(options, input, target, weight)


def _loss(
    options: LossOptions, input: Tensor, target: Tensor, weight: Tensor | None, shard: Any = None
) -> Tensor:
    logits, target = checks.classification(input, target)
    has_labels = target.dim() < logits.dim()
    classes = logits.shape[1] if shard is None else shard.total_classes
    weight = checks.class_weight(weight, input, classes, has_labels, options)
    target = target if has_labels else computable_with(target, input.dtype)
    loss = run(ops.SoftmaxCrossEntropyFunction, logits, target, weight, options, shard)
    return _as_given(loss, input, options.reduction)


@wrap
def dense_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_predictions: bool = False,
) -> Any:
    """`softmax_cross_entropy` of `dense(input, linear_weight, linear_bias)`, without the logits.

    `input` is (..., features) and `linear_weight` (C, features). `target` holds labels (...) or
    probabilities (..., C). With `return_predictions` the result is `(loss, predicted_class)`.
    """
    options = loss_options(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    tensors = input, linear_weight, linear_bias, target, weight
    if checks.is_distributed(*tensors):
        from torchnn import sharding

        checks.floating("input", input)
        checks.floating("linear_weight", linear_weight)
        return sharding.dense_cross_entropy(partial(_head, options, return_predictions), *tensors)
    return _head(options, bool(return_predictions), *tensors)


def _head(
    options: LossOptions,
    predicts: bool,
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    shard: Any = None,
) -> Any:
    layer = input, linear_weight, linear_bias
    if not checks.are_layers(*layer):
        input, linear_weight, linear_bias = checks.layers(*layer, prefix="linear_")
    rows, is_flat = input, weight is None and checks.are_rows_and_labels(input, target)
    if not is_flat:
        classes, batch = linear_weight.shape[0], input.shape[:-1]
        target = checks.target(target, input, (*batch, classes), len(batch))
        has_labels = target.dim() == len(batch)
        classes = classes if shard is None else shard.total_classes
        weight = checks.class_weight(weight, input, classes, has_labels, options)
        if has_labels and shard is None:  # with no features, no kernel would get to see them
            check_labels(target, classes, options.ignore_index)
        rows, target = as_rows(input), target.reshape(-1) if has_labels else as_rows(target)

    head = Head(rows, linear_weight, linear_bias, target, weight)
    if not predicts and shard is None and is_faster_unfused(head, options):
        logits = run(ops.DenseFunction if rows.itemsize > 2 else WideDenseFunction, *head[:3])
        target = target if target.ndim == 1 else computable_with(target, input.dtype)
        result = run(ops.SoftmaxCrossEntropyFunction, logits, target, weight, options)
    else:
        result = run(ops.DenseCrossEntropyFunction, *head, options, predicts, shard)
    loss = _rounded(result[0] if predicts else result, input)
    if options.reduction == "none" and not is_flat:
        loss = loss.reshape(input.shape[:-1])
    return (loss, result[1].reshape(input.shape[:-1])) if predicts else loss


@wrap
def categorical_cross_entropy(
    input: Tensor, target: Tensor, *, reduction: str = "mean", eps: float = 1e-7
) -> Tensor:
    """The cross-entropy of *probabilities*, clipped to `[eps, 1 - eps]`.

    Shapes are those of `softmax_cross_entropy`. Train with that instead, on the logits: it is
    faster, and keeps a gradient where the clip here leaves none.
    """
    check_reduction(reduction)
    eps = check_eps(eps)
    checks.floating("input", input)
    p, target = checks.classification(input, target)
    if target.dim() == p.dim():
        target = computable_with(target, input.dtype)
    loss = run(ops.CategoricalCrossEntropyFunction, p, target, reduction, eps)
    return _as_given(loss, input, reduction)


@wrap
def accuracy(input: Tensor, target: Tensor, *, ignore_index: int = -100) -> Tensor:
    """The share of kept positions whose highest score is at the label; NaN if none is kept.

    `input` holds logits or probabilities and `target` labels or one-hot rows, shaped as for
    `softmax_cross_entropy`. The result is a float32 scalar.
    """
    ignore_index = as_integer("ignore_index", ignore_index)
    checks.floating("input", input)
    scores, labels = checks.classification(input.detach(), target)
    if scores.shape[1] == 0:
        raise ValueError(f"input must have at least one class, got shape {tuple(input.shape)}")
    if labels.dim() == scores.dim():
        labels = computable_with(labels, input.dtype).max(1).indices
    check_labels(labels, scores.shape[1], ignore_index)
    kept = labels != ignore_index
    # Tensor.max finds the same index as argmax, and several times as fast across positions.
    is_right = (scores.max(1).indices == labels) & kept
    return is_right.sum().float() / kept.sum()
