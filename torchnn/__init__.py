"""Dense layers, activations and fused softmax losses with hand-written backward passes."""

from torchnn import functional, ops
from torchnn.adopt.convert import convert, revert
from torchnn.adopt.explain import explain
from torchnn.core.extension import build_info
from torchnn.modules import (
    BatchNorm1d,
    CategoricalCrossEntropy,
    Dense,
    DenseCrossEntropy,
    LayerNorm,
    ReLU,
    RMSNorm,
    Sigmoid,
    SiLU,
    Softmax,
    SoftmaxCrossEntropy,
    SquaredError,
    Step,
    Tanh,
)
from torchnn.sequential import Sequential

__all__ = [
    "BatchNorm1d",
    "CategoricalCrossEntropy",
    "Dense",
    "DenseCrossEntropy",
    "LayerNorm",
    "RMSNorm",
    "ReLU",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "SoftmaxCrossEntropy",
    "SquaredError",
    "Step",
    "Tanh",
    "build_info",
    "convert",
    "explain",
    "functional",
    "ops",
    "revert",
]

_TWINS = {
    "CrossEntropyLoss": "SoftmaxCrossEntropy",
    "Linear": "Dense",
    "LinearCrossEntropyLoss": "DenseCrossEntropy",
    "MSELoss": "SquaredError",
}


def __getattr__(name: str) -> object:
    """Each thing has one name. Asking by its twin's tells which."""
    hint = f". Its twin here is torchnn.{_TWINS[name]}" if name in _TWINS else ""
    raise AttributeError(f"module 'torchnn' has no attribute {name!r}{hint}")
