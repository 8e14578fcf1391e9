"""The `forward` that `convert` sets on a module. Pickled models name this file and its class."""

import copy
import sys
import weakref
from collections.abc import Sequence
from inspect import signature
from operator import itemgetter
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from torchnn.adopt.rules import RULES, is_large_enough
from torchnn.core import internals

# Some profilers and quantizers replace these functions. They must go on seeing every call.
_FUNCTIONAL = vars(nn.functional)
_get_functions = itemgetter(
    *("linear", "relu", "silu", "softmax", "mse_loss", "cross_entropy"),
    *("layer_norm", "rms_norm", "batch_norm"),
)
_ORIGINAL_FUNCTIONS = _get_functions(_FUNCTIONAL), torch.sigmoid, torch.tanh
# For each class: the `forward` that its rule stands for, the names of its arguments, and the rule.
_CLASSES = {
    kind: (kind.forward, list(signature(kind.forward).parameters)[1:], rule)  # type: ignore[attr-defined]
    for kind, rule in RULES.items()
}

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
        or (_get_functions(_FUNCTIONAL), torch.sigmoid, torch.tanh) != _ORIGINAL_FUNCTIONS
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
        # A shallow copy of the module shares this object, but has attributes of its own.
        module: Any = (
            None if is_dynamo_compiling() else internals.module_called_from(sys._getframe(1))
        )
        if module in (None, False) or (module is not self.owner() and not self.serves(module)):
            module = self.module()
        forward = type(module).forward
        original, names, rule = _CLASSES.get(type(module), (None, (), None))
        if kwargs and set(kwargs) == set(names[len(args) :]):
            args, kwargs = (*args, *[kwargs[name] for name in names[len(args) :]]), {}
        if (
            rule is not None
            and forward is original
            and (len(args), len(kwargs)) == (len(names), 0)
            and not torch.compiler.is_exporting()  # a test of the size would limit a dynamic batch
            and (not rule.fewest or is_large_enough(args[0], rule.fewest))
            and not any(self.backward_hooks)
            and not is_observed()
        ):
            result = rule.compute(module, *args)
            if result is not NotImplemented:
                return result
        return forward(module, *args, **kwargs)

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
