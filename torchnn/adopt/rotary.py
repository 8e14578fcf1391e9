"""Sends an attention module's rotary embedding to our kernel.

Models apply it by a global function of q, k, the cosines and the sines, which no mode can take as
a whole. So `forward` runs as a copy, in whose globals that name leads here. The model's own file
stays as it is.
"""

import dis
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType
from typing import cast

import torch
from torch import Tensor, nn

from torchnn.adopt import rules
from torchnn.adopt.probe import LARGEST_PROBED_SIZE, Operations, Unrecognised, agree, is_pure
from torchnn.core.autocast import autocast_dtype
from torchnn.core.dtypes import COMPUTE_DTYPE, widen
from torchnn.core.internals import is_compiled_function, is_customized
from torchnn.core.observers import is_observed
from torchnn.ops.rotary import Layout, RotaryFunction, rotate

# These build only polynomials, so a function that agrees on random values agrees on all.
_OPERATIONS = {"mul", "add", "sub", "neg", "getitem", "unsqueeze", "chunk", "cat"}

Code = Callable[..., object]


# ---- The copy of `forward`.


class _Globals(dict[str, object]):
    """Another file's globals as they are at each moment, but for the names that are replaced."""

    def __init__(self, original: dict[str, object], replaced: Mapping[str, object]) -> None:
        original.setdefault("__warningregistry__", {})
        # Imports and warnings read these special names without asking `__missing__`.
        super().__init__({k: v for k, v in original.items() if k.startswith("__")}, **replaced)
        self.original = original

    def __missing__(self, name: str) -> object:
        return self.original[name]


@lru_cache(256)
def _globals_read_by(code: CodeType) -> tuple[str, ...]:
    """Empty if a copy could differ: if the code may assign a global, or hands its globals on."""
    steps = [step for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    only_reads = all(step.opname == "LOAD_GLOBAL" and step.argval != "globals" for step in steps)
    has_functions = CodeType in map(type, code.co_consts)
    return tuple({step.argval for step in steps}) if only_reads and not has_functions else ()


def _copy(
    function: FunctionType, scope: dict[str, object], closure: tuple[CellType, ...] | None
) -> FunctionType:
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    for name in "__kwdefaults__", "__qualname__", "__dict__":
        setattr(copy, name, getattr(function, name))
    return copy


def redirected(forward: Code, module: nn.Module, detour: Code) -> Code:
    """`forward`, calling `detour(function, ...)` for each function that may be the embedding."""
    if type(forward) is not FunctionType or is_compiled_function(forward):
        return forward
    if inner := getattr(forward, "__wrapped__", None):  # a decorator holds it in a cell
        if (new := redirected(inner, module, detour)) is inner:
            return forward
        cells = [CellType(new) if _held_by(c) is inner else c for c in forward.__closure__ or ()]
        return _copy(forward, forward.__globals__, tuple(cells))
    scope = forward.__globals__
    read = {name: scope.get(name) for name in _globals_read_by(forward.__code__)}
    functions = {name: _default_of_hub(each, module) or each for name, each in read.items()}
    found = {name: partial(detour, each) for name, each in functions.items() if _may_rotate(each)}
    return _copy(forward, _Globals(scope, found), forward.__closure__) if found else forward


def _held_by(cell: CellType) -> object:
    with suppress(ValueError):  # the cell is empty
        return cell.cell_contents
    return None


def _default_of_hub(value: object, module: nn.Module) -> object:
    """The function inside a module of Hugging Face's `kernels`, unless a hub kernel replaces it.

    That package puts such a module in the function's place, and another in each attention layer.
    """
    if not (isinstance(value, nn.Module) and hasattr(value, "kernel_layer_name")):
        return None
    if any(map(is_customized, [value, *vars(module).get("_kernel_funcs", {}).values()])):
        return None
    return next(filter(_may_rotate, map(_held_by, type(value).forward.__closure__ or ())), None)


def _may_rotate(value: object) -> bool:
    if type(value) is not FunctionType:
        return False
    code = value.__code__
    return code.co_varnames[: code.co_argcount][2:4] == ("cos", "sin")


# ---- The call.


def rotated(function: FunctionType, args: Sequence[object]) -> tuple[Tensor, ...]:
    """`function(q, k, cos, sin)` on our kernel, or NotImplemented if it may compute otherwise."""
    if len(args) != 4 or is_observed() or not all(map(rules.pays, args)):
        return NotImplemented
    q, k, cos, sin = operands = cast(Sequence[Tensor], args)
    is_usual = (
        (q.ndim, k.ndim, cos.ndim) == (4, 4, 3)
        and cos.shape == sin.shape
        and all(len(cos) in (1, len(x)) and cos.shape[1] == x.shape[2] for x in (q, k))
        and all(COMPUTE_DTYPE[x.dtype] is COMPUTE_DTYPE[q.dtype] and x.numel() for x in operands)
        and all(stride or size == 1 for x in operands for stride, size in zip(x.stride(), x.shape))
        and not (cos.requires_grad or sin.requires_grad)
    )
    if not is_usual:
        return NotImplemented
    helpers = [function.__globals__.get(name) for name in function.__code__.co_names]
    code = function, *[each for each in helpers if type(each) is FunctionType]
    samples = tuple((_probed_shape(x.shape), Layout.of(x)) for x in operands)
    layouts = _probe(code, samples, autocast_dtype(q))
    if layouts is None:
        return NotImplemented
    angles = cos[:, None], sin[:, None]
    return tuple(RotaryFunction.apply_directly(x, *angles, to) for x, to in zip((q, k), layouts))


def _probed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """A formula may change from some length on. Rounding that up keeps the probes few."""
    batch, *heads, length, features = shape
    return min(batch, LARGEST_PROBED_SIZE), *heads, 1 << (length - 1).bit_length(), features


@lru_cache(256)
def _probe(
    code: tuple[FunctionType, ...],
    samples: tuple[tuple[tuple[int, ...], Layout], ...],
    autocast: torch.dtype | None,
) -> list[Layout] | None:
    """The layouts of the two results, if `code[0]` gives our values and gradients.

    The functions that it calls, and autocast's dtype, are here only as part of the cache's key.
    """
    generator = torch.Generator().manual_seed(0)
    # A foreign function may fail in any way.
    with suppress(Exception), torch.inference_mode(False), torch.enable_grad():
        if is_pure(code[0]):
            operands = [layout.empty(s).normal_(generator=generator) for s, layout in samples]
            if any(x.itemsize == 2 for x in operands):  # whose rounding would hide a small change
                _check(code[0], [*map(widen, operands)], generator)
            return _check(code[0], operands, generator)
    return None


def _check(
    function: FunctionType, operands: Sequence[Tensor], generator: torch.Generator
) -> list[Layout]:
    q, k, cos, sin = (x.detach() for x in operands)
    leaves = q.requires_grad_(), k.requires_grad_()
    with Operations(_OPERATIONS):
        results = function(q, k, cos, sin)
    tolerance = 4 * max(torch.finfo(x.dtype).eps for x in (*operands, *results))
    for x, got in zip(leaves, results, strict=True):
        expected = rotate.formula(x, cos[:, None], sin[:, None], False, Layout.of(got))
        if type(results) is not tuple or not agree(got, expected, [x], tolerance, generator):
            raise Unrecognised
    return [*map(Layout.of, results)]
