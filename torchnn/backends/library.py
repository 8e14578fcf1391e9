"""The kernels as `torch.library` ops, each with a fake kernel that tells a compiler its shapes.

The ops have no derivatives of their own: the Functions call one forward and another backward.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchnn.backends import choose_by_device
from torchnn.backends.cpu import cpu
from torchnn.backends.eager import allocate_statistics
from torchnn.backends.reference import Grads, Head, Reference
from torchnn.dtypes import COMPUTE_DTYPE
from torchnn.options import LossOptions

_library = torch.library.Library("torchnn", "DEF")
_OPTIONS = (
    "int ignore_index, str reduction, float label_smoothing, float logit_scale, float softcap, "
    "float z_loss"
)

Results = Callable[..., Sequence[Any]]


def _register(name: str, arguments: str, compute: Results) -> Callable[[Results], Any]:
    """Defines an op by `compute(backend, *args)`. The decorated function allocates its results.

    Both list the results with None for those not asked for; the op returns the others.
    """

    kinds = [argument.split()[0] for argument in arguments.split(", ")]
    tensor_count = sum(kind.startswith("Tensor") for kind in kinds)  # they come first
    list_places = [i for i, kind in enumerate(kinds[:tensor_count]) if kind.endswith("[]")]

    def register(allocate: Results) -> Any:
        def fake(*args: Any) -> list[Tensor]:
            return [result for result in allocate(*args) if result is not None]

        def kernel(*args: Any) -> list[Tensor]:
            tensors = [*args[:tensor_count]]
            for place in reversed(list_places):
                tensors[place : place + 1] = args[place]
            backend = choose_by_device(*tensors)
            results = compute(backend, *args)
            if backend is not cpu:
                results = map(_laid_out_like, results, allocate(*args))  # type: ignore[assignment]
            return [result for result in results if result is not None]

        _library.define(f"{name}({arguments}) -> Tensor[]")
        _library.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"torchnn::{name}", fake, lib=_library)
        return getattr(torch.ops.torchnn, name).default

    return register


def _laid_out_like(result: Tensor | None, promised: Tensor | None) -> Tensor | None:
    """Compiled code counts on the dtype and strides that the fake kernel gave."""
    if result is None or promised is None:
        return promised
    matches = result.stride() == promised.stride() and result.dtype is promised.dtype
    return result if matches else promised.copy_(result)


def _allocate_loss(scores: Tensor, reduction: str) -> Tensor:
    shape = (scores.shape[0], *scores.shape[2:]) if reduction == "none" else ()
    return scores.new_empty(shape, dtype=COMPUTE_DTYPE[scores.dtype])


def _contiguous(grads: Grads) -> Grads:
    return [grad if grad is None else grad.contiguous() for grad in grads]


@_register(
    "elementwise",
    "Tensor[] inputs, str method",
    lambda backend, inputs, method: [getattr(backend, method)(*inputs)],
)
def elementwise(inputs: Sequence[Tensor], _: str) -> list[Tensor]:
    return [torch.empty_like(inputs[-1])]


@_register(
    "squared_error",
    "Tensor x, Tensor target, str reduction",
    lambda backend, *args: [backend.squared_error(*args)],
)
def squared_error(x: Tensor, target: Tensor, reduction: str) -> list[Tensor]:
    return [torch.empty_like(x) if reduction == "none" else x.new_empty(())]


@_register(
    "squared_error_backward",
    "Tensor grad, Tensor x, Tensor target, str reduction",
    lambda backend, *args: [backend.squared_error_backward(*args)],
)
def squared_error_backward(grad: Tensor, x: Tensor, *_: Any) -> list[Tensor]:
    return [torch.empty_like(x)]


@_register("softmax", "Tensor x, int dim", lambda backend, *args: [backend.softmax(*args)])
def softmax(x: Tensor, dim: int) -> list[Tensor]:
    return [x.new_empty(x.shape)]


@_register(
    "softmax_backward",
    "Tensor grad, Tensor y, int dim",
    lambda backend, *args: [backend.softmax_backward(*args)],
)
def softmax_backward(grad: Tensor, y: Tensor, dim: int) -> list[Tensor]:
    return [y.new_empty(y.shape)]


@_register(
    "dense",
    "Tensor x, Tensor weight, Tensor? bias, str activation",
    lambda backend, *args: [backend.dense(*args)],
)
def dense(x: Tensor, weight: Tensor, *_: Any) -> list[Tensor]:
    return [x.new_empty(*x.shape[:-1], weight.shape[0])]


@_register(
    "dense_backward",
    "Tensor grad, Tensor? x, Tensor? weight, bool[] needs, str x_activation",
    lambda backend, *args: _contiguous(backend.dense_backward(*args)),
)
def dense_backward(grad: Tensor, x: Any, weight: Any, needs: Sequence[bool], _: str) -> Grads:
    return (
        grad.new_empty(*grad.shape[:-1], weight.shape[1]) if needs[0] else None,
        grad.new_empty(grad.shape[-1], x.shape[-1]) if needs[1] else None,
        grad.new_empty(grad.shape[-1]) if needs[2] else None,
    )


@_register(
    "chain",
    "Tensor x, Tensor?[] parameters, str[] activations, bool keep",
    lambda backend, *args: backend.chain(*args),
)
def chain(x: Tensor, parameters: Sequence[Any], _: Sequence[str], keep: bool) -> Grads:
    weights = parameters[::2] if keep else [None] * (len(parameters) // 2 - 1) + [parameters[-2]]
    return [None if w is None else x.new_empty(*x.shape[:-1], w.shape[0]) for w in weights]


@_register(
    "chain_backward",
    "Tensor grad, Tensor[] inputs, Tensor?[] parameters, str[] activations, bool[] needs",
    lambda backend, *args: _contiguous(backend.chain_backward(*args)),
)
def chain_backward(
    grad: Tensor, inputs: Sequence[Tensor], parameters: Any, _: Any, needs: Sequence[bool]
) -> Grads:
    return [
        grad.new_empty(t.shape) if need else None
        for t, need in zip((inputs[0], *parameters), needs)
    ]


@_register(
    "categorical_cross_entropy",
    "Tensor p, Tensor target, str reduction, float eps",
    lambda backend, *args: [backend.categorical_cross_entropy(*args).contiguous()],
)
def categorical_cross_entropy(p: Tensor, target: Tensor, reduction: str, _: float) -> list[Tensor]:
    return [_allocate_loss(p, reduction)]


@_register(
    "categorical_cross_entropy_backward",
    "Tensor grad, Tensor p, Tensor target, str reduction, float eps",
    lambda backend, *args: [backend.categorical_cross_entropy_backward(*args)],
)
def categorical_cross_entropy_backward(grad: Tensor, p: Tensor, *_: Any) -> list[Tensor]:
    return [torch.empty_like(p)]


@_register(
    "loss",
    f"Tensor logits, Tensor target, Tensor? weight, bool keep, {_OPTIONS}",
    lambda backend, logits, target, weight, keep, *options: backend.loss(
        logits, target, weight, LossOptions(*options), keep
    ),
)
def loss(logits: Tensor, target: Tensor, weight: Any, keep: bool, *options: Any) -> Grads:
    return (_allocate_loss(logits, options[1]), allocate_statistics(logits) if keep else None)


@_register(
    "loss_backward",
    f"Tensor grad, Tensor logits, Tensor target, Tensor? weight, Tensor statistics, {_OPTIONS}",
    lambda backend, grad, logits, target, weight, statistics, *options: [
        backend.loss_backward(grad, logits, target, weight, LossOptions(*options), statistics)
    ],
)
def loss_backward(grad: Tensor, logits: Tensor, *_: Any) -> list[Tensor]:
    return [torch.empty_like(logits)]


def _compute_head(backend: Reference, *args: Any) -> Grads:
    loss, predictions, grads = backend.head(
        Head(*args[:5]), LossOptions(*args[8:]), args[6], args[7], args[5]
    )
    return (loss, predictions, *grads)


@_register(
    "head",
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight, "
    f"Tensor? grad, bool predicts, bool[] needs, {_OPTIONS}",
    _compute_head,
)
def head(input: Tensor, linear_weight: Tensor, *args: Any) -> Grads:
    predicts, needs, options = args[4], args[5], LossOptions(*args[6:])
    wide = COMPUTE_DTYPE[input.dtype]
    return (
        _allocate_loss(input, options.reduction),
        input.new_empty(input.shape[0], dtype=torch.int64) if predicts else None,
        input.new_empty(input.shape) if needs[0] else None,
        input.new_empty(linear_weight.shape, dtype=wide) if needs[1] else None,
        input.new_empty(linear_weight.shape[0], dtype=wide) if needs[2] else None,
    )
