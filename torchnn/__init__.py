"""Dense layers, activations and fused softmax losses with hand-written backward passes."""

from torchnn import functional, ops, optim
from torchnn.adopt.convert import convert, revert
from torchnn.adopt.explain import explain
from torchnn.core.extension import build_info
from torchnn.memory import keep_memory
from torchnn.modules import (
    GELU,
    AbsoluteError,
    BatchNorm1d,
    CategoricalCrossEntropy,
    Dense,
    DenseCrossEntropy,
    Dropout,
    HuberError,
    LayerNorm,
    LeakyReLU,
    ReLU,
    RMSNorm,
    Sigmoid,
    SigmoidCrossEntropy,
    SiLU,
    Softmax,
    SoftmaxCrossEntropy,
    SquaredError,
    Step,
    Tanh,
)
from torchnn.sequential import Sequential
from torchnn.train_step import TrainStep

__all__ = [
    "GELU",
    "AbsoluteError",
    "BatchNorm1d",
    "CategoricalCrossEntropy",
    "Dense",
    "DenseCrossEntropy",
    "Dropout",
    "HuberError",
    "LayerNorm",
    "LeakyReLU",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "SigmoidCrossEntropy",
    "Softmax",
    "SoftmaxCrossEntropy",
    "SquaredError",
    "Step",
    "Tanh",
    "TrainStep",
    "build_info",
    "convert",
    "explain",
    "functional",
    "keep_memory",
    "ops",
    "optim",
    "revert",
]

_TWINS = {
    "BCEWithLogitsLoss": "SigmoidCrossEntropy",
    "CrossEntropyLoss": "SoftmaxCrossEntropy",
    "HuberLoss": "HuberError",
    "L1Loss": "AbsoluteError",
    "Linear": "Dense",
    "LinearCrossEntropyLoss": "DenseCrossEntropy",
    "MSELoss": "SquaredError",
}


def __getattr__(name: str) -> object:
    """Each thing has one name. Asking by its twin's tells which."""
    hint = f". Its twin here is torchnn.{_TWINS[name]}" if name in _TWINS else ""
    raise AttributeError(f"module 'torchnn' has no attribute {name!r}{hint}")
