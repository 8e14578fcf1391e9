"""The `forward` that `convert` sets on a module. Pickled models name this file and its class."""

import sys
import weakref
from collections.abc import Callable, Sequence
from inspect import signature
from operator import itemgetter
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torchnn.adopt.rules import FEWEST, RULES, is_large_enough
from torchnn.core import internals

# Some profilers and quantizers replace these functions. They must go on seeing every call.
_FUNCTIONAL = vars(F)
_get_functions = itemgetter(
    *("linear", "relu", "leaky_relu", "silu", "gelu", "softmax", "dropout"),
    *("mse_loss", "l1_loss", "huber_loss", "cross_entropy", "binary_cross_entropy_with_logits"),
    *("layer_norm", "rms_norm", "batch_norm"),
)
_ORIGINAL_FUNCTIONS = _get_functions(_FUNCTIONAL), torch.sigmoid, torch.tanh


def is_observed() -> bool:
    """Whether a tool is at work that expects PyTorch's own operations. torch.compile is not one."""
    if is_dynamo_compiling():
        return torch.compiler.is_exporting()
    return (
        internals.is_watched()
        or internals.has_global_hooks()
        or internals.is_checkpointing()
        or (internals.has_function_mode() and not internals.has_only_default_device_mode())
        or (_get_functions(_FUNCTIONAL), torch.sigmoid, torch.tanh) != _ORIGINAL_FUNCTIONS
    )


def _make_forward(kind: Any, rule: Callable[..., Tensor]) -> Callable[..., Any]:
    original, fewest = kind.forward, FEWEST.get(kind, 0)
    names = list(signature(original).parameters)[1:]

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Tries the rule, and otherwise calls the `forward` of the module's class."""
        if type(self) is not Conversion:  # a tool has bound this function to the module itself
            return type(self).forward(self, *args, **kwargs)
        module: Any = None
        if not is_dynamo_compiling():
            # A shallow copy of the module shares its Conversion, but has attributes of its own.
            module = internals.module_called_from(sys._getframe(1))
        if module is None or not self.serves(module):
            module = self.module()
        if kwargs and set(kwargs) == set(names[len(args) :]):
            args, kwargs = (*args, *[kwargs[name] for name in names[len(args) :]]), {}
        if (
            type(module) is kind
            and kind.forward is original
            and len(args) == len(names)
            and not kwargs
            and (not fewest or is_large_enough(args[0], fewest))
            and not any(self.backward_hooks)
            and not is_observed()
        ):
            result = rule(module, *args)
            if result is not NotImplemented:
                return result
        return type(module).forward(module, *args, **kwargs)

    forward.__wrapped__ = original  # type: ignore[attr-defined]  # for its signature and source
    return forward


_FORWARDS = {kind: _make_forward(kind, rule) for kind, rule in RULES.items()}


class Conversion(internals.EquivalentForward):
    """What a converted module's `forward` is bound to, in place of the module itself.

    Bound to the module, it would be lost by pickle, follow a shallow copy to the wrong module, and
    form a cycle that keeps a deleted model's weights in memory until the next garbage collection.
    """

    def __init__(self, kind: type[nn.Module]) -> None:
        self.kind = kind

    def __setstate__(self, state: tuple[nn.Module, nn.Module, list[dict[int, object]]]) -> None:
        # An old-style backward hook is attached to the last autograd node inside its module, and
        # sees that node's inputs. So with a hook here or further out, the node must be PyTorch's.
        module, self.spare, self.backward_hooks = state
        self.owner = weakref.ref(module)

    def __reduce__(self) -> tuple[object, ...]:
        own, *outer = self.backward_hooks
        # The hooks of a module further out are not this one's to pickle.
        hooks = [own, *[dict.fromkeys(each) if each else each for each in outer]]
        return Conversion, (self.kind,), (self.module(), self.spare, hooks)

    @property
    def forward(self) -> MethodType:
        return MethodType(_FORWARDS[self.kind], self)

    def module(self) -> nn.Module:
        module = self.owner()
        return self.spare if module is None else module

    def serves(self, module: nn.Module) -> bool:
        """Whether this is the module that it was made for, or a shallow copy of that."""
        return module is self.owner() or internals.backward_hooks(module) is self.backward_hooks[0]

    def replicate(self) -> nn.Module:
        """DataParallel's copy of the module for another device, as a plain PyTorch module."""
        module = self.module()
        replica = getattr(type(module), internals.REPLICATE)(module)
        detach(replica)
        return replica


def _spare_for(module: nn.Module) -> nn.Module:
    """What `forward` runs on if it is kept after the module has been deleted.

    A Linear or Sequential needs only its dicts of parameters and children. Any other is small, and
    serves as its own spare.
    """
    if not isinstance(module, (nn.Linear, nn.Sequential)):
        return module
    spare = object.__new__(kind_of(module))
    vars(spare).update({name: value for name, value in vars(module).items() if name in _BASE_STATE})
    return spare


_BASE_STATE = set(vars(nn.Module()))


def kind_of(module: nn.Module) -> type[nn.Module]:
    """The module's class or, for one of PyTorch's lazy layers, the class that it will become."""
    is_lazy = type(module) in (nn.LazyLinear, nn.LazyBatchNorm1d)
    return module.cls_to_become if is_lazy else type(module)  # type: ignore[return-value]


def conversion_of(method: object) -> Conversion | None:
    bound_to = getattr(method, "__self__", None)
    return bound_to if type(method) is MethodType and type(bound_to) is Conversion else None


def own_forward(module: nn.Module) -> MethodType:
    return MethodType(type(module).forward, module)


def attach(module: nn.Module, enclosing: Sequence[nn.Module]) -> None:
    conversion = Conversion(kind_of(module))
    hooks = [internals.backward_hooks(each) for each in (module, *enclosing)]
    conversion.__setstate__((module, _spare_for(module), hooks))
    vars(module).update({"forward": conversion.forward, internals.REPLICATE: conversion.replicate})


def detach(module: nn.Module) -> None:
    """Takes our methods off a module, also from under a wrapper that has put `forward` aside."""
    state = vars(module)
    for name, value in list(state.items()):
        if (conversion := conversion_of(value)) and conversion.serves(module):
            if name in ("forward", internals.REPLICATE):
                del state[name]
            else:
                state[name] = own_forward(module)
