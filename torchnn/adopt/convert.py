"""Adoption in one line, and the way back."""

from collections.abc import Iterator
from typing import TypeVar

from torch import nn

from torchnn.adopt.forward import attach, conversion_of, detach, kind_of, own_forward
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


def convert(model: Model) -> Model:
    """Speeds up each `torch.nn` layer in `model` that has a twin here, and returns `model`.

    Such a module gets a `forward` of its own, and nothing else about it changes. On each call that
    `forward` runs our op if it gives the same result sooner, and PyTorch's if not.
    """
    enclosing: dict[nn.Module, list[nn.Module]] = {module: [] for module in modules_of(model)}
    for outer in enclosing:
        for inner in list(outer.modules())[1:]:
            enclosing[inner].append(outer)
    for module, outer_modules in enclosing.items():
        if kind_of(module) in RULES and not has_foreign_forward(module):
            detach(module)
            attach(module, outer_modules)
    return model


def revert(model: Model) -> Model:
    """Undoes `convert`, and returns `model`."""
    for module in modules_of(model):
        detach(module)
    return model
