"""The `torch.autograd.Function` behind each layer, with its derivatives written by hand.

They take their arguments as `torchnn.functional` has checked and shaped them.
"""

from torchnn.ops.categorical_cross_entropy import CategoricalCrossEntropyFunction
from torchnn.ops.dense import DenseFunction
from torchnn.ops.dense_cross_entropy import DenseCrossEntropyFunction
from torchnn.ops.function import Function
from torchnn.ops.relu import ReLUFunction
from torchnn.ops.sequential import SequentialFunction
from torchnn.ops.sigmoid import SigmoidFunction
from torchnn.ops.softmax import SoftmaxFunction
from torchnn.ops.softmax_cross_entropy import SoftmaxCrossEntropyFunction
from torchnn.ops.squared_error import SquaredErrorFunction
from torchnn.ops.step import StepFunction
from torchnn.options import LossOptions

__all__ = [
    "CategoricalCrossEntropyFunction",
    "DenseCrossEntropyFunction",
    "DenseFunction",
    "Function",
    "LossOptions",
    "ReLUFunction",
    "SequentialFunction",
    "SigmoidFunction",
    "SoftmaxCrossEntropyFunction",
    "SoftmaxFunction",
    "SquaredErrorFunction",
    "StepFunction",
]
