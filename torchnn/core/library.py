"""Kernels as `torch.library` ops, which is how compilers and dispatch modes see them.

The ops have no derivatives of their own: a Function calls one forward and another backward.
"""

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

from torchnn.core.options import LossOptions

# Any one way of computing a kernel, or its shapes.
Route = Callable[..., Any]
Results = Tensor | Sequence[Tensor | None]

_library = torch.library.Library("torchnn", "DEF")

_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[Tensor | None]: "Tensor?[]",
    list[Tensor | None]: "Tensor?[]",
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    Sequence[bool]: "bool[]",
    Sequence[str]: "str[]",
    Sequence[int] | None: "int[]?",
}

# An op cannot return None, so an empty tensor of a dtype that no result has stands for it.
_ABSENT = torch.uint8


def define_op(
    formula: Route,
    shapes: Route,
    cpu: Route,
    otherwise: Route,
) -> Route:
    """Defines an op with the formula's name and annotations. Returns a function that calls it."""
    parameters = get_type_hints(formula)
    returns_one = parameters.pop("return") is Tensor
    # A schema has no records, so LossOptions travels as its fields, after the other arguments.
    options_at = next((i for i, kind in enumerate(parameters.values()) if kind is LossOptions), -1)
    if options_at >= 0:
        del parameters["options"]
        parameters |= get_type_hints(LossOptions)

    def regrouped(args: Sequence[object]) -> Sequence[object]:
        if options_at < 0:
            return args
        count = len(LossOptions._fields)
        return *args[:options_at], LossOptions._make(args[-count:]), *args[options_at:-count]

    def as_tensors(results: Results, first: Tensor) -> Results:
        if returns_one:
            return results
        return [first.new_empty(0, dtype=_ABSENT) if r is None else r for r in results]

    def compute(first: Tensor, *others: object) -> Results:
        args = regrouped((first, *others))
        results = cpu(*args)
        if results is NotImplemented:
            with torch.no_grad():
                promised, results = shapes(*args), otherwise(*args)
                results = (
                    _as_promised(results, promised)
                    if returns_one
                    else list(map(_as_promised, results, promised))
                )
        return as_tensors(results, first)

    def fake(first: Tensor, *others: object) -> Results:
        return as_tensors(shapes(*regrouped((first, *others))), first)

    name = formula.__name__
    arguments = ", ".join(f"{_SCHEMA_TYPES[kind]} {key}" for key, kind in parameters.items())
    _library.define(f"{name}({arguments}) -> {'Tensor' if returns_one else 'Tensor[]'}")
    _library.impl(name, compute, "CompositeExplicitAutograd")
    _library.impl(name, fake, "Meta")
    op = getattr(torch.ops.torchnn, name).default

    def call(*args: object) -> Results:
        if options_at >= 0:
            args = *args[:options_at], *args[options_at + 1 :], *args[options_at]  # type: ignore[misc]
        results = op(*args)
        return results if returns_one else [None if r.dtype is _ABSENT else r for r in results]

    return call


def _as_promised(result: Tensor | None, promised: Tensor | None) -> Tensor | None:
    """Compiled code counts on the dtype and strides that the fake kernel gave."""
    if result is None or promised is None:
        return promised
    matches = result.stride() == promised.stride() and result.dtype is promised.dtype
    return result if matches else promised.copy_(result)
