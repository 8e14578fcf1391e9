"""Adoption in one line: turns the `torch.nn` layers of a model into torchnn's."""

from numbers import Real
from typing import Any, TypeVar

from torch import nn

from torchnn import modules
from torchnn.backends import PLAIN_TENSORS
from torchnn.dtypes import COMPUTE_DTYPE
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


def _behaves_the_same(module: Any, ours: type[nn.Module]) -> bool:
    if ours is modules.Dense:
        return type(module.weight) in PLAIN_TENSORS and module.weight.dtype in COMPUTE_DTYPE
    if ours is modules.Softmax:
        return module.dim is not None  # the twin then guesses one from each input's rank
    if ours is modules.DenseCrossEntropy and module.out_features:
        return False
    if ours in (modules.SquaredError, modules.SoftmaxCrossEntropy, modules.DenseCrossEntropy):
        smoothing = getattr(module, "label_smoothing", 0)
        is_valid = isinstance(smoothing, Real) and 0 <= float(smoothing) <= 1
        return is_valid and module.reduction in ("mean", "sum", "none")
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
            if ours is modules.DenseCrossEntropy and module.ignore_index is None:
                module.ignore_index = -100
    return model
