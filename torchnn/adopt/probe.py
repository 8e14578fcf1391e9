"""Runs a foreign module's `forward` without touching the module.

A `Description` holds all that the `forward` may depend on. A probe builds a stand-in from it, so
the probe's finding can be cached, and holds for as long as the description stays the same.
"""

import dis
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple, NoReturn, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchnn.core import internals

Input = TypeVar("Input", bound=Tensor)

# A probe takes leading dimensions up to this size as they are, as code may treat 1 specially.
LARGEST_PROBED_SIZE = 2


class Unrecognised(Exception):
    """The module has done something that none of our ops does."""


class Opaque:
    """Stands for an attribute that could change unnoticed, such as a list or a configuration."""

    def refuse(self, *_: object, **__: object) -> NoReturn:
        raise Unrecognised

    # `isinstance` asks for `__class__`, and so is refused too.
    __getattribute__ = __setattr__ = __bool__ = __eq__ = refuse  # type: ignore[assignment]
    __call__ = refuse  # or `callable` would deny it


class _Method(NamedTuple):
    """An attribute that is one of the module's own methods."""

    function: Callable[..., object]


OPAQUE = object()  # in a description, where the stand-in gets an Opaque
_VALUES = {type(None), bool, int, float, str, torch.dtype, torch.Size}
_SETTINGS = _VALUES | {FunctionType, BuiltinFunctionType, partial}
# Torch's random ops are caught as they run.
_PURE_PACKAGES = "torch", "math", "inspect", "contextlib"
_DESCRIPTORS = {FunctionType, property, staticmethod, classmethod}
_CODE = _DESCRIPTORS | {partial, _Method}
_NOT_SETTINGS = internals.MODULE_STATE - {"training"} | {"forward", internals.REPLICATE}


def _setting(value: object, module: nn.Module) -> object:
    if type(value) in _SETTINGS or (type(value) is tuple and {*map(type, value)} <= _VALUES):
        return value
    if type(value) is MethodType and value.__self__ is module:
        return _Method(value.__func__)
    return OPAQUE


def is_setting(value: object, module: nn.Module) -> bool:
    """Whether a probed `forward` may read an attribute of this value."""
    return _setting(value, module) is not OPAQUE


class Description(NamedTuple):
    kind: type
    settings: tuple[tuple[str, object], ...]
    class_settings: tuple[tuple[str, object], ...]


def describe(module: nn.Module) -> Description:
    kind, state = type(module), vars(module)
    classes = [each for each in kind.__mro__[:-1] if each is not nn.Module]
    return Description(
        kind,
        tuple([(n, _setting(state[n], module)) for n in state if n not in _NOT_SETTINGS]),
        tuple(
            [
                (name, value if type(value) in _DESCRIPTORS else _setting(value, module))
                for each in classes
                for name, value in vars(each).items()
                if name[:2] != "__"
            ]
        ),
    )


def is_foreign(module: nn.Module) -> bool:
    """Whether its `forward` is a Python function from neither PyTorch nor torchnn."""
    forward = inspect.getattr_static(type(module), "forward")
    is_function = type(forward) is FunctionType
    return is_function and str(forward.__module__).partition(".")[0] not in ("torch", "torchnn")


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_pure(value: object, module: Description, seen: set[int]) -> bool:
    """Whether this is code that uses no outside state or chance, and nor does any that it names."""
    value = value.fget if isinstance(value, property) else value
    value = value.__func__ if isinstance(value, (staticmethod, classmethod)) else value
    value = value.function if isinstance(value, _Method) else value
    value = value.func if isinstance(value, partial) else value
    origin = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", "")
    is_code = isinstance(value, (ModuleType, type, FunctionType, BuiltinFunctionType))
    if id(value) in seen or (is_code and str(origin).partition(".")[0] in _PURE_PACKAGES):
        return True
    if type(value) is not FunctionType:
        # Another class could hold state, and a probe does not see into a Function's backward.
        return isinstance(value, type) and value in module.kind.__mro__
    seen.add(id(value))
    used = [cell.cell_contents for cell in value.__closure__ or ()]
    for step in _instructions(value.__code__):
        imports_other = step.opname == "IMPORT_NAME" and step.argval not in _PURE_PACKAGES
        if imports_other or step.opname in ("STORE_GLOBAL", "STORE_ATTR") or step.argval == "print":
            return False
        if step.opname == "LOAD_GLOBAL" and step.argval in value.__globals__:
            if not step.argval.endswith("_available"):  # which packages are installed is settled
                used.append(value.__globals__[step.argval])
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            # Every definition counts, for `super()`. A class hands out even its opaque attributes.
            used += [v for n, v in module.settings if n == step.argval and type(v) in _CODE]
            shared = [v for n, v in module.class_settings if n == step.argval]
            used += [v for v in shared if v is OPAQUE or type(v) in _CODE]
    return all(_is_pure(each, module, seen) for each in used)


def is_pure(function: FunctionType) -> bool:
    """Whether a function that belongs to no module uses no outside state or chance."""
    return _is_pure(function, Description(object, (), ()), set())


_NEUTRAL = {"dtype", "device", "shape", "size", "ndim", "dim", "to", "float", "type_as", "type"}
_NEUTRAL |= {"contiguous", "view", "reshape", "is_floating_point"}


class Operations(TorchFunctionMode):
    """Lists the operations that run, and stops before one that is not allowed."""

    def __init__(self, allowed: set[str]) -> None:
        super().__init__()
        self.allowed = allowed
        self.names: list[str] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        name = internals.name_of(func)
        name = name[2:-2] if name.startswith("__") else name
        if name not in _NEUTRAL:
            if name not in self.allowed or (kwargs or {}).get("inplace"):
                raise Unrecognised
            self.names.append(name)
        return func(*args, **(kwargs or {}))


def agree(
    got: Tensor,
    expected: Tensor,
    leaves: Sequence[Tensor],
    tolerance: float,
    generator: torch.Generator,
) -> bool:
    """In shape and value, and in the gradients that a random upstream gives the leaves."""
    if got.shape != expected.shape:
        return False
    upstream = torch.empty_like(got).normal_(generator=generator)
    results = [(y, *torch.autograd.grad(y, leaves, upstream)) for y in (got, expected)]
    return all((a - b).norm() <= tolerance * b.norm() for a, b in zip(*results))


def call_stand_in(
    description: Description, members: Sequence[Mapping[str, object]], x: Input
) -> Input:
    """`forward(x)` on a new module with these parameters, buffers and children."""
    kind, settings, class_settings = description
    forward = cast(type[nn.Module], kind).forward
    if not _is_pure(forward, description, set()):
        raise Unrecognised

    stand_in: nn.Module = object.__new__(kind)
    nn.Module.__init__(stand_in)
    hidden = {name: value for name, value in class_settings if value is OPAQUE}
    stores = vars(stand_in), *cast(Sequence[dict[str, object]], internals.members(stand_in))
    for store, entries in zip(stores, [hidden | dict(settings), *members]):
        for name, value in entries.items():
            if type(value) is _Method:
                value = MethodType(value.function, stand_in)
            store[name] = Opaque() if value is OPAQUE else value

    before = [dict(store) for store in stores]
    result = forward(stand_in, x)
    for store, old in zip(stores, before):  # a forward that keeps a count or a tensor must run
        if store.keys() != old.keys() or any(store[name] is not old[name] for name in old):
            raise Unrecognised
    return result
