"""What the losses on classes share: checks on their targets, and their reductions.

Scores are (N, C) or (N, C, D). Labels and losses are (N,) or (N, D), one for each *position*.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchnn.core import checks
from torchnn.core.autocast import autocast_dtype
from torchnn.core.dtypes import COMPUTE_DTYPE, computable_with
from torchnn.core.extension import _C
from torchnn.core.internals import TRACING_TENSORS, assume, is_transformed, is_watched
from torchnn.core.kernel import kernel
from torchnn.core.options import LossOptions

_USE_A_BINARY_LOSS = (
    "One column of logits calls for a binary loss: torchnn.SigmoidCrossEntropy or "
    "torch.nn.BCEWithLogitsLoss."
)

# ---- Checks.


def first_where(is_wrong: Tensor, values: Tensor) -> tuple[int, float] | None:
    """The flat index and value of the first wrong element, wherever values can be looked at.

    They cannot while a program is traced, and on a GPU looking would wait for the device.
    """
    if torch.compiler.is_compiling() or (is_watched() and not is_transformed()):
        return None
    # Under vmap, this looks at the whole batch.
    is_wrong, values = torch.func.debug_unwrap(is_wrong), torch.func.debug_unwrap(values)
    if not is_wrong.is_cpu or isinstance(is_wrong, TRACING_TENSORS) or not is_wrong.any():
        return None
    index = int(is_wrong.flatten().byte().argmax())
    return index, values.flatten()[index].item()


def check_labels(labels: Tensor, classes: int, ignore_index: int) -> int:
    """Also counts the ignored ones among plain CPU labels. For others it gives 0."""
    ignored = NotImplemented if is_watched() else _C.check_labels(labels, classes, ignore_index)
    if ignored is not NotImplemented:
        return ignored
    if labels.is_cuda:  # the kernels assert it there
        return 0
    is_stray = ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
    if found := first_where(is_stray, labels):
        raise IndexError(
            f"target {found[1]} at index {found[0]} is out of range for {classes} classes"
            + f". {_USE_A_BINARY_LOSS}" * (classes == found[1] == 1)
        )
    return 0


def check_probabilities(target: Tensor, class_dim: int) -> None:
    if target.shape[class_dim] == 1 and first_where(target == 0, target):
        raise ValueError(
            f"target holds a 0, but the softmax of one class is always 1. {_USE_A_BINARY_LOSS}"
        )
    if target.is_floating_point() or target.shape[class_dim] == 0:
        return
    if target.itemsize > 1 and not target.dtype.is_signed:  # for which torch has no `amin`
        target = target.long()
    sums = target.sum(class_dim)
    if found := first_where((sums != 1) | (target.amin(class_dim).long() < 0), sums):
        raise ValueError(
            f"target holds integers in input's shape, so must be one-hot, but is not at position "
            f"{found[0]}. Labels lack the class dimension, and probabilities are floats."
        )


def checked_target(target: Tensor, input: Tensor, scores: Sequence[int], class_dim: int) -> Tensor:
    """Probabilities of shape `scores` as they are, or labels, which lack `class_dim`, as int64."""
    labels = (*scores[:class_dim], *scores[class_dim + 1 :])
    checks.beside("target", target, input)
    # For a single row, PyTorch takes a list of one label too.
    if len(labels) == 0 and target.shape == (1,) and scores != (1,):
        target = target[0]
    shape = target.shape
    if torch.compiler.is_compiling() and len(shape) == len(labels):
        for size, wanted in zip(shape, labels):  # two masks give sizes that it cannot compare
            assume(size == wanted)
    if len(shape) == len(labels) and shape == labels:
        if scores[class_dim] == 0 and target.numel():
            raise ValueError("target holds labels, so input must have at least one class")
        if target.dtype is torch.int64:
            return target
        if target.is_floating_point():
            raise TypeError(f"target holds class labels, so must be integer, got {target.dtype}")
        return target.long()
    if len(shape) != len(scores) or shape != scores:
        raise ValueError(
            f"target must have shape {labels} for labels or {tuple(scores)} for "
            f"probabilities, got {tuple(shape)}"
        )
    return target


def scores_and_target(input: Tensor, target: Tensor, is_shard: bool = False) -> Sequence[Tensor]:
    """A user's scores, with classes on dimension 1, and their target, in the kernels' shapes."""
    rank = input.dim()
    if rank == 0:
        raise ValueError("input must have shape (C,), (N, C) or (N, C, ...), got a scalar")
    class_dim = min(1, rank - 1)
    target = checked_target(target, input, input.shape, class_dim)
    has_labels = target.dim() < rank
    if not has_labels:
        if not is_shard:  # a shard holds only some of each position's classes
            check_probabilities(target, class_dim)
        target = computable_with(target, input.dtype)
    if rank == 1:
        return input.unsqueeze(0), target.unsqueeze(0)
    return (input, target) if rank == 2 else (input.flatten(2), target.flatten(2 - has_labels))


def class_weight(
    weight: Tensor | None, input: Tensor, classes: int, has_labels: bool, options: LossOptions
) -> Tensor | None:
    """The class weights, and what a kind of target rules out."""
    if not has_labels and options.ignore_index >= 0:
        raise ValueError(
            f"ignore_index={options.ignore_index} needs class labels, not probabilities"
        )
    if weight is None:
        return None
    checks.beside("weight", weight, input)
    if weight.shape != (classes,):
        raise ValueError(
            f"weight must have shape ({classes},), one for each class, got {tuple(weight.shape)}"
        )
    if has_labels and weight.requires_grad and torch.is_grad_enabled():
        raise ValueError("weight requires grad, but gets none when target holds class labels")
    return computable_with(weight, input.dtype)


def safe_to_save(target: Tensor, has_labels: bool, options: LossOptions) -> Tensor:
    """Where PyTorch saves a copy of the target, and so lets the original change, we copy it too."""
    if has_labels:
        return target.contiguous() if target.dim() > 1 else target
    is_saved = not is_watched() and torch.is_grad_enabled()
    return target.clone() if options.label_smoothing and is_saved else target


# ---- Reductions.


def count_positions(scores: Tensor) -> int:
    return scores.shape[0] * (scores.shape[2] if scores.dim() == 3 else 1)


@kernel(cpu=_C.sum)
def total(values: Tensor) -> Tensor:
    """The sum. Torch's own changes in its last bits with the number of threads."""
    return values.sum()


def reduce(losses: Tensor, reduction: str, divisor: Tensor | int) -> Tensor:
    if reduction == "none":
        return losses
    return total(losses) / divisor if reduction == "mean" else total(losses)


def reduce_backward(grad: Tensor, reduction: str, divisor: Tensor | int) -> Tensor:
    """The gradient of each position's loss, ready to broadcast against the scores."""
    grad = grad / divisor if reduction == "mean" else grad
    return grad.unsqueeze(1) if grad.dim() else grad


def at_labels(by_class: Tensor, labels: Tensor) -> Tensor:
    """by_class[labels], except that a negative label is out of range too."""
    return by_class.index_select(0, labels.reshape(-1)).reshape(labels.shape)


def mean_divisor(
    target: Tensor, weight: Tensor | None, options: LossOptions, dtype: torch.dtype
) -> Tensor | int:
    """The summed class weights of the kept labels, or for probabilities the number of positions."""
    if target.is_floating_point():
        return count_positions(target)
    kept = target != options.ignore_index
    if weight is None:
        return kept.sum().to(dtype)
    return total(torch.where(kept, at_labels(weight.to(dtype), target * kept), 0))


def empty_loss(scores: Tensor, reduction: str) -> Tensor:
    shape = (scores.shape[0], *scores.shape[2:]) if reduction == "none" else ()
    return scores.new_empty(shape, dtype=COMPUTE_DTYPE[scores.dtype])


# What a softmax loss's forward keeps for backward. Each level includes the one before.
KEEP_NOTHING, KEEP_STATISTICS, KEEP_COPY = range(3)


def empty_statistics(logits: Tensor) -> Tensor:
    """Room for what a softmax loss's kernel keeps for backward.

    That is four arrays, of each position's max, Σ e^(z - max), Σ q and Σ q (max - z), and then the
    mean's divisor.
    """
    return logits.new_empty(4 * count_positions(logits) + 1, dtype=COMPUTE_DTYPE[logits.dtype])


def rounded(loss: Tensor, input: Tensor) -> Tensor:
    """A loss has its input's dtype, except that it stays float32 under autocast."""
    return loss if loss.dtype is input.dtype or autocast_dtype(input) else loss.to(input.dtype)


def shaped_like(loss: Tensor, input: Tensor, reduction: str) -> Tensor:
    """Undoes the reshaping of `scores_and_target`, and rounds."""
    if reduction == "none" and input.dim() != 2:
        loss = loss.reshape(input.shape[:1] + input.shape[2:] if input.dim() > 1 else ())
    return rounded(loss, input)
