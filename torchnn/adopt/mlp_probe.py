"""Recognises a two-layer or gated MLP by the expression that its `forward` builds of its children.

The input is a symbol that has neither values nor a shape, so the expression holds for any input.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchnn.adopt.probe import OPAQUE, Description, Opaque, Unrecognised, call_stand_in
from torchnn.core.internals import name_of

# What a child does: its role, and for an activation which one.
Role = tuple[str, str]
DENSE, DROPOUT, IDENTITY = ("dense", ""), ("dropout", ""), ("identity", "")
# An operation's name, and then its options and the expressions of its operands.
Expression = tuple["str | int | Expression", ...]
_BLANK = torch.empty(0, device="cpu")
_ACTIVATIONS = F.gelu, F.silu, F.relu, torch.relu


class MLPForm(NamedTuple):
    layers: tuple[str, ...]  # the last, the activated one, and the gate's other factor if any
    halves: tuple[int, ...]  # if one layer gives both factors, which half of its output each is
    activation: str
    dropout: str | None  # of the output
    children: tuple[str, ...]  # all that are called


class _Symbol(Tensor):
    expression: Expression

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence["_Symbol"] = (),
        kwargs: dict[str, object] | None = None,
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


def _symbol(*expression: str | int | Expression) -> _Symbol:
    symbol = _BLANK.as_subclass(_Symbol)
    symbol.expression = expression
    return symbol


class _OnlySymbols(TorchFunctionMode):
    """Refuses an operation on anything else, such as a random draw, or in a mode of its own."""

    def __init__(self) -> None:
        super().__init__()
        self.modes = self.current_modes()

    @staticmethod
    def current_modes() -> tuple[object, ...]:
        autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        return torch.is_grad_enabled(), autocast

    def check_modes(self) -> None:
        if self.current_modes() != self.modes:
            raise Unrecognised

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        self.check_modes()
        if _Symbol not in types:
            raise Unrecognised
        return func(*args, **(kwargs or {}))


def _child(call: Callable[[_Symbol], Tensor]) -> Opaque:
    """A child that may be called, but not asked for its class or attributes."""
    methods = {"__call__": staticmethod(call), "__bool__": lambda _: True}
    return type("Child", (Opaque,), methods | {"__hash__": object.__hash__})()


def _factor(expression: object) -> tuple[str, int | None]:
    """The layer that makes this from the input, and which half of its output it is, if a half."""
    match expression:
        case ("dense", str(layer), ("x",)):
            return layer, None
        case ("half", int(half), ("dense", str(layer), ("x",))):
            return layer, half
    raise Unrecognised


def _match(
    expression: object, children: tuple[str, ...], dropout: str | None = None
) -> MLPForm | None:
    match expression:
        case ("dropout", str(name), inner) if dropout is None:
            return _match(inner, children, name)
        case ("dense", str(last), ("activation", str(activation), activated)):
            factors = [_factor(activated)]
        case ("dense", str(last), ("mul", ("activation", str(activation), activated), other)):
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
    forms = set()
    for has_grad, is_autocast in product([False, True], repeat=2):
        autocast = torch.autocast("cpu", enabled=is_autocast)
        with torch.inference_mode(False), torch.set_grad_enabled(has_grad), autocast:
            forms.add(_form_in_these_modes(description, roles, tensors))
    return forms.pop() if len(forms) == 1 else None


def _form_in_these_modes(
    description: Description, roles: tuple[tuple[str, Role | None], ...], tensors: tuple[str, ...]
) -> MLPForm | None:
    called, guard = [], _OnlySymbols()

    def call_child(name: str, role: Role, input: _Symbol) -> Tensor:
        guard.check_modes()
        called.append(name)
        return input if role == IDENTITY else _symbol(role[0], role[1] or name, input.expression)

    children = {n: _child(partial(call_child, n, role)) if role else OPAQUE for n, role in roles}
    members: Sequence[Mapping[str, object]] = {}, dict.fromkeys(tensors, OPAQUE), children
    with suppress(Exception), guard:  # a foreign forward may fail in any way
        result = call_stand_in(description, members, _symbol("x"))
        return _match(result.expression, (*called,))
    return None
