"""Dense layers, activations and fused softmax losses with hand-written backward passes."""

from torchnn import functional, ops
from torchnn.convert import convert
from torchnn.extension import build_info
from torchnn.modules import (
    CategoricalCrossEntropy,
    Dense,
    DenseCrossEntropy,
    ReLU,
    Sigmoid,
    Softmax,
    SoftmaxCrossEntropy,
    SquaredError,
    Step,
)
from torchnn.sequential import Sequential

__all__ = [
    "CategoricalCrossEntropy",
    "Dense",
    "DenseCrossEntropy",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Softmax",
    "SoftmaxCrossEntropy",
    "SquaredError",
    "Step",
    "build_info",
    "convert",
    "functional",
    "ops",
]
