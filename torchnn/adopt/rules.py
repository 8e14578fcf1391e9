"""One rule for each kind of module that `convert` speeds up.

A rule takes the module and its arguments, and returns our result. Wherever ours might differ, be
refused or not be faster, it returns NotImplemented, and the module's own `forward` runs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Protocol, TypeGuard, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torchnn import functional as F
from torchnn import modules
from torchnn.core import checks, product
from torchnn.core.extension import _C
from torchnn.core.internals import (
    buffer,
    has_function_mode,
    is_inside_function,
    parameter,
    weight_and_bias,
)
from torchnn.core.kernel import PLAIN_TENSORS, check_storage
from torchnn.core.options import loss_options
from torchnn.norms import describe
from torchnn.ops.dense import DenseFunction, checked_dense, foldable
from torchnn.ops.dense_cross_entropy import checked_head
from torchnn.ops.embedding import EmbeddingFunction
from torchnn.ops.softmax_cross_entropy import checked_loss
from torchnn.sequential import ACTIVATION_LAYERS, FusesAs, call_fused

# Tests set this, so that small programs take our route on any processor.
ALWAYS_PAYS = False

# The fewest elements from which ours is faster. A Function written in Python costs several
# microseconds more than a built-in op, and the kernel must win that back.
FEWEST: dict[type, int] = {
    nn.ReLU: 1 << 23,  # it has no arithmetic to win with, only page faults
    nn.LeakyReLU: 1 << 23,
    nn.GELU: 1 << 16,
    nn.Dropout: 1 << 12,
    nn.Softmax: 1 << 18,
    nn.LayerNorm: 1 << 19,
    nn.BatchNorm1d: 100_000,
    nn.MSELoss: 1 << 17,
    nn.L1Loss: 1 << 13,
    nn.HuberLoss: 1 << 16,
    nn.BCEWithLogitsLoss: 1 << 14,
}
FEWEST_FOR_OTHER_ACTIVATIONS = 1 << 18
FEWEST_FOR_EVALUATING_BATCH_NORM = 1 << 19
FEWEST_SAMPLES_FOR_FLOAT64_BATCH_NORM = 8
# In these dtypes a lone layer gains on AMD's processors. On Intel's, PyTorch's is at least as fast.
LEFT_DTYPES: dict[type, tuple[torch.dtype, ...]] = {}
if not _C.is_amd:
    LEFT_DTYPES[nn.Tanh] = torch.float32, torch.float64
    LEFT_DTYPES[nn.Softmax] = torch.bfloat16, torch.float16
# From this size glibc maps an embedding's gradient afresh on every step. We fill it with zeros
# faster than PyTorch does, which pays where a batch touches few of the table's rows.
FEWEST_BYTES_OF_TABLE, FEWEST_ENTRIES_PER_INDEX = 32 << 20, 4
# With fewer rows a product only streams its weight, which a library at full speed does no worse.
FEWEST_ROWS = 4
# Under torch.compile, autocast or a default device each of our calls costs far more, and then only
# calls of this size gain.
FEWEST_WITH_OVERHEAD = 1 << 20
FEWEST_MULTIPLY_ADDS_WITH_OVERHEAD = 1 << 22


def _has_overhead() -> bool:
    return is_dynamo_compiling() or has_function_mode()


def _is_ours(tensor: object) -> TypeGuard[Tensor]:
    return checks.is_ordinary(tensor) and tensor.is_cpu


def _holds(condition: bool) -> bool:
    """A compiler may not know a size, and an exported program must not come to depend on one."""
    if not is_dynamo_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return not torch.compiler.is_exporting() and guard_or_false(condition)


def is_large_enough(input: object, fewest: int) -> bool:
    return type(input) in PLAIN_TENSORS and (ALWAYS_PAYS or _holds(input.numel() >= fewest))  # type: ignore[attr-defined]


def pays(input: object) -> TypeGuard[Tensor]:
    return _is_ours(input) and (not _has_overhead() or is_large_enough(input, FEWEST_WITH_OVERHEAD))


def _layer_pays(module: nn.Module, input: Tensor) -> bool:
    return pays(input) and (ALWAYS_PAYS or input.dtype not in LEFT_DTYPES.get(type(module), ()))


def products_pay(x: Tensor, parameters: Sequence[Tensor | None]) -> bool:
    if type(x) not in PLAIN_TENSORS or not x.is_cpu:
        return False
    dtype, fewest = x.dtype, 0
    if torch.is_autocast_enabled("cpu"):
        dtype, fewest = torch.get_autocast_dtype("cpu"), FEWEST_MULTIPLY_ADDS_WITH_OVERHEAD
    elif _has_overhead():
        fewest = FEWEST_MULTIPLY_ADDS_WITH_OVERHEAD
    most = product.limits.get(dtype, 0)
    if ALWAYS_PAYS or (not fewest and most == product.ANY_PRODUCT):
        return True
    if not (checks.is_ordinary(x) and x.dim()):
        return False
    rows, weights = prod(x.shape[:-1]), parameters[::2]
    if most != product.ANY_PRODUCT and _holds(rows < FEWEST_ROWS):
        if len(weights) == 1:
            return False
        most = min(most, product.SMALL_PRODUCT)  # where fusing the layers still pays
    if not all(checks.is_ordinary(w) and w.dim() for w in weights):
        return False
    largest = rows * max([w.numel() for w in weights if w is not None])
    # Beyond `most` we would call the same library as PyTorch does.
    return _holds(largest >= fewest) and (most == product.ANY_PRODUCT or _holds(largest <= most))


def linear(module: nn.Linear, input: Tensor) -> Tensor:
    layer = weight_and_bias(module)
    if not products_pay(input, layer):
        return NotImplemented
    # The twin writes a column-major input's gradient in that order, and ours would need a copy.
    needs_matrix_grad = input.ndim == 2 and input.requires_grad and not checks.is_irregular(input)
    if needs_matrix_grad and _holds(input.stride(0) < input.stride(1)):
        return NotImplemented
    if checks.are_layers(input, *layer):
        return DenseFunction.apply_directly(foldable(input), *layer)
    fitting = checks.fitting_layers(input, *layer)
    return checked_dense(layer[0], *fitting) if fitting else NotImplemented


def is_plain_lookup(module: nn.Embedding) -> bool:
    return not (module.sparse or module.scale_grad_by_freq or module.max_norm is not None)


def embedding(module: nn.Embedding, input: Tensor) -> Tensor:
    weight, padding = parameter(module, "weight"), module.padding_idx
    if _has_overhead() or not (_is_ours(weight) and weight.ndim == 2 and checks.is_tracked(weight)):
        return NotImplemented
    is_usual = (
        is_plain_lookup(module)
        and (padding is None or (type(padding) is int and 0 <= padding < len(weight)))
        and type(input) is Tensor
        and input.dtype is torch.int64
        and _C.are_readable(input)
    )
    if not is_usual:
        return NotImplemented
    is_mostly_zeros = len(weight) >= FEWEST_ENTRIES_PER_INDEX * input.numel()
    if not (ALWAYS_PAYS or (is_mostly_zeros and weight.nbytes >= FEWEST_BYTES_OF_TABLE)):
        return NotImplemented
    return EmbeddingFunction.apply_directly(weight, input, -1 if padding is None else padding)


def _stage_pays(x: Tensor, parameters: Sequence[Tensor | None]) -> bool:
    return products_pay(x, parameters) if parameters else pays(x)


def sequential(module: nn.Sequential, input: Tensor) -> Tensor:
    return call_fused(module, input, _stage_pays)


class _ActivationLayer(Protocol):
    """The class of one of our activation layers. Its methods take the twin as well."""

    fuses_as: FusesAs
    forward: Callable[[nn.Module, Tensor], Tensor]


def activation(ours: _ActivationLayer, module: nn.Module, input: Tensor) -> Tensor:
    if not _layer_pays(module, input) or getattr(module, "inplace", False):
        return NotImplemented
    has_usual_options = isinstance(ours.fuses_as, str) or ours.fuses_as(module)
    return ours.forward(module, input) if has_usual_options else NotImplemented


def dropout(module: nn.Dropout, input: Tensor) -> Tensor:
    is_usual = type(module.p) is float and 0 <= module.p <= 1 and not module.inplace
    if not (is_usual and pays(input) and input.is_contiguous()) or is_inside_function():
        return NotImplemented
    return F.dropout(input, module.p, module.training)


def softmax(module: nn.Softmax, input: Tensor) -> Tensor:
    if not (_layer_pays(module, input) and input.is_contiguous()):
        return NotImplemented
    # Across any other dimension PyTorch's kernel can be the faster.
    is_last = type(module.dim) is int and module.dim in (-1, input.dim() - 1)
    return F.softmax(input, -1) if is_last else NotImplemented


def norm(module: nn.LayerNorm | nn.RMSNorm | nn.BatchNorm1d, input: Tensor) -> Tensor:
    call = describe(module, input) if pays(input) and input.is_contiguous() else None
    return NotImplemented if call is None else call.apply(input)


def batch_norm(module: nn.BatchNorm1d, input: Tensor) -> Tensor:
    # PyTorch's kernel can be the faster in half precision, and when it evaluates few positions.
    is_faster = module.training or (
        input.dim() == 2 and is_large_enough(input, FEWEST_FOR_EVALUATING_BATCH_NORM)
    )
    # It also takes one channel at a time, in cache. In float64 that wins for a few long samples.
    if input.dtype is torch.float64 and input.dim() == 3 and not ALWAYS_PAYS:
        is_faster = is_faster and _holds(input.shape[0] >= FEWEST_SAMPLES_FOR_FLOAT64_BATCH_NORM)
    return norm(module, input) if is_faster and input.dtype.itemsize > 2 else NotImplemented


def elementwise_loss(
    ours: type[nn.Module], module: nn.Module, input: Tensor, target: Tensor
) -> Tensor:
    if not (pays(input) and _is_ours(target)):
        return NotImplemented
    if input.dtype is not target.dtype or input.shape != target.shape:
        return NotImplemented
    if module.reduction == "none" and input.stride() != target.stride():
        return NotImplemented  # the twin's result may be laid out like either
    try:
        return ours.forward(module, input, target)
    except (TypeError, ValueError):  # an option or a weight, which the twin may take
        if not is_dynamo_compiling():
            check_storage(input, target)
        return NotImplemented


def sigmoid_cross_entropy(module: nn.BCEWithLogitsLoss, input: Tensor, target: Tensor) -> Tensor:
    for weight in buffer(module, "weight"), buffer(module, "pos_weight"):
        if weight is not None and not (_is_ours(weight) and weight.dtype is input.dtype):
            return NotImplemented
    return elementwise_loss(modules.SigmoidCrossEntropy, module, input, target)


def _twin_takes(input: Tensor, target: Tensor, weight: Tensor | None) -> bool:
    """Our losses take dtypes and shapes that PyTorch's refuse or promote."""
    if not pays(input) or input.dim() < 2 or type(target) not in PLAIN_TENSORS:
        return False
    if weight is not None and not (_is_ours(weight) and weight.dtype is input.dtype):
        return False
    return target.dtype is (input.dtype if target.dim() == input.dim() else torch.int64)


def _unless_refused(
    loss: Callable[..., object],
    module: "nn.CrossEntropyLoss | nn.LinearCrossEntropyLoss",
    ignore_index: int,
    tensors: Sequence[Tensor | None],
    *rest: bool,
) -> Tensor:
    """Our losses raise before they change anything, so the twin can still give its own answer."""
    try:
        options = loss_options(ignore_index, module.reduction, module.label_smoothing, 1, None, 0)
        return cast(Tensor, loss(*tensors, options, *rest))
    except (TypeError, ValueError, IndexError):
        if not is_dynamo_compiling():
            check_storage(*tensors)  # type: ignore[arg-type]
        return NotImplemented


def cross_entropy(module: nn.CrossEntropyLoss, input: Tensor, target: Tensor) -> Tensor:
    weight = buffer(module, "weight")
    is_usual = weight is None and not _has_overhead() and _C.are_rows_and_labels(input, target)
    if not (is_usual or _twin_takes(input, target, weight)):
        return NotImplemented
    input = input.contiguous()  # as the twin's gradient is
    return _unless_refused(checked_loss, module, module.ignore_index, (input, target, weight))


def linear_cross_entropy(
    module: "nn.LinearCrossEntropyLoss", input: Tensor, target: Tensor
) -> Tensor:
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


RULES: dict[type, Callable[..., Tensor]] = {
    nn.Linear: linear,
    nn.Embedding: embedding,
    nn.Sequential: sequential,
    nn.Dropout: dropout,
    nn.Softmax: softmax,
    nn.LayerNorm: norm,
    nn.RMSNorm: norm,
    nn.BatchNorm1d: batch_norm,
    nn.MSELoss: partial(elementwise_loss, modules.SquaredError),
    nn.L1Loss: partial(elementwise_loss, modules.AbsoluteError),
    nn.HuberLoss: partial(elementwise_loss, modules.HuberError),
    nn.BCEWithLogitsLoss: sigmoid_cross_entropy,
    nn.CrossEntropyLoss: cross_entropy,
}
for _layer in ACTIVATION_LAYERS:
    RULES[_layer.__base__] = partial(activation, _layer)
    FEWEST.setdefault(_layer.__base__, FEWEST_FOR_OTHER_ACTIVATIONS)
if hasattr(nn, "LinearCrossEntropyLoss"):  # from torch 2.13
    RULES[nn.LinearCrossEntropyLoss] = linear_cross_entropy
