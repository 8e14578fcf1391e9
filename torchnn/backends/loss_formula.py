"""The softmax loss and its derivatives in plain torch ops.

Shapes: logits are (N, C) or (N, C, D), labels and losses (N,) or (N, D). Every kind of target comes
down to a weight q on each class of each position. With p the softmax of the logits z:

    q        = w ((1 - smoothing) t + smoothing / C)        t one-hot for a label
    loss     = -sum(q log p) + z_loss logsumexp(z)^2
    dloss/dz = (sum(q) + 2 z_loss logsumexp(z)) p - q
"""

import torch
from torch import Tensor

from torchnn.dtypes import widen
from torchnn.options import LossOptions


def count_positions(scores: Tensor) -> int:
    return scores.shape[0] * (scores.shape[2] if scores.dim() == 3 else 1)


def reduce(losses: Tensor, reduction: str, divisor: Tensor | int) -> Tensor:
    if reduction == "none":
        return losses
    return losses.sum() / divisor if reduction == "mean" else losses.sum()


def spread(grad: Tensor, reduction: str, divisor: Tensor | int) -> Tensor:
    """The backward pass of `reduce`. Its result broadcasts against the losses."""
    return grad / divisor if reduction == "mean" else grad


def spread_over_classes(grad: Tensor, reduction: str, divisor: Tensor | int) -> Tensor:
    """The gradient of each position's loss, ready to broadcast against the scores."""
    grad = spread(grad, reduction, divisor)
    return grad.unsqueeze(1) if grad.dim() else grad


def mean_divisor(
    target: Tensor, weight: Tensor | None, options: LossOptions, dtype: torch.dtype
) -> Tensor | int:
    """The summed class weights of the kept labels, or for probabilities the number of positions."""
    if target.is_floating_point():
        return count_positions(target)
    kept = target != options.ignore_index
    if weight is None:
        return kept.sum().to(dtype)
    return torch.where(kept, _at_labels(weight.to(dtype), target * kept), 0).sum()


def subtract_max(z: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """z - max and max. Softmax ignores the shift, and after it no exponential overflows."""
    peak = z.detach().amax(dim, keepdim=True) if z.shape[dim] else z.sum(dim, keepdim=True)
    return z - peak, peak


def _at_labels(values: Tensor, labels: Tensor) -> Tensor:
    """values[labels], except that a negative label is out of range too."""
    return values.index_select(0, labels.reshape(-1)).reshape(labels.shape)


def _weigh(weight: Tensor, x: Tensor) -> Tensor:
    """weight * x, where a weight of zero also silences an infinite x."""
    return weight * torch.where((weight == 0) & x.isinf(), 0, x)


class LossFormula:
    def __init__(
        self, logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
    ) -> None:
        self.options = options
        x = widen(logits)
        classes = x.shape[1]
        by_class = (classes, 1) if x.dim() == 3 else (classes,)
        w = x.new_ones(classes) if weight is None else weight.to(x.dtype)

        self.kept = None
        if target.dim() == x.dim():
            target = t = target.to(x.dtype)
        else:
            self.kept = (target != options.ignore_index).unsqueeze(1)
            numbers = torch.arange(classes, device=x.device)
            labels = target.unsqueeze(1) * self.kept
            if classes or labels.numel():
                labels = _at_labels(numbers, labels)  # the same labels, checked
            t = (labels == numbers.reshape(by_class)).to(x.dtype)
            x = self.drop_ignored(x)
        self.divisor = mean_divisor(target, weight, options, x.dtype)

        smoothing = options.label_smoothing
        self.t = (1 - smoothing) * t + smoothing / max(classes, 1) if smoothing else t
        self.w = w.reshape(by_class)
        self.q = self.t if weight is None else self.w * self.t

        z = x if options.logit_scale == 1 else options.logit_scale * x
        self.dz_dx: Tensor | float = options.logit_scale
        if options.softcap:
            tanh = torch.tanh(z / options.softcap)
            z = options.softcap * tanh
            self.dz_dx = options.logit_scale * (1 - tanh * tanh)

        shifted, peak = subtract_max(z, 1)
        log_sum = shifted.exp().sum(1, keepdim=True).log()
        self.log_p = shifted - log_sum
        self.logsumexp = peak + log_sum

    def drop_ignored(self, values: Tensor) -> Tensor:
        """Selects rather than multiplies, so that not even NaN comes out of an ignored row."""
        return values if self.kept is None else torch.where(self.kept, values, 0)

    def reduce(self, terms: Tensor) -> Tensor:
        """The loss, or its tangent, from terms for each class or each position."""
        return reduce(self.drop_ignored(terms).sum(1), self.options.reduction, self.divisor)

    def upstream(self, grad: Tensor) -> Tensor:
        return spread_over_classes(grad, self.options.reduction, self.divisor)

    def loss(self) -> Tensor:
        losses = -_weigh(self.q, self.log_p).sum(1, keepdim=True)
        if self.options.z_loss:
            losses = losses + self.options.z_loss * self.logsumexp.square()
        return self.reduce(losses)

    def logit_slopes(self) -> Tensor:
        mass = self.q.sum(1, keepdim=True)
        if self.options.z_loss:
            mass = mass + 2 * self.options.z_loss * self.logsumexp
        return (mass * self.log_p.exp() - self.q) * self.dz_dx

    def grad_logits(self, grad: Tensor) -> Tensor:
        return self.drop_ignored(self.drop_ignored(self.upstream(grad)) * self.logit_slopes())

    def grad_target(self, grad: Tensor) -> Tensor:
        return -self.upstream(grad) * (1 - self.options.label_smoothing) * self.w * self.log_p

    def grad_weight(self, grad: Tensor) -> Tensor:
        terms = -self.upstream(grad) * _weigh(self.t, self.log_p)
        return terms.sum((0, 2) if terms.dim() == 3 else 0)

    def tangent(self, logits: Tensor, target: Tensor | None, weight: Tensor | None) -> Tensor:
        """The loss's tangent, from those of its inputs."""
        terms = self.logit_slopes() * self.drop_ignored(logits)
        if self.kept is None and target is not None:
            q = (1 - self.options.label_smoothing) * self.w * target
            if weight is not None:
                q = q + weight.reshape(self.w.shape) * self.t
            terms = terms - _weigh(q, self.log_p)
        return self.reduce(terms)
