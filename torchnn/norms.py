"""Reads a norm layer, ours or its twin, for those who compute it without calling it."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from torchnn.core import checks
from torchnn.core.chain import Call
from torchnn.core.internals import buffer, parameter, weight_and_bias
from torchnn.core.run import run
from torchnn.ops.batch_norm import check_batch
from torchnn.ops.norm import NORMS, Dropout, Norm, Running, check_vectors
from torchnn.ops.rms_norm import DEFAULT_EPS, savable

NormLayer = nn.LayerNorm | nn.RMSNorm | nn.BatchNorm1d


class NormCall(NamedTuple):
    """The arguments of a norm's Function, after the input."""

    weight: Tensor | None
    bias: Tensor | None
    running: Running | None
    norm: Norm

    def call(
        self, input: Tensor, activation: str, is_private: bool, dropout: Dropout | None = None
    ) -> Call:
        """`is_private` says that no user holds the input, and so none can change it."""
        if self.norm.kind == "rms" and not is_private:
            input = savable(input, self.weight)
        return NORMS[self.norm.kind], (input, *self, activation, dropout), 0

    def apply(self, input: Tensor) -> Tensor:
        function, args, _ = self.call(input, "none", False)
        return function.apply_directly(*args) if checks.are_alike(input) else run(function, *args)


def batch_state(module: nn.BatchNorm1d) -> tuple[Tensor | None, Tensor | None, Tensor | None, bool]:
    """The running mean, variance and count that a BatchNorm uses now, and whether it trains."""
    if module.training and not module.track_running_stats:
        return None, None, None, True
    mean, variance = buffer(module, "running_mean"), buffer(module, "running_var")
    if module.training:
        return mean, variance, buffer(module, "num_batches_tracked"), True
    return mean, variance, None, mean is None and variance is None


def _fit(input: Tensor, shape: Sequence[int] | None, *vectors: Tensor | None) -> bool:
    """`shape` is the normalized one, or None for BatchNorm."""
    if checks.are_features(input, shape, *vectors):
        return True
    if not all(t is None or (checks.is_ordinary(t) and t.is_cpu) for t in (input, *vectors)):
        return False
    try:
        features = (input.shape[1 if shape is None else -1],)
        check_vectors(input, features, **{str(i): t for i, t in enumerate(vectors)})
    except (TypeError, ValueError, IndexError):
        return False
    return input.numel() > 0 and (shape is None or tuple(shape) == features)


def describe(module: NormLayer, input: Tensor) -> NormCall | None:
    """What the module would compute, or None for a call that is off the CPU, unusual or wrong.

    It changes nothing, and reads only the input's shape, dtype and device.
    """
    weight: Tensor | None
    eps: float | None
    if isinstance(module, nn.BatchNorm1d):
        weight, bias = weight_and_bias(module)
        mean, variance, batches, training = batch_state(module)
        if not _fit(input, None, weight, bias, mean, variance) or input.ndim > 3:
            return None
        try:
            running, momentum, eps = check_batch(
                input, mean, variance, batches, training, module.momentum, module.eps
            )
        except (TypeError, ValueError):
            return None
        if running is None and batches is not None:
            return None
        is_ours = type(module) is not nn.BatchNorm1d
        return NormCall(weight, bias, running, Norm("batch", eps, training, momentum, is_ours))
    if isinstance(module, nn.LayerNorm):
        kind, (weight, bias) = "layer", weight_and_bias(module)
    else:
        kind, weight, bias = "rms", parameter(module, "weight"), None
    if not _fit(input, module.normalized_shape, weight, bias):
        return None
    eps = DEFAULT_EPS[input.dtype] if module.eps is None and kind == "rms" else module.eps
    return NormCall(weight, bias, None, Norm(kind, eps)) if type(eps) is float else None
