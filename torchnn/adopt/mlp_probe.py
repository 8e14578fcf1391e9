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

from torchnn.adopt.logits import name_of
from torchnn.adopt.probe import OPAQUE, Description, Unrecognised, call_stand_in

# What a child does: its role, and for an activation which one.
Role = tuple[str, str]
DENSE, DROPOUT, IDENTITY = ("dense", ""), ("dropout", ""), ("identity", "")


class MLPForm(NamedTuple):
    layers: tuple[str, ...]  # the last, the activated one, and the gate's other factor if any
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
    ) -> Tensor:
        options = {name: value for name, value in (kwargs or {}).items() if value is not False}
        operands = [operand.expression for operand in args]
        if name_of(func) == "mul" and not options:
            return _symbol("mul", *sorted(operands))
        if func is F.gelu and options == {"approximate": "tanh"}:
            return _symbol("activation", "gelu_tanh", *operands)
        if func in (F.gelu, F.silu, F.relu, torch.relu) and options in (
            {},
            {"approximate": "none"},
        ):
            return _symbol("activation", name_of(func), *operands)
        raise Unrecognised


def _symbol(*expression: object) -> Tensor:
    symbol = torch.empty(0, device="cpu").as_subclass(_Symbol)
    symbol.expression = expression
    return symbol


def _match(expression: tuple[Any, ...], children: tuple[str, ...]) -> MLPForm | None:
    dropout = None
    if expression[0] == "dropout":
        _, dropout, expression = expression
    match expression:
        case ("dense", last, ("activation", f, ("dense", first, ("x",)))):
            return MLPForm((last, first), f, dropout, children)
        case (
            "dense",
            last,
            ("mul", ("activation", f, ("dense", first, ("x",))), ("dense", other, ("x",))),
        ):
            return MLPForm((last, first, other), f, dropout, children)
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
