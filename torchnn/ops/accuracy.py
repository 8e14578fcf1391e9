"""Accuracy. It is a count, and has no gradient."""

import torch
from torch import Tensor

from torchnn.core import checks, targets
from torchnn.core.options import as_integer


def accuracy(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, multi_label: bool = False
) -> Tensor:
    """The share of kept positions whose highest score is at the label; NaN if none is kept.

    `input` holds logits or probabilities and `target` labels or one-hot rows, shaped as for
    `softmax_cross_entropy`. One column holds binary logits, and its target 0 or 1. The result is a
    float32 scalar.

    With `multi_label`, every score is a binary logit and a position of its own, as for
    `sigmoid_cross_entropy`. Shapes cannot tell that: a batch may have one label in each row.
    """
    ignore_index = as_integer("ignore_index", ignore_index)
    checks.floating("input", input)
    scores = input.detach()
    if multi_label:
        checks.beside("target", target, input)
        checks.same_shape(input, target)
        scores, target = scores.reshape(-1, 1), target.reshape(-1, 1)
    class_dim = min(1, scores.dim() - 1)
    if scores.dim() and scores.shape[class_dim] == 1:
        checks.beside("target", target, input)
        target = target.squeeze(class_dim) if target.shape == scores.shape else target
        if target.is_floating_point():
            if found := targets.first_where(target.frac() != 0, target):
                raise ValueError(f"target must hold 0 or 1, got {found[1]} at index {found[0]}")
            target = target.round().long()
        is_one = scores > 0
        scores = torch.cat([~is_one, is_one], class_dim).to(scores.dtype)
    scores, labels = targets.scores_and_target(scores, target)
    if scores.shape[1] == 0:
        raise ValueError(f"input must have at least one class, got shape {tuple(input.shape)}")
    if labels.dim() == scores.dim():
        labels = labels.max(1).indices
    targets.check_labels(labels, scores.shape[1], ignore_index)
    kept = labels != ignore_index
    # Tensor.max finds the same index as argmax, and several times as fast across positions.
    is_right = (scores.max(1).indices == labels) & kept
    return is_right.sum().float() / kept.sum()
