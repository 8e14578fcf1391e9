"""Adoption in one line: turns the `torch.nn` layers of a model into torchnn's."""

from typing import Any, TypeVar

from torch import nn

from torchnn import modules
from torchnn.checks import is_ordinary
from torchnn.internals import is_customized
from torchnn.options import loss_options
from torchnn.sequential import Sequential

Model = TypeVar("Model", bound=nn.Module)

_TWINS: dict[Any, type[nn.Module]] = {
    nn.Linear: modules.Dense,
    nn.ReLU: modules.ReLU,
    nn.Sigmoid: modules.Sigmoid,
    nn.Softmax: modules.Softmax,
    nn.MSELoss: modules.SquaredError,
    nn.CrossEntropyLoss: modules.SoftmaxCrossEntropy,
    nn.Sequential: Sequential,
    getattr(nn, "LinearCrossEntropyLoss", None): modules.DenseCrossEntropy,  # from torch 2.13
}


def _ignore_index(module: Any) -> Any:
    index = getattr(module, "ignore_index", None)
    return -100 if index is None else index


def _behaves_the_same(module: Any, ours: type[nn.Module]) -> bool:
    if ours is modules.Dense:
        return is_ordinary(module.weight)
    if ours is modules.Softmax:
        return module.dim is not None  # the twin then guesses one from each input's rank
    # This twin never calls its layer, and so ignores the hooks that ours would obey.
    if ours is modules.DenseCrossEntropy and (module.out_features or is_customized(module.linear)):
        return False
    if hasattr(module, "reduction") and ours is not Sequential:
        smoothing = getattr(module, "label_smoothing", 0.0)
        try:
            loss_options(_ignore_index(module), module.reduction, smoothing, 1.0, None, 0.0)
        except (TypeError, ValueError):
            return False
    return True


def convert(model: Model) -> Model:
    """Turns each module whose type is exactly a twin of ours into ours, and returns `model`.

    Only the class of each module changes. It stays the same object, with the same parameters,
    buffers and hooks, so tied weights, optimizers and `state_dict` keys are untouched.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        ours = _TWINS.get(type(module))
        if ours is not None and _behaves_the_same(module, ours):
            module.__class__ = ours
            if ours is modules.DenseCrossEntropy:
                module.ignore_index = _ignore_index(module)
    return model
