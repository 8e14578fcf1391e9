"""The `forward` that `convert` sets on a module. Pickled models name this file and its class."""

import copy
import sys
import weakref
from collections.abc import Sequence
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from torchnn.adopt.rules import RULES
from torchnn.core import internals

# Some profilers and quantizers replace these functions. They must go on seeing every call.
_current_functions = attrgetter(
    *[
        f"nn.functional.{name}"
        for name in ("linear", "relu", "softmax", "mse_loss", "cross_entropy")
    ],
    "sigmoid",
)
_ORIGINAL_FUNCTIONS = _current_functions(torch)
_ORIGINAL_FORWARDS = {kind: kind.forward for kind in RULES}  # type: ignore[attr-defined]

# What tools read off a `forward` to find its signature, its source or its plain function.
_METHOD_ATTRIBUTES = {"__func__", "__self__", "__name__", "__qualname__", "__code__", "__globals__"}
_METHOD_ATTRIBUTES |= {"__closure__", "__defaults__", "__kwdefaults__", "__annotations__"}


def is_observed() -> bool:
    """Whether a tool is at work that expects PyTorch's own operations. torch.compile is not one."""
    if is_dynamo_compiling():
        return torch.compiler.is_exporting()
    return (
        internals.is_watched()
        or internals.has_global_hooks()
        or (internals.has_function_mode() and not internals.has_only_default_device_mode())
        or _current_functions(torch) != _ORIGINAL_FUNCTIONS
    )


class ConvertedForward(internals.EquivalentForward):
    """Tries the rule for the module's class, and otherwise calls that class's `forward`.

    It refers to its module weakly. A cycle would keep a deleted model's weights in memory until
    the next garbage collection.
    """

    def __init__(self, module: nn.Module, enclosing: Sequence[nn.Module]) -> None:
        self.owner = weakref.ref(module)
        # A shallow copy shares the parameters, and serves if only this `forward` is kept.
        self.stand_in = copy.copy(module)
        # An old-style backward hook is attached to the last autograd node inside its module, and
        # sees that node's inputs. So with a hook here or further out, the node must be PyTorch's.
        self.backward_hooks = [internals.backward_hooks(each) for each in (module, *enclosing)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if not is_dynamo_compiling():
            # A shallow copy of the module shares this object, but has attributes of its own.
            caller = internals.module_called_from(sys._getframe(1))
            if caller is not module and caller is not None and self.serves(caller):
                module = caller
        kind = type(module)
        if (
            kind.forward is _ORIGINAL_FORWARDS.get(kind)
            and not any(self.backward_hooks)
            and not is_observed()
            and _fit(kind, args, kwargs)
        ):
            result = RULES[kind].compute(module, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return kind.forward(module, *args, **kwargs)

    def module(self) -> Any:
        module = self.owner()
        return self.stand_in if module is None else module

    def serves(self, module: nn.Module) -> bool:
        """Whether this is the module that it was made for, or a shallow copy of that."""
        return internals.backward_hooks(module) is self.backward_hooks[0]

    def replicate(self) -> nn.Module:
        """DataParallel's copy of the module for another device, as a plain PyTorch module."""
        module = self.module()
        replica = getattr(type(module), internals.REPLICATE)(module)
        detach(replica)
        return replica

    # To tools such as TorchScript and Accelerate, this looks like the class's own bound method.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return MethodType

    def __getattr__(self, name: str) -> Any:
        if name not in _METHOD_ATTRIBUTES:
            raise AttributeError(name)
        return getattr(own_forward(self.module()), name)

    def __reduce__(self) -> tuple[object, ...]:
        return object.__new__, (ConvertedForward,), vars(self) | {"owner": self.module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, owner=weakref.ref(state["owner"]))


def _fit(kind: Any, args: Sequence[object], kwargs: dict[str, object]) -> bool:
    """Whether these are exactly the arguments of the class's `forward`, which a rule has too."""
    code = kind.forward.__code__
    if not kwargs:
        return len(args) == code.co_argcount - 1
    return set(kwargs) == set(code.co_varnames[1 + len(args) : code.co_argcount])


def own_forward(module: nn.Module) -> Any:
    return type(module).forward.__get__(module)


def attach(module: nn.Module, enclosing: Sequence[nn.Module]) -> None:
    forward = ConvertedForward(module, enclosing)
    vars(module).update({"forward": forward, internals.REPLICATE: forward.replicate})


def detach(module: nn.Module) -> None:
    """Takes our `forward` off a module, also from under a wrapper that has put it aside."""
    state = vars(module)
    if isinstance(getattr(state.get(internals.REPLICATE), "__self__", None), ConvertedForward):
        del state[internals.REPLICATE]
    for name, value in list(state.items()):
        if isinstance(value, ConvertedForward) and value.serves(module):
            if name == "forward":
                del state[name]
            else:
                state[name] = own_forward(module)
