"""The softmax loss of x Wᵀ + b, for x (N, features), without ever holding all the logits.

    dz = g (softmax(z) - t)        dx = dz W        dW = dzᵀ x        db = the sum of dz's rows

A row's dz needs only that row's logits, so each chunk of rows goes forward and backward by itself.
A mean or a sum has one upstream number g, which can be multiplied in afterwards. Its gradients are
then computed *early*, in the forward pass, and that saves computing the logits twice.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from torchnn.core import checks, targets
from torchnn.core.checks import as_rows
from torchnn.core.dtypes import COMPUTE_DTYPE, computable_with
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.internals import is_watched, wanted_grads
from torchnn.core.kernel import Grads, Route, always, kernel
from torchnn.core.options import DEFAULT_OPTIONS, LossOptions, loss_options
from torchnn.core.run import run
from torchnn.core.targets import KEEP_NOTHING, KEEP_STATISTICS
from torchnn.heads import driver, gradients, plan
from torchnn.heads.class_shard import ClassShard
from torchnn.heads.driver import Outcome
from torchnn.ops.dense import dense
from torchnn.ops.scale import scaled_layer
from torchnn.ops.softmax_cross_entropy import (
    LossFormula,
    SoftmaxCrossEntropyFunction,
    checked_loss,
    loss_of_shard,
    softmax_cross_entropy_backward,
    softmax_cross_entropy_forward,
)
from torchnn.ops.whole_layer import WholeLayer, unrounded_dense, without_ignored_rows

# The loss, the predictions, and the gradients of x, W and b.
Results = Sequence[Any]


class Head(NamedTuple):
    x: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    target: Tensor
    weight: Tensor | None


def _kept(x: Tensor, target: Tensor, options: LossOptions) -> Tensor | None:
    """Which labels are not ignored, or None for probabilities."""
    return None if target.ndim == x.ndim else target != options.ignore_index


def _predict(
    logits: Tensor, target: Tensor, options: LossOptions, shard: ClassShard | None = None
) -> Tensor:
    """The likeliest class of each row, and `ignore_index` for an ignored one."""
    if logits.shape[-1] == 0:
        raise ValueError("return_predictions needs at least one class, got 0")
    choose = torch.argmin if options.logit_scale < 0 else torch.argmax
    best = choose(logits, -1) if shard is None else shard.best_class(logits, choose)
    if target.ndim == logits.ndim:
        return best
    return best.masked_fill(target == options.ignore_index, options.ignore_index)


# ---- The formula, which holds the logits whole.


def _formula(head: Head, options: LossOptions) -> tuple[WholeLayer, LossFormula]:
    layer = WholeLayer(*head[:3], _kept(head.x, head.target, options))
    return layer, LossFormula(layer.logits, head.target, head.weight, options)


# ---- In chunks.


def _in_chunks(
    x: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    grad: Tensor | None,
    options: LossOptions,
    predicts: bool,
    needs: Sequence[bool],
    shard: ClassShard | None = None,
) -> Results:
    rows, wide, has_labels = len(x), COMPUTE_DTYPE[x.dtype], target.ndim == 1
    divisor: Tensor | int = 1
    if options.reduction == "mean":
        divisor = targets.mean_divisor(target, weight, options, wide) if has_labels else rows
    upstream = ((x.new_ones((), dtype=wide) if grad is None else grad) / divisor).expand(rows)
    losses, unreduced = x.new_zeros(rows, dtype=wide), options.with_reduction("none")
    predictions = x.new_full((rows,), options.ignore_index, dtype=torch.int64) if predicts else None
    forward: Route = softmax_cross_entropy_forward.direct if shard is None else loss_of_shard
    keep = KEEP_STATISTICS if True in needs else KEEP_NOTHING

    def loss_of_chunk(logits: Tensor, at: driver.Rows) -> Tensor | None:
        chunk = logits, target[at] if has_labels else computable_with(target[at], wide), weight
        if predictions is not None:
            predictions[at] = _predict(logits, chunk[1], options, shard)
        losses[at], statistics, _ = forward(*chunk, unreduced, keep, shard)
        if not keep:
            return None
        place = shard.place if shard else None
        return softmax_cross_entropy_backward.direct(
            upstream[at], *chunk, unreduced, statistics, True, place
        )

    mask = _kept(x, target, options)
    if grad is not None and grad.dim():  # rows with no upstream add nothing to the gradients
        mask = grad != 0 if mask is None else mask & (grad != 0)
    chunks = plan.plan_chunks(x, linear_weight, mask, needs[1], target.ndim, shard)
    grads = driver.run_chunks(x, linear_weight, linear_bias, loss_of_chunk, chunks, needs)
    return targets.reduce(losses, options.reduction, divisor), predictions, *grads


def _empty_results(
    x: Tensor,
    linear_weight: Tensor,
    bias: object,
    target: object,
    weight: object,
    grad: object,
    options: LossOptions,
    predicts: bool,
    needs: Sequence[bool],
) -> Results:
    predictions = x.new_empty(x.shape[0], dtype=torch.int64) if predicts else None
    grads = driver.empty_grads(x, linear_weight, needs)
    return targets.empty_loss(x, options.reduction), predictions, *grads


@kernel(device=_in_chunks, shapes=_empty_results, is_opaque=always)
def dense_cross_entropy_pass(
    x: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    grad: Tensor | None,
    options: LossOptions,
    predicts: bool,
    needs: Sequence[bool],
) -> Results:
    """A `grad` of None is an upstream of 1. With one for each row, only the gradients count."""
    layer, formula = _formula(Head(x, linear_weight, linear_bias, target, weight), options)
    loss = formula.loss()
    grads: Grads = (None, None, None)
    if any(needs):
        upstream = torch.ones_like(loss) if grad is None else grad
        grads = layer.grads(formula.grad_logits(upstream), needs)
    return loss, _predict(layer.logits, target, options) if predicts else None, *grads


def _run_pass(
    head: Head,
    grad: Tensor | None,
    options: LossOptions,
    predicts: bool,
    needs: Sequence[bool],
    shard: ClassShard | None,
) -> Results:
    if shard is None:
        return dense_cross_entropy_pass(*head, grad, options, predicts, needs)
    shard.check(*head, grad)
    shard.begin(head.target, options, (predicts, needs[0]), head.x)
    results = _in_chunks(*head, grad, options, predicts, needs, shard=shard)
    if needs[0]:
        dist.all_reduce(results[2], group=shard.group)
    return results


# ---- The Function.


class DenseCrossEntropyFunction(Function):
    """Returns the loss (float32 for half precision) and, if `predicts`, each row's best class."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        linear_weight: Tensor,
        linear_bias: Tensor | None,
        target: Tensor,
        weight: Tensor | None = None,
        options: LossOptions = DEFAULT_OPTIONS,
        predicts: bool = False,
        shard: ClassShard | None = None,
    ) -> Outcome:
        head = Head(x, linear_weight, linear_bias, target, weight)
        needs = gradients.early_needs(ctx, x, options.reduction)
        loss, predictions, *grads = _run_pass(head, None, options, predicts, needs, shard)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*head)
        ctx.options, ctx.predicts, ctx.shard, ctx.early_grads = options, predicts, shard, None
        if True in needs:
            ctx.early_grads = gradients.EarlyGrads(grads, _kept(x, target, options), x.dtype)
        return (loss, predictions) if predicts else loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: None) -> Grads:
        needs, grads = (*wanted_grads(ctx), False), gradients.take_early(ctx, grad)
        if grads is not None and not any(needs[3:]):
            # Unpacking would check for changes in place, which cannot harm finished gradients.
            return *grads, None, None, None, None, None
        head = Head(*ctx.saved_tensors)
        if grads is None:
            grads = _run_pass(head, grad, ctx.options, False, needs[:3], ctx.shard)[2:]

        grad_target = grad_weight = None
        if needs[3] or needs[4]:
            formula = _formula(head, ctx.options)[1]
            grad_target = formula.grad_target(grad) if needs[3] else None
            grad_weight = formula.grad_weight(grad) if needs[4] else None
        return *grads, grad_target, grad_weight, None, None, None

    @staticmethod
    def jvp(
        ctx: Any,
        x_dot: Tensor,
        linear_weight_dot: Tensor,
        linear_bias_dot: Tensor | None,
        target_dot: Tensor | None,
        weight_dot: Tensor | None = None,
        *_: None,
    ) -> Tensor | tuple[Tensor, None]:
        layer, formula = _formula(Head(*ctx.saved_tensors), ctx.options)
        logits_dot = layer.tangent(x_dot, linear_weight_dot, linear_bias_dot)
        tangent = formula.tangent(logits_dot, target_dot, weight_dot)
        return (tangent, None) if ctx.predicts else tangent


# ---- The function.


def dense_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    return_predictions: bool = False,
) -> Any:
    """`softmax_cross_entropy` of `dense(input, linear_weight, linear_bias)`, without the logits.

    `input` is (..., features) and `linear_weight` (C, features). `target` holds labels (...) or
    probabilities (..., C). With `return_predictions` the result is `(loss, predicted_class)`.
    """
    options = loss_options(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    tensors = input, linear_weight, linear_bias, target, weight
    return checked_head(*tensors, options, return_predictions)


def checked_head(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    predicts: bool,
) -> Outcome:
    """The same, for options that have been checked."""
    if type(options.logit_scale) is not float:
        input, linear_bias, options = scaled_layer(input, linear_bias, options)
    head, predicts = (input, linear_weight, linear_bias, target, weight), bool(predicts)
    is_usual = weight is None and checks.are_layers(input, linear_weight, linear_bias)
    if is_usual and _C.are_rows_and_labels(input, target):
        return _head_of_rows(*head, options, predicts, None, True)
    if checks.is_distributed(*head):
        from torchnn.heads import sharding

        checks.floating("input", input)
        checks.floating("linear_weight", linear_weight)
        return sharding.dense_cross_entropy(partial(_head, options, predicts), *head)
    if checks.has_own_linear(linear_weight):  # such as a quantized one
        logits = dense(input_of_layer(input, target, options), linear_weight, linear_bias)
        return head_of_logits(logits, target, weight, options, predicts)
    return _head(options, predicts, *head)


# ---- Before and after a layer that must be called, and so gives all its logits at once.


def input_of_layer(input: Tensor, target: Tensor, options: LossOptions) -> Tensor:
    """The input, with zeros in the ignored rows."""
    checks.floating("input", input)
    checks.beside("target", target, input)
    is_one_label = input.dim() == 1 and target.shape == (1,)
    if target.is_floating_point() or not (is_one_label or target.shape == input.shape[:-1]):
        return input
    return without_ignored_rows(input, target.long() != options.ignore_index)


def head_of_logits(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions, predicts: bool
) -> Outcome:
    """For logits (..., C)."""
    target = targets.checked_target(target, logits, logits.shape, logits.dim() - 1)
    class_dim = min(1, logits.dim() - 1)
    by_class = target.movedim(-1, class_dim) if target.dim() == logits.dim() else target
    loss = checked_loss(logits.movedim(-1, class_dim), by_class, weight, options)
    return (loss, _predict(logits, target, options)) if predicts else loss


# ---- For a plain layer.


def _head(
    options: LossOptions,
    predicts: bool,
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    shard: ClassShard | None = None,
) -> Outcome:
    input, *layer = checks.layers(input, linear_weight, linear_bias, prefix="linear_")
    batch, classes = input.shape[:-1], linear_weight.shape[0]
    target = targets.checked_target(target, input, (*batch, classes), len(batch))
    has_labels = target.dim() == len(batch)
    classes = classes if shard is None else shard.total_classes
    weight = targets.class_weight(weight, input, classes, has_labels, options)
    if not has_labels and shard is None:
        targets.check_probabilities(target, len(batch))
    target = targets.safe_to_save(target, has_labels, options)
    target = target.reshape(-1) if has_labels else as_rows(target)

    head = as_rows(input), layer[0], layer[1], target, weight
    is_plain = shard is None and not is_watched() and _C.are_readable(*head)
    if has_labels and shard is None and not is_plain:
        targets.check_labels(target, classes, options.ignore_index)
    result = _head_of_rows(*head, options, predicts, shard, is_plain)
    loss = result[0] if isinstance(result, tuple) else result
    loss = loss.reshape(batch) if options.reduction == "none" else loss
    return (loss, result[1].reshape(batch)) if predicts else loss


def _head_of_rows(
    x: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    predicts: bool,
    shard: ClassShard | None,
    is_plain: bool,
) -> Outcome:
    """For checked arguments. With `is_plain` they are CPU tensors that nothing is watching."""
    has_labels, classes = target.ndim == 1, linear_weight.shape[0]
    ignored = is_plain and has_labels and _C.check_labels(target, classes, options.ignore_index)
    if is_plain and not predicts and plan.is_faster_unfused(x, linear_weight, ignored):
        logits = unrounded_dense(x, linear_weight, linear_bias)
        target = target if has_labels else computable_with(target, x.dtype)
        loss = SoftmaxCrossEntropyFunction.apply_directly(logits, target, weight, options)
        return loss if x.itemsize > 2 else targets.rounded(loss, x)

    layer = gradients.safe_to_recompute(
        x, linear_weight, linear_bias, options.reduction, target, weight
    )
    result = run(DenseCrossEntropyFunction, *layer, target, weight, options, predicts, shard)
    return (targets.rounded(result[0], x), result[1]) if predicts else targets.rounded(result, x)
