"""Adoption in one line, and the way back."""

from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from torchnn.adopt import attention, blocks, hub_kernels
from torchnn.adopt.forward import (
    AttentionConversion,
    Binding,
    BlockConversion,
    Conversion,
    HeadConversion,
    attach,
    conversion_of,
    detach,
    kind_of,
    own_forward,
)
from torchnn.adopt.head import OUTPUT_LAYERS, declared_heads, layers_of_head
from torchnn.adopt.rules import RULES

Model = TypeVar("Model", bound=nn.Module)


def modules_of(model: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return model.modules()


def has_foreign_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    if conversion := conversion_of(forward):
        return not conversion.serves(module)
    return forward is not None and forward != own_forward(module)


def is_head(module: nn.Module) -> bool:
    return isinstance(conversion_of(vars(module).get("forward")), HeadConversion)


def _output_layers(model: nn.Module, head: nn.Module | None) -> list[nn.Module]:
    if head is None:
        if heads := declared_heads(model):
            return [layer for each in heads for layer in layers_of_head(each)]
        return list(filter(is_head, model.modules()))  # named in an earlier call
    if not isinstance(head, nn.Module):
        raise TypeError(f"head must be a torch.nn.Module, got {type(head).__name__}")
    if head not in set(model.modules()):
        raise ValueError(
            f"head must be one of model's modules, but this {type(head).__name__} is not"
        )
    if not any(isinstance(module, nn.Linear) for module in head.modules()):
        raise TypeError(f"head must be the Linear that gives the logits, got {type(head).__name__}")
    return layers_of_head(head)


def _conversion_for(module: nn.Module, gives_logits: bool) -> Binding | None:
    kind = kind_of(module)
    if gives_logits and kind in OUTPUT_LAYERS:
        return HeadConversion(kind)
    if kind in RULES:
        return Conversion(kind)
    if attention.may_attend(module):
        return AttentionConversion(kind)
    form = blocks.form_of(module)
    return None if form is None else BlockConversion(kind, blocks.fewest_elements(form))


def convert(model: Model, *, head: nn.Module | None = None) -> Model:
    """Speeds up each module in `model` that computes what one of our ops does. Returns `model`.

    Such a module gets a `forward` of its own, and nothing else about it changes. On each call that
    `forward` runs our op if it gives the same result sooner, and the module's own if not.

    `head` is the Linear that gives the logits, and defaults to `get_output_embeddings()`. A
    cross-entropy of its output is then computed without ever holding all of that.
    """
    enclosing: dict[nn.Module, list[nn.Module]] = {module: [] for module in modules_of(model)}
    for outer in enclosing:
        for inner in list(outer.modules())[1:]:
            enclosing[inner].append(outer)
    output_layers = _output_layers(model, head)
    for module, outer_modules in enclosing.items():
        conversion = _conversion_for(module, module in output_layers)
        if conversion and not has_foreign_forward(module):
            detach(module)
            attach(conversion, module, outer_modules)
    for module in enclosing:
        hub_kernels.guard(module)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, and returns `model`."""
    for module in modules_of(model):
        detach(module)
        hub_kernels.unguard(module)
    return model
