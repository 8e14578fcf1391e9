"""The base of every op: what makes `forward`, `backward` and `jvp` work with all of PyTorch."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.function import FunctionCtx
from torch.compiler import is_dynamo_compiling

from torchnn.backends import is_recording_for_export
from torchnn.internals import (
    bare_apply,
    is_functionalizing,
    is_intercepted,
    is_transformed,
    is_view,
)
from torchnn.ops.transforms import Tape, transformable


class NoContext(FunctionCtx):
    """The `ctx` of a call that has no backward pass."""

    needs_input_grad = ()


def _unless_undefined(backward: Callable[..., Any]) -> Callable[..., Any]:
    """No upstream gradient gives none. Zeros would turn an infinite input into NaN."""

    @wraps(backward)
    def guarded(ctx: Any, grad: Tensor | None, *others: Tensor | None) -> Any:
        if grad is None and all(other is None for other in others):
            return (None,) * len(ctx.needs_input_grad)
        return backward(ctx, grad, *others)

    return guarded


class Function(torch.autograd.Function):
    """A `torch.autograd.Function` in the classic style that also serves `torch.func` and export.

    A subclass writes `forward(ctx, ...)`, `backward` and `jvp`. Four things differ from the base:

    - `ctx.needs_input_grad` is empty when no backward pass can follow.
    - After `ctx.set_materialize_grads(False)`, `backward` is skipped if it would get only None.
    - `jvp` finds what `forward` saved in `ctx.saved_tensors`.
    - Under a transform, a saved tensor that is neither an input nor an output comes back as None.
    """

    forward_rule: ClassVar[Callable[..., Any]]
    _record: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        cls._record = bare_apply(cls)
        if "backward" in vars(cls):
            cls.backward = staticmethod(_unless_undefined(cls.backward))  # type: ignore[method-assign]
        # Dynamo refuses a Function with a `jvp`, and only the transformable form has use for it.
        if "jvp" in vars(cls):
            cls.forward_rule = staticmethod(cls.jvp)
            cls.jvp = staticmethod(torch.autograd.Function.jvp)  # type: ignore[method-assign]

    @classmethod
    def apply(cls, *args: Any) -> Any:
        if is_intercepted():
            if is_recording_for_export() or is_functionalizing():
                return cls.forward(NoContext(), *args)
            if is_transformed():
                return transformable(cls).apply(Tape(len(args)), *args)
        return cls._record(*args) if is_grad_enabled() else cls.forward(NoContext(), *args)


def run(function: type[Function], *args: Any) -> Any:
    """`function.apply(*args)`, in a form that torch.compile takes without a graph break."""
    if is_dynamo_compiling():
        # Dynamo carries out imports as it traces. This one is too slow to make before it is needed.
        import torchnn.ops.compiled  # noqa: F401

        return function.apply(*args)
    result = function.apply(*args)
    # A subclass hands back aliases, and autograd forbids changing those of a Function in place.
    return result if type(result) in (Tensor, tuple) or not is_view(result) else result.clone()
