"""Tools that must go on seeing PyTorch's own operations after `convert`."""

from operator import itemgetter

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling

from torchnn.core import internals

# Some profilers and quantizers replace these functions. They must go on seeing every call.
_FUNCTIONAL = vars(F)
_get_functions = itemgetter(
    *("linear", "relu", "leaky_relu", "silu", "gelu", "softmax", "dropout"),
    *("mse_loss", "l1_loss", "huber_loss", "cross_entropy", "binary_cross_entropy_with_logits"),
    *("layer_norm", "rms_norm", "batch_norm", "embedding"),
)
_ORIGINAL_FUNCTIONS = _get_functions(_FUNCTIONAL), torch.sigmoid, torch.tanh


def is_observed() -> bool:
    """Whether a tool is at work that expects PyTorch's own operations. torch.compile is not one."""
    if is_dynamo_compiling():
        return torch.compiler.is_exporting()
    return (
        internals.is_watched()
        or internals.has_global_hooks()
        or internals.is_checkpointing()
        or (internals.has_function_mode() and not internals.has_only_default_device_mode())
        or (_get_functions(_FUNCTIONAL), torch.sigmoid, torch.tanh) != _ORIGINAL_FUNCTIONS
    )
