"""The `forward` that `convert` sets on a module. Pickled models name this file and its classes."""

import sys
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from inspect import signature
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torchnn.adopt import attention, rules
from torchnn.adopt.blocks import block
from torchnn.adopt.head import OUTPUT_LAYERS, output_layer
from torchnn.adopt.probe import is_setting
from torchnn.adopt.rules import FEWEST, RULES, is_large_enough
from torchnn.core import internals
from torchnn.core.extension import _C
from torchnn.core.observers import is_observed


def _make_forward(
    kind: type[nn.Module], rule: Callable[..., object], fewest: int = 0
) -> Callable[..., object]:
    original = kind.forward
    names = list(signature(original).parameters)[1:]
    names = names[:1] if rule is block else names  # a block was probed without its options
    takes_anything = rule in (attention.attending, attention.multihead)

    def forward(self: "Binding", /, *args: object, **kwargs: object) -> object:
        """Finds the module that is being called, and runs it."""
        if type(self) not in _BINDINGS:  # a tool has bound this function to the module itself
            return type(self).forward(self, *args, **kwargs)  # type: ignore[operator]
        if is_dynamo_compiling():
            return run(self, self.module(), args, kwargs)
        # A shallow copy of the module shares its Conversion, but has attributes of its own.
        # Ruling one out is faster than finding the caller.
        module = self.owner()
        if module is None or not _C.is_uncopied(module, internals.REPLICATE, self):
            caller = internals.module_called_from(sys._getframe(1))
            module = caller if caller is not None and self.serves(caller) else self.module()
        # A small call is declined here, in as few steps as can be.
        size = args[0].numel() if fewest and args and type(args[0]) is Tensor else None
        if type(size) is int and size < fewest and not rules.ALWAYS_PAYS:  # a tracer's is a tensor
            return type(module).forward(module, *args, **kwargs)
        if internals.has_function_mode() and attention.is_listening():
            with attention.not_listening():
                return run(self, module, args, kwargs)
        return run(self, module, args, kwargs)

    def run(
        binding: "Binding", module: nn.Module, args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        """Tries the rule, and otherwise calls the `forward` of the module's class."""
        if kwargs and not takes_anything and set(kwargs) == set(names[len(args) :]):
            args, kwargs = (*args, *[kwargs[name] for name in names[len(args) :]]), {}
        if (
            type(module) is kind
            and kind.forward is original
            and (takes_anything or (len(args) == len(names) and not kwargs))
            and not any(binding.backward_hooks)
            and not is_observed()
            and (not fewest or is_large_enough(args[0], fewest))
        ):
            result = rule(module, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return type(module).forward(module, *args, **kwargs)

    forward.__wrapped__ = original  # type: ignore[attr-defined]  # for its signature and source
    return forward


_FORWARDS = {kind: _make_forward(kind, rule, FEWEST.get(kind, 0)) for kind, rule in RULES.items()}
_HEAD_FORWARDS: dict[type, Callable[..., object]] = {
    kind: _make_forward(kind, output_layer) for kind in OUTPUT_LAYERS
}


@lru_cache(256)
def _cached_forward(kind: type, own_forward: object, *options: Any) -> Callable[..., object]:
    return _make_forward(kind, *options)


def _block_forward(kind: Any, *options: object) -> Callable[..., object]:
    return _cached_forward(kind, kind.forward, *options)  # a class may be given another forward


class Binding(ABC):
    """What a converted module's `forward` is bound to, in place of the module itself.

    Bound to the module, it would be lost by pickle, follow a shallow copy to the wrong module, and
    form a cycle that keeps a deleted model's weights in memory until the next garbage collection.
    """

    owner: Callable[[], nn.Module | None]

    def __init__(self, kind: type, *options: int) -> None:
        self.kind, self.options = kind, options

    def __setstate__(self, state: tuple[nn.Module, nn.Module, list[dict[int, object]]]) -> None:
        # An old-style backward hook is attached to the last autograd node inside its module, and
        # sees that node's inputs. So with a hook here or further out, the node must be PyTorch's.
        module, self.spare, self.backward_hooks = state
        self.owner = weakref.ref(module)

    def __reduce__(self) -> tuple[object, ...]:
        own, *outer = self.backward_hooks
        # The hooks of a module further out are not this one's to pickle.
        hooks = [own, *[dict.fromkeys(each) if each else each for each in outer]]
        return type(self), (self.kind, *self.options), (self.module(), self.spare, hooks)

    @property
    def forward(self) -> MethodType:
        return MethodType(self.function(), self)

    @abstractmethod
    def function(self) -> Callable[..., object]: ...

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


class Conversion(Binding, internals.EquivalentForward):
    """For a layer of `torch.nn` that has a twin here."""

    def function(self) -> Callable[..., object]:
        return _FORWARDS[self.kind]


class BlockConversion(Binding, internals.EquivalentForward):
    """For a module that a probe has recognised. Its option is the fewest elements that pay."""

    def function(self) -> Callable[..., object]:
        return _block_forward(self.kind, block, *self.options)


class AttentionConversion(Binding, internals.EquivalentForward):
    """For MultiheadAttention, or a module whose `forward` may call attention."""

    def function(self) -> Callable[..., object]:
        is_multihead = self.kind is nn.MultiheadAttention
        rule = attention.multihead if is_multihead else attention.attending
        return _block_forward(self.kind, rule)


class HeadConversion(Binding):
    """For an output layer. It is no EquivalentForward, so that a Sequential does not fuse it."""

    def function(self) -> Callable[..., object]:
        return _HEAD_FORWARDS[self.kind]


_BINDINGS = Conversion, BlockConversion, AttentionConversion, HeadConversion


def _spare_for(module: nn.Module) -> nn.Module:
    """What `forward` runs on if it is kept after the module has been deleted.

    A Linear or Sequential needs only its dicts of parameters and children, and a block or an
    Embedding its settings too. Attention may need anything. Any other is small, and serves as its
    own spare.
    """
    has_options = type(module) is nn.Embedding or kind_of(module) not in (*RULES, *OUTPUT_LAYERS)
    if not (has_options or isinstance(module, (nn.Linear, nn.Sequential))):
        return module
    spare, attends = object.__new__(kind_of(module)), attention.may_attend(module)
    for name, value in vars(module).items():
        if attends or name in internals.MODULE_STATE or (has_options and is_setting(value, module)):
            vars(spare)[name] = value
    return spare


def kind_of(module: nn.Module) -> type[nn.Module]:
    """The module's class or, for one of PyTorch's lazy layers, the class that it will become."""
    is_lazy = type(module) in (nn.LazyLinear, nn.LazyBatchNorm1d)
    return module.cls_to_become if is_lazy else type(module)  # type: ignore[return-value]


def conversion_of(method: object) -> Binding | None:
    bound_to = getattr(method, "__self__", None)
    return bound_to if type(method) is MethodType and isinstance(bound_to, Binding) else None


def own_forward(module: nn.Module) -> MethodType:
    return MethodType(type(module).forward, module)


def attach(conversion: Binding, module: nn.Module, enclosing: Sequence[nn.Module]) -> None:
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
