"""The layers. They hold parameters and options, and leave the rest to `torchnn.functional`.

A layer with a twin in `torch.nn` subclasses it, and so has its initialisation and `state_dict`.
An activation's `fuses_as` is the name by which `Sequential` fuses it, and its twin, into a Dense.
Where options decide that name, it is a function of the layer, which gives "" if none fits.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import wrap

from torchnn import functional as F
from torchnn.core.checks import is_distributed
from torchnn.core.internals import (
    buffer,
    column_parallel_hook,
    is_customized,
    parameter,
    weight_and_bias,
)
from torchnn.core.options import (
    LARGEST,
    LossOptions,
    as_integer,
    check_eps,
    check_probability,
    check_reduction,
    check_size,
    loss_options,
)
from torchnn.heads.driver import Outcome
from torchnn.norms import batch_state
from torchnn.ops.batch_norm import batch_norm_1d
from torchnn.ops.dense_cross_entropy import checked_head, head_of_logits, input_of_layer
from torchnn.ops.gelu import checked_form
from torchnn.ops.huber_error import check_delta
from torchnn.ops.softmax_cross_entropy import checked_loss

# Each is one node of a symbolic trace, as the functions of `torchnn.functional` are.
wrap("batch_norm_1d")
wrap("checked_head")
wrap("checked_loss")
wrap("head_of_logits")
wrap("input_of_layer")

Device = torch.device | str | int | None


class Dense(nn.Linear):
    """`input @ weight.T + bias`. The twin of `nn.Linear`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_size("in_features", in_features)
        check_size("out_features", out_features)
        super().__init__(in_features, out_features, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.dense(input, *weight_and_bias(self))


class ReLU(nn.ReLU):
    """`max(input, 0)`. The twin of `nn.ReLU`."""

    fuses_as = "relu"

    def forward(self, input: Tensor) -> Tensor:
        return F.relu(input, self.inplace)


class LeakyReLU(nn.LeakyReLU):
    """`input`, times `negative_slope` where it is not positive. The twin of `nn.LeakyReLU`."""

    @staticmethod
    def fuses_as(layer: nn.LeakyReLU) -> str:
        slope = layer.negative_slope
        is_usual = isinstance(slope, (float, int)) and -LARGEST <= slope <= LARGEST
        return f"leaky_relu:{float(slope)}" if is_usual else ""

    def forward(self, input: Tensor) -> Tensor:
        return F.leaky_relu(input, self.negative_slope, self.inplace)


class Sigmoid(nn.Sigmoid):
    """`1 / (1 + exp(-input))`. The twin of `nn.Sigmoid`."""

    fuses_as = "sigmoid"

    def forward(self, input: Tensor) -> Tensor:
        return F.sigmoid(input)


class Tanh(nn.Tanh):
    """The hyperbolic tangent. The twin of `nn.Tanh`."""

    fuses_as = "tanh"

    def forward(self, input: Tensor) -> Tensor:
        return F.tanh(input)


class SiLU(nn.SiLU):
    """`input * sigmoid(input)`. The twin of `nn.SiLU`."""

    fuses_as = "silu"

    def forward(self, input: Tensor) -> Tensor:
        return F.silu(input, self.inplace)


class Dropout(nn.Dropout):
    """Zeroes elements at random in training, and scales up the rest. The twin of `nn.Dropout`."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(check_probability("p", p), inplace)

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


class GELU(nn.GELU):
    """`input` times the normal distribution function of it. The twin of `nn.GELU`."""

    def __init__(self, approximate: str = "none") -> None:
        checked_form(approximate)
        super().__init__(approximate)

    @staticmethod
    def fuses_as(layer: nn.GELU) -> str:
        form = layer.approximate  # Dynamo cannot read a Function's `name`, so they are spelt out
        return "gelu" if form == "none" else "gelu_tanh" if form == "tanh" else ""

    def forward(self, input: Tensor) -> Tensor:
        return F.gelu(input, self.approximate)


class Softmax(nn.Softmax):
    """`exp(input)`, scaled to sum to 1 along `dim`. The twin of `nn.Softmax`."""

    dim: int

    def __init__(self, dim: int = -1) -> None:
        super().__init__(as_integer("dim", dim))

    def forward(self, input: Tensor) -> Tensor:
        return F.softmax(input, self.dim)


class Step(nn.Module):
    """1 where `input > 0` and else 0. Its gradient is zero."""

    def forward(self, input: Tensor) -> Tensor:
        return F.step(input)


class LayerNorm(nn.LayerNorm):
    """Gives the last dimensions mean 0 and variance 1. The twin of `nn.LayerNorm`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, *weight_and_bias(self), self.eps)


class RMSNorm(nn.RMSNorm):
    """Gives the last dimensions a mean square of 1. The twin of `nn.RMSNorm`."""

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.normalized_shape, parameter(self, "weight"), self.eps)


class BatchNorm1d(nn.BatchNorm1d):
    """Gives each channel of (N, C) or (N, C, L) mean 0 and variance 1, or in evaluation applies
    the running statistics. The twin of `nn.BatchNorm1d`.
    """

    def forward(self, input: Tensor) -> Tensor:
        state = batch_state(self)
        return batch_norm_1d(input, *weight_and_bias(self), *state, self.momentum, self.eps)


class SquaredError(nn.MSELoss):
    """`(input - target) ** 2`, reduced. The twin of `nn.MSELoss`."""

    def __init__(self, *, reduction: str = "mean") -> None:
        check_reduction(reduction)
        super().__init__(reduction=reduction)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.squared_error(input, target, reduction=self.reduction)


class AbsoluteError(nn.L1Loss):
    """`abs(input - target)`, reduced. The twin of `nn.L1Loss`."""

    def __init__(self, *, reduction: str = "mean") -> None:
        check_reduction(reduction)
        super().__init__(reduction=reduction)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.absolute_error(input, target, reduction=self.reduction)


class HuberError(nn.HuberLoss):
    """Half the squared error up to `delta`, and linear beyond. The twin of `nn.HuberLoss`."""

    def __init__(self, *, reduction: str = "mean", delta: float = 1.0) -> None:
        check_reduction(reduction)
        super().__init__(reduction, check_delta(delta))

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.huber_error(input, target, reduction=self.reduction, delta=self.delta)


class SigmoidCrossEntropy(nn.BCEWithLogitsLoss):
    """Sigmoid and binary cross-entropy in one, on logits. The twin of `nn.BCEWithLogitsLoss`."""

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        reduction: str = "mean",
        pos_weight: Tensor | None = None,
    ) -> None:
        check_reduction(reduction)
        super().__init__(weight, reduction=reduction, pos_weight=pos_weight)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        weight, pos_weight = buffer(self, "weight"), buffer(self, "pos_weight")
        return F.sigmoid_cross_entropy(
            input, target, weight, reduction=self.reduction, pos_weight=pos_weight
        )


class CategoricalCrossEntropy(nn.Module):
    """The cross-entropy of clipped *probabilities*. To train, use `SoftmaxCrossEntropy`."""

    def __init__(self, *, reduction: str = "mean", eps: float = 1e-7) -> None:
        check_reduction(reduction)
        super().__init__()
        self.reduction, self.eps = reduction, check_eps(eps)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return F.categorical_cross_entropy(input, target, reduction=self.reduction, eps=self.eps)


class _SoftmaxLoss(nn.Module):
    """The class weights and options of the two softmax losses."""

    weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float
    logit_scale: float | Tensor
    softcap: float | None
    z_loss: float

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float | Tensor = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
    ) -> None:
        loss_options(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
        nn.Module.__init__(self)
        self.register_buffer("weight", weight)
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.logit_scale = label_smoothing, logit_scale
        self.softcap, self.z_loss = softcap, z_loss

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fills in the options that older pickles lack.

        Class attributes cannot be the defaults: one would hide a `logit_scale` that is a Parameter,
        which `nn.Module` looks up last.
        """
        super().__setstate__(state)
        for name, default in ("logit_scale", 1.0), ("softcap", None), ("z_loss", 0.0):
            if not hasattr(self, name):
                setattr(self, name, default)

    def _options(self) -> LossOptions:
        return loss_options(
            self.ignore_index,
            self.reduction,
            self.label_smoothing,
            self.logit_scale,
            self.softcap,
            self.z_loss,
        )


class SoftmaxCrossEntropy(_SoftmaxLoss, nn.CrossEntropyLoss):
    """Softmax and cross-entropy in one, on logits. The twin of `nn.CrossEntropyLoss`.

    `functional.softmax_cross_entropy` describes the shapes and options.
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return checked_loss(input, target, buffer(self, "weight"), self._options())


class DenseCrossEntropy(_SoftmaxLoss):
    """An output layer, `self.linear`, and its softmax loss, without the logits between them.

    The twin of `nn.LinearCrossEntropyLoss`. The options are those of `SoftmaxCrossEntropy`.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float | Tensor = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
        )
        check_size("num_classes", num_classes)
        self.num_classes = num_classes
        self.linear = Dense(in_features, num_classes, bias, device, dtype)

    def forward(
        self, input: Tensor, target: Tensor, *, return_predictions: bool = False
    ) -> Outcome:
        linear = self.linear
        is_dense = isinstance(linear, nn.Linear)  # the class of a scripted layer has no `forward`
        if not is_dense or type(linear).forward not in (Dense.forward, nn.Linear.forward):
            return self._through_logits(input, target, return_predictions)
        if is_customized(linear):
            prepare = column_parallel_hook(linear)
            if prepare is None:
                return self._through_logits(input, target, return_predictions)
            input = prepare(linear, (input,)).full_tensor()  # type: ignore[attr-defined]
        tensors = *weight_and_bias(linear), target, buffer(self, "weight")
        return checked_head(input, *tensors, self._options(), return_predictions)

    def _through_logits(self, input: Tensor, target: Tensor, predicts: bool) -> Outcome:
        """For a layer that must be called: one with a hook, an adapter or FSDP on it."""
        options = self._options()
        logits = self.linear(input_of_layer(input, target, options))
        weight = getattr(self.linear, "weight", None)
        if is_distributed(weight) and logits.shape[-1] != len(weight):  # type: ignore[arg-type]
            raise ValueError("a sharded layer with other hooks needs use_local_output=False")
        return head_of_logits(logits, target, buffer(self, "weight"), options, predicts)
