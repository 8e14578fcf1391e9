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
from torchnn.core.autocast import autocast_dtype
from torchnn.core.internals import buffer, has_function_mode, weight_and_bias
from torchnn.core.kernel import PLAIN_TENSORS, check_storage
from torchnn.sequential import ACTIVATION_LAYERS, call_fused

# Tests set this, so that small programs take our route on any processor.
ALWAYS_PAYS = False

# The fewest elements from which ours is faster. A Function written in Python costs several
# microseconds more than a built-in op, and the kernel must win that back.
FEWEST_FOR_ACTIVATION = 1 << 19
FEWEST_FOR_RELU = 1 << 23  # it has no arithmetic to win with, only page faults
FEWEST_FOR_SOFTMAX = 1 << 18
FEWEST_FOR_SQUARED_ERROR = 1 << 17
FEWEST_MULTIPLY_ADDS = 1 << 20  # for a Linear by itself
# Under torch.compile, autocast or a default device each of our calls costs far more, and then only
# calls of this size gain.
FEWEST_WITH_OVERHEAD = 1 << 20
FEWEST_MULTIPLY_ADDS_WITH_OVERHEAD = 1 << 22


def _has_overhead() -> bool:
    return is_dynamo_compiling() or has_function_mode()


def _is_ours(tensor: Tensor) -> bool:
    return checks.is_ordinary(tensor) and tensor.is_cpu


def _pays(input: Tensor, fewest: int) -> bool:
    if type(input) not in PLAIN_TENSORS:
        return False
    fewest = max(fewest, FEWEST_WITH_OVERHEAD) if _has_overhead() else fewest
    return (ALWAYS_PAYS or input.numel() >= fewest) and _is_ours(input)


def _products_pay(x: Tensor, parameters: Sequence[Any], fewest: int = 0) -> bool:
    if type(x) not in PLAIN_TENSORS or not x.is_cpu:
        return False
    low = autocast_dtype(x)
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


def activation(ours: type[nn.Module], fewest: int, module: nn.Module, input: Tensor) -> Tensor:
    if not _pays(input, fewest) or getattr(module, "inplace", False):
        return NotImplemented
    return ours.forward(module, input)


def softmax(module: nn.Softmax, input: Tensor) -> Tensor:
    if not (_pays(input, FEWEST_FOR_SOFTMAX) and input.is_contiguous()):
        return NotImplemented
    # Across any other dimension PyTorch's kernel can be the faster.
    is_last = type(module.dim) is int and module.dim in (-1, input.dim() - 1)
    return F.softmax(input, -1) if is_last else NotImplemented


def squared_error(module: nn.MSELoss, input: Tensor, target: Tensor) -> Tensor:
    if not (_pays(input, FEWEST_FOR_SQUARED_ERROR) and _is_ours(target)):
        return NotImplemented
    first, second = ((t.dtype, t.shape, t.stride()) for t in (input, target))
    if first != second or module.reduction not in ("mean", "sum", "none"):
        return NotImplemented
    return F.squared_error(input, target, reduction=module.reduction)


def _twin_takes(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Our losses take dtypes and shapes that PyTorch's refuse or promote."""
    if not _pays(input, 1) or input.dim() < 2 or type(target) not in PLAIN_TENSORS:
        return False
    if weight is not None and not (_is_ours(weight) and weight.dtype is input.dtype):
        return False
    return target.dtype is (input.dtype if target.dim() == input.dim() else torch.int64)


def _unless_refused(
    loss: Callable[..., Tensor], module: nn.Module, *args: Tensor, **options: object
) -> Tensor:
    """Our losses raise before they change anything, so the twin can still give its own answer."""
    try:
        return loss(
            *args, reduction=module.reduction, label_smoothing=module.label_smoothing, **options
        )
    except (TypeError, ValueError, IndexError):
        if not is_dynamo_compiling():
            check_storage(*args)
        return NotImplemented


def cross_entropy(module: nn.CrossEntropyLoss, input: Tensor, target: Tensor) -> Tensor:
    weight, loss = buffer(module, "weight"), F.softmax_cross_entropy
    is_usual = weight is None and checks.are_rows_and_labels(input, target)
    if not ((is_usual and not has_function_mode()) or _twin_takes(input, target, weight)):
        return NotImplemented
    return _unless_refused(
        loss, module, input, target, weight=weight, ignore_index=module.ignore_index
    )


def linear_cross_entropy(module: Any, input: Tensor, target: Tensor) -> Tensor:
    # The twin reads its layer's parameters and never calls it, so neither do we.
    layer, weight, index = module.linear, buffer(module, "weight"), module.ignore_index
    if type(layer) is not nn.Linear or not _twin_takes(input, target, weight) or input.dim() > 2:
        return NotImplemented
    matrix, bias = weight_and_bias(layer)
    is_plain = _is_ours(matrix) and matrix.shape == (module.num_classes, layer.in_features)
    if not is_plain or module.out_features or (target.dim() == 2 and index is not None):
        return NotImplemented
    options = {
        "linear_bias": bias,
        "weight": weight,
        "ignore_index": -100 if index is None else index,
    }
    return _unless_refused(F.dense_cross_entropy, module, input, matrix, target, **options)


class Rule(NamedTuple):
    compute: Callable[..., Tensor]
    when: str  # for `explain`


def _from(elements: int) -> str:
    return f"from {elements:,} elements"


RULES: dict[type, Rule] = {
    nn.Linear: Rule(linear, f"in a Sequential, or from {FEWEST_MULTIPLY_ADDS:,} multiply-adds"),
    nn.Sequential: Rule(sequential, "fuses each Linear with the activation after it"),
    nn.Softmax: Rule(softmax, f"along the last dimension, {_from(FEWEST_FOR_SOFTMAX)}"),
    nn.MSELoss: Rule(squared_error, _from(FEWEST_FOR_SQUARED_ERROR)),
    nn.CrossEntropyLoss: Rule(cross_entropy, "at any size"),
}
for _layer in ACTIVATION_LAYERS:
    _fewest = FEWEST_FOR_RELU if _layer.fuses_as == "relu" else FEWEST_FOR_ACTIVATION
    RULES[_layer.__base__] = Rule(
        partial(activation, _layer, _fewest), f"after a Linear in a Sequential, or {_from(_fewest)}"
    )
if hasattr(nn, "LinearCrossEntropyLoss"):  # from torch 2.13
    RULES[nn.LinearCrossEntropyLoss] = Rule(linear_cross_entropy, "without holding large logits")
