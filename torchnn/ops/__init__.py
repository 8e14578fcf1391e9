"""The `torch.autograd.Function` behind each layer, with its derivatives written by hand.

Each op has one file here, which reads from the top as maths, kernels, Function, and the function
that checks a user's arguments. A Function takes its arguments as that function has shaped them.
"""

from torchnn.core.function import Function
from torchnn.core.options import LossOptions
from torchnn.ops.absolute_error import AbsoluteErrorFunction
from torchnn.ops.attention import AttentionFunction
from torchnn.ops.batch_norm import BatchNormFunction
from torchnn.ops.categorical_cross_entropy import CategoricalCrossEntropyFunction
from torchnn.ops.dense import DenseFunction
from torchnn.ops.dense_cross_entropy import DenseCrossEntropyFunction
from torchnn.ops.dense_kl_divergence import DenseKLDivergenceFunction
from torchnn.ops.dense_log_probs import DenseLogProbsFunction
from torchnn.ops.dropout import DropoutFunction
from torchnn.ops.gelu import GELUFunction, GELUTanhFunction
from torchnn.ops.huber_error import HuberErrorFunction
from torchnn.ops.layer_norm import LayerNormFunction
from torchnn.ops.leaky_relu import LeakyReLUFunction
from torchnn.ops.relu import ReLUFunction
from torchnn.ops.rms_norm import RMSNormFunction
from torchnn.ops.sequential import SequentialFunction
from torchnn.ops.sigmoid import SigmoidFunction
from torchnn.ops.sigmoid_cross_entropy import SigmoidCrossEntropyFunction
from torchnn.ops.silu import SiLUFunction
from torchnn.ops.softmax import SoftmaxFunction
from torchnn.ops.softmax_cross_entropy import SoftmaxCrossEntropyFunction
from torchnn.ops.squared_error import SquaredErrorFunction
from torchnn.ops.step import StepFunction
from torchnn.ops.tanh import TanhFunction

__all__ = [
    "AbsoluteErrorFunction",
    "AttentionFunction",
    "BatchNormFunction",
    "CategoricalCrossEntropyFunction",
    "DenseCrossEntropyFunction",
    "DenseFunction",
    "DenseKLDivergenceFunction",
    "DenseLogProbsFunction",
    "DropoutFunction",
    "Function",
    "GELUFunction",
    "GELUTanhFunction",
    "HuberErrorFunction",
    "LayerNormFunction",
    "LeakyReLUFunction",
    "LossOptions",
    "RMSNormFunction",
    "ReLUFunction",
    "SequentialFunction",
    "SiLUFunction",
    "SigmoidCrossEntropyFunction",
    "SigmoidFunction",
    "SoftmaxCrossEntropyFunction",
    "SoftmaxFunction",
    "SquaredErrorFunction",
    "StepFunction",
    "TanhFunction",
]
