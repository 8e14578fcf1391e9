"""Any target of a softmax loss, as a weight q on each class of each position.

q = w ((1 - smoothing) t + smoothing / C)        t is one-hot for a label
"""

import torch
from torch import Tensor

from torchnn.core import targets
from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.core.options import LossOptions


def weigh(weight: Tensor, x: Tensor) -> Tensor:
    """weight * x, where a weight of zero also silences an infinite x."""
    return weight * torch.where((weight == 0) & x.isinf(), 0, x)


class TargetWeights:
    """q is held in two parts, so that labels never become a full one-hot tensor.

    Tensors with one number a position keep their class dimension, with size 1.
    """

    dense: Tensor | None = None  # the part on every class: probabilities, or smoothing
    kept: Tensor | None = None  # which labels are not ignored; None for probabilities
    labels: Tensor  # 0 where ignored
    at_label: Tensor  # the part on each label
    t: Tensor  # the smoothed probabilities

    def __init__(
        self, logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
    ) -> None:
        dtype, classes = COMPUTE_DTYPE[logits.dtype], logits.shape[1]
        smoothing, self.reduction = options.label_smoothing, options.reduction
        w = logits.new_ones(classes, dtype=dtype) if weight is None else weight.to(dtype)
        self.w = w.reshape((1, classes, 1) if logits.dim() == 3 else (1, classes))
        if target.dim() == logits.dim():
            target = target.to(dtype)
            self.t = (1 - smoothing) * target + smoothing / max(classes, 1) if smoothing else target
            self.dense = self.t if weight is None else self.w * self.t
            self.total = self.dense.sum(1, keepdim=True)
        else:
            self.kept = (target != options.ignore_index).unsqueeze(1)
            self.labels = target.unsqueeze(1) * self.kept
            self.total = self.at_label = (1 - smoothing) * targets.at_labels(w, self.labels)
            if smoothing:
                self.dense = smoothing / max(classes, 1) * self.w
                self.total = self.at_label + self.dense.sum()
        is_mean = options.reduction == "mean"
        self.divisor = targets.mean_divisor(target, weight, options, dtype) if is_mean else 1

    def dot(self, values: Tensor) -> Tensor:
        """Σ q values, for each position."""
        dense = 0 if self.dense is None else weigh(self.dense, values).sum(1, keepdim=True)
        if self.kept is None:
            return dense  # type: ignore[return-value]
        return dense + weigh(self.at_label, values.gather(1, self.labels))

    def add_to(self, values: Tensor, sign: int) -> Tensor:
        """values ± q."""
        values = values if self.dense is None else values + sign * self.dense
        if self.kept is None:
            return values
        return values.scatter_add(1, self.labels, sign * self.at_label)

    def drop_ignored(self, values: Tensor) -> Tensor:
        """Selects rather than multiplies, so that not even NaN comes out of an ignored row."""
        return values if self.kept is None else torch.where(self.kept, values, 0)

    def reduce(self, losses: Tensor) -> Tensor:
        return targets.reduce(self.drop_ignored(losses).sum(1), self.reduction, self.divisor)

    def upstream(self, grad: Tensor) -> Tensor:
        """The backward pass of `reduce`."""
        return self.drop_ignored(targets.reduce_backward(grad, self.reduction, self.divisor))
