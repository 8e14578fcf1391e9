"""One rule for each kind of module that `convert` speeds up.

A rule takes the module and its arguments, and returns our result. Wherever ours might differ, be
refused or not be faster, it returns NotImplemented, and the module's own `forward` runs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torchnn import functional as F
from torchnn.core import checks, product
from torchnn.core.extension import _C
from torchnn.core.internals import buffer, has_function_mode, weight_and_bias
from torchnn.core.kernel import PLAIN_TENSORS, check_storage
from torchnn.core.options import loss_options
from torchnn.norms import describe
from torchnn.ops.dense_cross_entropy import checked_head
from torchnn.ops.softmax_cross_entropy import checked_loss
from torchnn.sequential import ACTIVATION_LAYERS, call_fused

# Tests set this, so that small programs take our route on any processor.
ALWAYS_PAYS = False

# The fewest elements from which ours is faster. A Function written in Python costs several
# microseconds more than a built-in op, and the kernel must win that back.
FEWEST_FOR_ACTIVATION = 1 << 19
FEWEST_FOR_RELU = 1 << 23  # it has no arithmetic to win with, only page faults
FEWEST_FOR_SOFTMAX = 1 << 18
FEWEST_FOR_SQUARED_ERROR = 1 << 17
FEWEST_FOR_LAYER_NORM = 1 << 19
FEWEST_FOR_BATCH_NORM = 100_000
FEWEST_FOR_EVALUATING_BATCH_NORM = 1 << 19
FEWEST_MULTIPLY_ADDS = 1 << 20  # for a Linear by itself
# Under torch.compile, autocast or a default device each of our calls costs far more, and then only
# calls of this size gain.
FEWEST_WITH_OVERHEAD = 1 << 20
FEWEST_MULTIPLY_ADDS_WITH_OVERHEAD = 1 << 22


def _has_overhead() -> bool:
    return is_dynamo_compiling() or has_function_mode()


def _is_ours(tensor: Tensor) -> bool:
    return checks.is_ordinary(tensor) and tensor.is_cpu


def is_large_enough(input: Tensor, fewest: int) -> bool:
    return type(input) in PLAIN_TENSORS and (ALWAYS_PAYS or input.numel() >= fewest)


def _pays(input: Tensor) -> bool:
    return _is_ours(input) and (not _has_overhead() or is_large_enough(input, FEWEST_WITH_OVERHEAD))


def _products_pay(x: Tensor, parameters: Sequence[Any], fewest: int = 0) -> bool:
    if type(x) not in PLAIN_TENSORS or not x.is_cpu:
        return False
    low = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
    if low or _has_overhead():
        fewest = FEWEST_MULTIPLY_ADDS_WITH_OVERHEAD
    most = product.limits.get(low or x.dtype, 0)
    if ALWAYS_PAYS or (not fewest and most == product.ANY_PRODUCT):
        return True
    if not all(checks.is_ordinary(t) and t.numel() and t.dim() for t in (x, *parameters[::2])):
        return False
    # Beyond `most` we would call the same library as PyTorch does.
    largest = x.numel() // x.shape[-1] * max([weight.numel() for weight in parameters[::2]])
    return fewest <= largest <= most


def linear(module: nn.Linear, input: Tensor) -> Tensor:
    layer = weight_and_bias(module)
    if not _products_pay(input, layer, FEWEST_MULTIPLY_ADDS):
        return NotImplemented
    if checks.are_layers(input, *layer):
        return F.dense(input, *layer)
    fitting = checks.fitting_layers(input, *layer)
    return F.dense(*fitting) if fitting else NotImplemented


def sequential(module: nn.Sequential, input: Tensor) -> Tensor:
    return call_fused(module, input, _products_pay)


def activation(ours: type[nn.Module], module: nn.Module, input: Tensor) -> Tensor:
    if not _pays(input) or getattr(module, "inplace", False):
        return NotImplemented
    return ours.forward(module, input)


def softmax(module: nn.Softmax, input: Tensor) -> Tensor:
    if not (_pays(input) and input.is_contiguous()):
        return NotImplemented
    # Across any other dimension PyTorch's kernel can be the faster.
    is_last = type(module.dim) is int and module.dim in (-1, input.dim() - 1)
    return F.softmax(input, -1) if is_last else NotImplemented


def norm(module: nn.Module, input: Tensor) -> Tensor:
    call = describe(module, input) if _pays(input) and input.is_contiguous() else None
    return NotImplemented if call is None else call.apply(input)


def batch_norm(module: nn.BatchNorm1d, input: Tensor) -> Tensor:
    # PyTorch's kernel can be the faster in half precision, and when it evaluates few positions.
    pays = module.training or (
        input.dim() == 2 and is_large_enough(input, FEWEST_FOR_EVALUATING_BATCH_NORM)
    )
    return norm(module, input) if pays and input.dtype.itemsize > 2 else NotImplemented


def squared_error(module: nn.MSELoss, input: Tensor, target: Tensor) -> Tensor:
    if not (_pays(input) and _is_ours(target)):
        return NotImplemented
    first, second = ((t.dtype, t.shape, t.stride()) for t in (input, target))
    if first != second or module.reduction not in ("mean", "sum", "none"):
        return NotImplemented
    return F.squared_error(input, target, reduction=module.reduction)


def _twin_takes(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Our losses take dtypes and shapes that PyTorch's refuse or promote."""
    if not _pays(input) or input.dim() < 2 or type(target) not in PLAIN_TENSORS:
        return False
    if weight is not None and not (_is_ours(weight) and weight.dtype is input.dtype):
        return False
    return target.dtype is (input.dtype if target.dim() == input.dim() else torch.int64)


def _unless_refused(
    loss: Callable[..., Any], module: Any, ignore_index: int, tensors: Sequence[Any], *rest: bool
) -> Tensor:
    """Our losses raise before they change anything, so the twin can still give its own answer."""
    try:
        options = loss_options(ignore_index, module.reduction, module.label_smoothing, 1, None, 0)
        return loss(*tensors, options, *rest)
    except (TypeError, ValueError, IndexError):
        if not is_dynamo_compiling():
            check_storage(*tensors)
        return NotImplemented


def cross_entropy(module: nn.CrossEntropyLoss, input: Tensor, target: Tensor) -> Tensor:
    weight = buffer(module, "weight")
    is_usual = weight is None and not _has_overhead() and _C.are_rows_and_labels(input, target)
    if not (is_usual or _twin_takes(input, target, weight)):
        return NotImplemented
    return _unless_refused(checked_loss, module, module.ignore_index, (input, target, weight))


def linear_cross_entropy(module: Any, input: Tensor, target: Tensor) -> Tensor:
    # The twin reads its layer's parameters and never calls it, so neither do we.
    layer, weight, index = module.linear, buffer(module, "weight"), module.ignore_index
    if type(layer) is not nn.Linear or not _twin_takes(input, target, weight) or input.dim() > 2:
        return NotImplemented
    matrix, bias = weight_and_bias(layer)
    is_plain = _is_ours(matrix) and matrix.shape == (module.num_classes, layer.in_features)
    if not is_plain or module.out_features or (target.dim() == 2 and index is not None):
        return NotImplemented
    tensors = input, matrix, bias, target, weight
    return _unless_refused(checked_head, module, -100 if index is None else index, tensors, False)


class Rule(NamedTuple):
    compute: Callable[..., Tensor]
    fewest: int = 0  # elements of the input, below which `compute` is not even asked
    when: str = ""  # for `explain`


RULES: dict[type, Rule] = {
    nn.Linear: Rule(linear, 0, f"in a Sequential, or from {FEWEST_MULTIPLY_ADDS:,} multiply-adds"),
    nn.Sequential: Rule(sequential, 0, "fuses each Linear with the activation after it"),
    nn.Softmax: Rule(softmax, FEWEST_FOR_SOFTMAX, "along the last dimension,"),
    nn.LayerNorm: Rule(norm, FEWEST_FOR_LAYER_NORM),
    nn.RMSNorm: Rule(norm, 0, "at any size"),  # PyTorch's is several ops
    nn.BatchNorm1d: Rule(batch_norm, FEWEST_FOR_BATCH_NORM, "in training, in full precision,"),
    nn.MSELoss: Rule(squared_error, FEWEST_FOR_SQUARED_ERROR),
    nn.CrossEntropyLoss: Rule(cross_entropy, 0, "at any size"),
}
for _layer in ACTIVATION_LAYERS:
    RULES[_layer.__base__] = Rule(
        partial(activation, _layer),
        FEWEST_FOR_RELU if _layer.fuses_as == "relu" else FEWEST_FOR_ACTIVATION,
        "after a Linear in a Sequential, or",
    )
if hasattr(nn, "LinearCrossEntropyLoss"):  # from torch 2.13
    RULES[nn.LinearCrossEntropyLoss] = Rule(linear_cross_entropy, 0, "never holds large logits")
