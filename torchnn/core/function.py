"""The base of every op: what makes `forward`, `backward` and `jvp` work with all of PyTorch."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from torchnn.core.internals import (
    bare_apply,
    can_transform_functions,
    is_functionalizing,
    is_recording_for_export,
    is_transformed,
    is_watched,
    records_graph,
)
from torchnn.core.library import Route
from torchnn.core.transforms import apply_transformed, is_library_op


class NoContext(FunctionCtx):
    """The `ctx` of a call that has no backward pass."""

    dirty_tensors: tuple[Tensor, ...] = ()

    def __init__(self, inputs: int) -> None:
        self.needs_input_grad = (False,) * inputs


class Function(torch.autograd.Function):
    """A `torch.autograd.Function` in the classic style that also serves `torch.func` and export.

    A subclass writes `forward(ctx, ...)`, `backward` and, for forward mode, `jvp`. It differs from
    PyTorch's base in these ways:

    - `ctx.needs_input_grad` is all False when no backward pass can follow.
    - After `ctx.set_materialize_grads(False)`, `backward` is skipped if it would get only None.
    - `jvp` finds what `forward` saved for backward, unless that saved others for forward.
    - With `returns_intermediates`, `forward` returns a tuple of which callers get the first item.
      The others are there to be saved. Being outputs, they are part of the graph, so a second
      derivative passes through them. Only then does `backward` get their gradients as well.
    """

    returns_intermediates: ClassVar[bool] = False
    forward_rule: ClassVar[Callable[..., object]]
    _record: ClassVar[Route]

    def __init_subclass__(cls) -> None:
        cls._record = bare_apply(cls)
        if "backward" in vars(cls):
            cls.backward = staticmethod(_unless_undefined(cls.backward, cls.returns_intermediates))  # type: ignore[method-assign]
        # Dynamo refuses a Function with a `jvp`, and only the transformable form has use for it.
        if "jvp" in vars(cls):
            cls.forward_rule = staticmethod(cls.jvp)
            cls.jvp = staticmethod(torch.autograd.Function.jvp)  # type: ignore[method-assign]

    @classmethod
    def apply(cls, *args: object) -> Any:
        if is_watched() and cls._is_left_to_autograd():
            outputs = cls.forward(NoContext(len(args)), *args)
        elif is_transformed():
            outputs = apply_transformed(cls, args)
        elif records_graph():
            outputs = super().apply(*args)
        else:
            outputs = cls.forward(ctx := NoContext(len(args)), *args)
            if not is_library_op(cls):  # ours return no input that they have not changed
                outputs = _with_inputs_detached(outputs, args, ctx.dirty_tensors)
        return outputs[0] if cls.returns_intermediates else outputs

    @classmethod
    def apply_directly(cls, *args: object) -> Any:
        """`apply` in fewer steps, for plain tensors that nothing is watching."""
        if records_graph():
            outputs = cls._record(*args)
        else:
            outputs = cls.forward(NoContext(len(args)), *args)
        return outputs[0] if cls.returns_intermediates else outputs

    @classmethod
    def _is_left_to_autograd(cls) -> bool:
        """Whether `forward` runs as ordinary torch ops, with no Function around them."""
        if is_recording_for_export() or is_functionalizing():
            return True
        return not can_transform_functions and is_transformed() and is_library_op(cls)


def _with_inputs_detached(outputs: Any, args: Sequence[object], dirty: Sequence[Tensor]) -> Any:
    """As in PyTorch, an input that `forward` returns unchanged becomes an alias without history."""
    unchanged = {*map(id, args)} - {*map(id, dirty)}

    def detached(output: object) -> object:
        return output.detach() if isinstance(output, Tensor) and id(output) in unchanged else output

    return tuple(map(detached, outputs)) if type(outputs) is tuple else detached(outputs)


def _unless_undefined(backward: Callable[..., object], hides_others: bool) -> Callable[..., object]:
    """No upstream gradient gives none. Zeros would turn an infinite input into NaN."""

    @wraps(backward)
    def guarded(ctx: Any, grad: Tensor | None, *others: Tensor | None) -> object:
        for other in others:
            if other is not None:
                return backward(ctx, grad, *others)
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        return backward(ctx, grad) if hides_others else backward(ctx, grad, *others)

    return guarded
