"""The ops as functions. Each checks its arguments, follows autocast, and applies its Function."""

from torch.fx import wrap

from torchnn.ops.absolute_error import absolute_error
from torchnn.ops.accuracy import accuracy
from torchnn.ops.attention import scaled_dot_product_attention
from torchnn.ops.batch_norm import batch_norm
from torchnn.ops.categorical_cross_entropy import categorical_cross_entropy
from torchnn.ops.dense import dense
from torchnn.ops.dense_cross_entropy import dense_cross_entropy
from torchnn.ops.dense_kl_divergence import dense_kl_divergence
from torchnn.ops.dense_log_probs import dense_log_probs
from torchnn.ops.dropout import dropout
from torchnn.ops.gelu import gelu
from torchnn.ops.huber_error import huber_error
from torchnn.ops.layer_norm import layer_norm
from torchnn.ops.leaky_relu import leaky_relu
from torchnn.ops.relu import relu
from torchnn.ops.rms_norm import rms_norm
from torchnn.ops.sigmoid import sigmoid
from torchnn.ops.sigmoid_cross_entropy import sigmoid_cross_entropy
from torchnn.ops.silu import silu
from torchnn.ops.softmax import softmax
from torchnn.ops.softmax_cross_entropy import softmax_cross_entropy
from torchnn.ops.squared_error import squared_error
from torchnn.ops.step import step
from torchnn.ops.tanh import tanh

__all__ = [
    "absolute_error",
    "accuracy",
    "batch_norm",
    "categorical_cross_entropy",
    "dense",
    "dense_cross_entropy",
    "dense_kl_divergence",
    "dense_log_probs",
    "dropout",
    "gelu",
    "huber_error",
    "layer_norm",
    "leaky_relu",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "sigmoid_cross_entropy",
    "silu",
    "softmax",
    "softmax_cross_entropy",
    "squared_error",
    "step",
    "tanh",
]

for _name in __all__:
    wrap(_name)  # one node of a symbolic trace, as each of PyTorch's own functions is
