"""Recognises a two-layer or gated MLP by the expression that its `forward` builds of its children.

The input is a symbol that has neither values nor a shape, so the expression holds for any input.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from torchnn.adopt.probe import OPAQUE, Description, Unrecognised, call_stand_in
from torchnn.core.internals import name_of

# What a child does: its role, and for an activation which one.
Role = tuple[str, str]
DENSE, DROPOUT, IDENTITY = ("dense", ""), ("dropout", ""), ("identity", "")
_ACTIVATIONS = F.gelu, F.silu, F.relu, torch.relu


class MLPForm(NamedTuple):
    layers: tuple[str, ...]  # the last, the activated one, and the gate's other factor if any
    halves: tuple[int, ...]  # if one layer gives both factors, which half of its output each is
    activation: str
    dropout: str | None  # of the output
    children: tuple[str, ...]  # all that are called


class _Symbol(Tensor):
    expression: tuple[Any, ...]

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Tensor | tuple[Tensor, ...]:
        kwargs = kwargs or {}
        if func is F.dropout and not (kwargs["training"] and kwargs["p"]):
            return args[0]
        if name_of(func) == "chunk" and [*args[1:], *kwargs.values()] == [2, -1]:
            return tuple(_symbol("half", half, args[0].expression) for half in (0, 1))
        options = {name: value for name, value in kwargs.items() if value is not False}
        operands = [operand.expression for operand in args]
        if name_of(func) == "mul" and not options:
            return _symbol("mul", *sorted(operands))
        if func in _ACTIVATIONS and options.keys() <= {"approximate"}:
            name = "gelu_tanh" if options.get("approximate") == "tanh" else name_of(func)
            return _symbol("activation", name, *operands)
        raise Unrecognised


def _symbol(*expression: object) -> Tensor:
    symbol = torch.empty(0, device="cpu").as_subclass(_Symbol)
    symbol.expression = expression
    return symbol


def _factor(expression: tuple[Any, ...]) -> tuple[str, int | None]:
    """The layer that makes this from the input, and which half of its output it is, if a half."""
    match expression:
        case ("dense", layer, ("x",)):
            return layer, None
        case ("half", half, ("dense", layer, ("x",))):
            return layer, half
    raise Unrecognised


def _match(expression: tuple[Any, ...], children: tuple[str, ...]) -> MLPForm | None:
    dropout = None
    if expression[0] == "dropout":
        _, dropout, expression = expression
    match expression:
        case ("dense", last, ("activation", activation, activated)):
            factors = [_factor(activated)]
        case ("dense", last, ("mul", ("activation", activation, activated), other)):
            factors = [_factor(activated), _factor(other)]
        case _:
            return None
    layers, halves = zip(*factors)
    if set(halves) == {None}:
        return MLPForm((last, *layers), (), activation, dropout, children)
    if set(halves) == {0, 1} and layers[0] == layers[1]:
        return MLPForm((last, layers[0]), halves, activation, dropout, children)
    return None


@lru_cache(1024)
def recognise_mlp(
    description: Description, roles: tuple[tuple[str, Role | None], ...], tensors: tuple[str, ...]
) -> MLPForm | None:
    """`roles` has None for a child that no MLP uses. `tensors` names the module's own."""
    called = []

    def call_child(name: str, role: Role, input: _Symbol) -> Tensor:
        called.append(name)
        return input if role == IDENTITY else _symbol(role[0], role[1] or name, input.expression)

    children = {name: partial(call_child, name, role) if role else OPAQUE for name, role in roles}
    members: Any = {}, dict.fromkeys(tensors, OPAQUE), children
    with suppress(Exception):  # a foreign forward may fail in any way
        return _match(call_stand_in(description, members, _symbol("x")).expression, (*called,))
    return None
