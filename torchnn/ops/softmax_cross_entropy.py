"""The softmax loss of logits z, (N, C) or (N, C, D). With p = softmax(z) and a one-hot t:

    loss = -Σ t log p
    dz   = g (p - t)            what the model predicts, less what it should

With every option, the target comes down to a weight q on each class of each position:

    q    = w ((1 - smoothing) t + smoothing / C)
    loss = -Σ q log p + z_loss logsumexp(z)²
    dz   = g ((Σ q + 2 z_loss logsumexp(z)) p - q)
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from torchnn.core import checks, targets
from torchnn.core.dtypes import COMPUTE_DTYPE, widen
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.internals import TRACING_TENSORS, is_checkpointing, is_watched, retains_graph
from torchnn.core.kernel import Grads, Route, add, always, kernel
from torchnn.core.options import DEFAULT_OPTIONS, LossOptions, loss_options
from torchnn.core.run import run
from torchnn.core.target_weights import TargetWeights, weigh
from torchnn.core.targets import KEEP_COPY, KEEP_NOTHING, KEEP_STATISTICS
from torchnn.heads.class_shard import ClassShard
from torchnn.ops.scale import scaled
from torchnn.ops.softmax import log_softmax

# ---- The formulas.


class LossFormula:
    def __init__(
        self, logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
    ) -> None:
        self.options, self.q = options, TargetWeights(logits, target, weight, options)
        z = self.q.drop_ignored(widen(logits))
        z = z if options.logit_scale == 1 else options.logit_scale * z
        self.dz_dx: Tensor | float = options.logit_scale
        if options.softcap:
            tanh = torch.tanh(z / options.softcap)
            z = options.softcap * tanh
            self.dz_dx = options.logit_scale * (1 - tanh * tanh)
        self.log_p, self.logsumexp = log_softmax(z, 1)

    def loss(self) -> Tensor:
        losses = -self.q.dot(self.log_p)
        if self.options.z_loss:
            losses = losses + self.options.z_loss * self.logsumexp.square()
        return self.q.reduce(losses)

    def slopes(self) -> Tensor:
        """The derivative of each position's loss by its logits."""
        total = self.q.total
        if self.options.z_loss:
            total = total + 2 * self.options.z_loss * self.logsumexp
        return self.q.add_to(total * self.log_p.exp(), -1) * self.dz_dx

    def grad_logits(self, grad: Tensor) -> Tensor:
        return self.q.drop_ignored(self.q.upstream(grad) * self.slopes())

    def grad_target(self, grad: Tensor) -> Tensor:
        return -self.q.upstream(grad) * (1 - self.options.label_smoothing) * self.q.w * self.log_p

    def grad_weight(self, grad: Tensor) -> Tensor:
        terms = -self.q.upstream(grad) * weigh(self.q.t, self.log_p)
        return terms.sum((0, 2) if terms.dim() == 3 else 0)

    def tangent(self, logits: Tensor, target: Tensor | None, weight: Tensor | None) -> Tensor:
        """The loss's tangent, from those of its inputs."""
        terms = self.slopes() * self.q.drop_ignored(logits)
        if self.q.kept is None and target is not None:
            q = (1 - self.options.label_smoothing) * self.q.w * target
            if weight is not None:
                q = q + weight.reshape(self.q.w.shape) * self.q.t
            terms = terms - weigh(q, self.log_p)
        return self.q.reduce(terms.sum(1, keepdim=True))


# ---- The kernels. `shard` is the first class and the total, if the logits hold only some classes.

# The loss, the statistics, and the copy of the logits.
Results = tuple[Tensor, Tensor | None, Tensor | None]


def _empty_results(
    logits: Tensor, target: Tensor, weight: object, options: LossOptions, keep: int, _: object
) -> Results:
    loss = targets.empty_loss(logits, options.reduction)
    statistics = targets.empty_statistics(logits) if keep else None
    return loss, statistics, torch.empty_like(logits) if keep == KEEP_COPY else None


def _forward_in_torch(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    keep: int,
    _: object,
) -> Results:
    """On a device with no kernel of ours, torch's softmax saves most of the formula's passes."""
    if not options.has_no_extras():
        return NotImplemented
    q = TargetWeights(logits, target, weight, options)
    log_p = logits.log_softmax(1, COMPUTE_DTYPE[logits.dtype])
    # log p has the same softmax as the logits, so it serves as their copy.
    copy = None if keep < KEEP_COPY else log_p if log_p.dtype is logits.dtype else logits.clone()
    return q.reduce(-q.dot(log_p)), targets.empty_statistics(logits), copy


def _backward_in_torch(
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    *_: object,
) -> Tensor:
    if not options.has_no_extras():
        return NotImplemented
    q = TargetWeights(logits, target, weight, options)
    upstream = q.upstream(grad)
    result = logits.softmax(1, COMPUTE_DTYPE[logits.dtype])
    if q.dense is None:
        result.mul_(upstream * q.total)
    else:
        result.mul_(q.total).sub_(q.dense).mul_(upstream)
    if q.kept is not None:
        result.scatter_add_(1, q.labels, -upstream * q.at_label).masked_fill_(~q.kept, 0)
    return result.to(logits.dtype)


@kernel(
    cpu=_C.softmax_cross_entropy,
    device=_forward_in_torch,
    has_triton=True,
    shapes=_empty_results,
    is_opaque=always,
)
def softmax_cross_entropy_forward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    keep: int,
    shard: Sequence[int] | None,
) -> Results:
    """The formula keeps no statistics: its backward computes them again."""
    if target.dim() < logits.dim():
        targets.check_labels(target, logits.shape[1], options.ignore_index)
    copy = logits.clone() if keep == KEEP_COPY else None
    return LossFormula(logits, target, weight, options).loss(), None, copy


@kernel(
    cpu=_C.softmax_cross_entropy_backward,
    device=_backward_in_torch,
    has_triton=True,
    shapes=lambda grad, logits, *_: torch.empty_like(logits),
    is_opaque=always,
)
def softmax_cross_entropy_backward(
    grad: Tensor,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    statistics: Tensor,
    may_overwrite: bool,
    shard: Sequence[int] | None,
) -> Tensor:
    """The gradient of the logits, in their own memory if `may_overwrite` and the route can."""
    return LossFormula(logits, target, weight, options).grad_logits(grad).to(logits.dtype)


@kernel(cpu=_C.softmax_cross_entropy_with_gradient, has_triton=True)
def softmax_cross_entropy_with_gradient(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient for an upstream of 1."""
    formula = LossFormula(logits, target, weight, options)
    loss = formula.loss()
    return loss, formula.grad_logits(torch.ones_like(loss))


@kernel(cpu=_C.scale_gradient, has_triton=True)
def scale_gradient(gradient: Tensor, grad: Tensor, may_overwrite: bool) -> Tensor:
    """An ignored row's gradient is zero, and stays so even if its upstream is NaN."""
    return torch.where(gradient == 0, 0, gradient * targets.reduce_backward(grad, "sum", 1))


def loss_of_shard(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    options: LossOptions,
    keep: int,
    shard: ClassShard,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As the forward kernel, with every rank's classes taken into account."""
    shard.check(logits, target, weight)
    shard.begin(target, options)
    losses, statistics, copy = softmax_cross_entropy_forward.direct(
        logits, target, weight, options.with_reduction("none"), keep or KEEP_STATISTICS, shard.place
    )
    assert statistics is not None
    return shard.merge(statistics, losses.shape, target, weight, options), statistics, copy


# ---- The Function.


class SoftmaxCrossEntropyFunction(Function):
    """The target is int64 labels, or probabilities in the logits' shape. Half precision gives a
    float32 loss. With a `ClassShard`, the logits are one rank's classes.

    As in PyTorch, the logits may be changed or freed after the loss, so backward must not read
    them. Forward writes a *stand-in* during its own pass over them: where it can, their finished
    gradient for an upstream of 1, and otherwise a copy. A second derivative treats the stand-in as
    the logits themselves, so whatever gradient arrives for it is theirs.
    """

    returns_intermediates = True

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        options: LossOptions = DEFAULT_OPTIONS,
        shard: ClassShard | None = None,
    ) -> tuple[Tensor, ...]:
        needs, args = ctx.needs_input_grad, (logits, target, weight, options)
        compute: Route = softmax_cross_entropy_forward if shard is None else loss_of_shard
        if True not in needs:
            return compute(*args, KEEP_NOTHING, shard)[:1]
        ctx.set_materialize_grads(False)
        ctx.options, ctx.shard = options, shard

        # In half precision the gradient would be rounded twice, or underflow before the loss scale
        # arrives. With our extra options, the logits could not be recovered from it.
        is_usual = shard is None and True not in needs[1:] and options.has_no_extras()
        if is_usual and logits.itemsize > 2 and not (is_watched() or is_checkpointing()):
            results = softmax_cross_entropy_with_gradient.native(*args)
            if results is not NotImplemented:
                ctx.save_for_backward(results[1], target, weight, None)
                ctx.saved_as = "gradient"
                return results

        if torch.compiler.is_compiling() or type(logits) in TRACING_TENSORS:
            loss, statistics, _ = compute(*args, KEEP_STATISTICS, shard)
            ctx.save_for_backward(logits, target, weight, statistics)
            ctx.saved_as = "logits"  # a compiled graph decides for itself what to keep
            return (loss,)

        loss, statistics, copy = compute(*args, KEEP_COPY, shard)
        ctx.save_for_backward(copy, target, weight, statistics)
        ctx.saved_as = "copy"
        return loss, copy

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_stand_in: Tensor | None = None) -> Grads:
        if grad is None:
            return grad_stand_in, None, None, None, None
        saved, target, weight, statistics = ctx.saved_tensors
        if ctx.saved_as == "gradient" and grad_stand_in is None and not is_grad_enabled():
            return scale_gradient(saved.detach(), grad, not retains_graph()), None, None, None, None
        needs, options = ctx.needs_input_grad, ctx.options
        grad_logits = grad_target = grad_weight = None
        if True in needs[1:]:
            formula = LossFormula(saved, target, weight, options)
            grad_target = formula.grad_target(grad) if needs[1] else None
            grad_weight = formula.grad_weight(grad) if any(needs[2:]) else None
        if needs[0]:
            of_loss = _grad_logits(ctx, grad, saved, target, weight, statistics)
            grad_logits = add(of_loss, grad_stand_in)
        return grad_logits, grad_target, grad_weight, None, None

    @staticmethod
    def jvp(
        ctx: Any, logits_dot: Tensor, target_dot: Tensor, weight_dot: Tensor | None = None, *_: None
    ) -> tuple[Tensor, ...]:
        logits, target, weight = ctx.saved_tensors[:3]
        formula = LossFormula(logits, target, weight, ctx.options)
        tangent = formula.tangent(logits_dot, target_dot, weight_dot)
        return (tangent, logits_dot) if ctx.saved_as == "copy" else (tangent,)


def _grad_logits(
    ctx: Any,
    grad: Tensor,
    saved: Tensor,
    target: Tensor,
    weight: Tensor | None,
    statistics: Tensor | None,
) -> Tensor:
    options, shard = ctx.options, ctx.shard
    if ctx.saved_as == "gradient":
        saved = _recovered_logits(saved, target, weight, options)
    if statistics is None:
        return LossFormula(saved, target, weight, options).grad_logits(grad).to(saved.dtype)
    backward: Route = softmax_cross_entropy_backward
    if shard is not None:
        shard.check(grad, saved)
        backward = softmax_cross_entropy_backward.direct
    # The copy is ours, so its memory can hold the result unless another pass may read it.
    is_last_use = not (is_grad_enabled() or is_watched() or retains_graph())
    may_overwrite = is_last_use and ctx.saved_as == "copy"
    logits = saved.detach() if may_overwrite else saved
    statistics = statistics.contiguous()  # saved-tensor hooks need not keep strides
    place = shard and shard.place
    return backward(grad, logits, target, weight, options, statistics, may_overwrite, place)


def _recovered_logits(
    gradient: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
) -> Tensor:
    """Logits with the softmax that gave this gradient, standing in the graph where it does."""
    with torch.no_grad():
        q = TargetWeights(gradient, target, weight, options)
        p = q.add_to(gradient * q.divisor, 1) / q.total
        # Where Σ q is 0, neither the gradient nor its derivatives depend on the logits.
        logits = torch.where(q.total == 0, 1, p).clamp(torch.finfo(p.dtype).tiny, 1).log()
    return logits + (gradient - gradient.detach())


# ---- The function.


def softmax_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """The cross-entropy of `softmax(input)`, as `torch.nn.functional.cross_entropy` gives it.

    `input` holds logits (C,), (N, C) or (N, C, ...). `target` holds integer labels in that shape
    without C, or probabilities in that very shape. `weight` (C,) weighs the classes.

    The logits are multiplied by `logit_scale`, and then with `softcap=c` become `c * tanh(z / c)`.
    `logit_scale` may be a tensor of one element, which then gets its gradient.
    `z_loss` adds that multiple of `logsumexp(z) ** 2` to each kept position's loss.
    """
    options = loss_options(ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss)
    return checked_loss(input, target, weight, options)


def _is_deferred(input: Tensor, target: Tensor) -> bool:
    """Whether these are labels, and logits from `convert` that PyTorch's function would fuse."""
    if not isinstance(input, checks.Deferred) or input.dim() < 2:
        return False
    shape = input.shape[:1] + input.shape[2:]
    return type(target) is Tensor and target.dtype is torch.int64 and target.shape == shape


def checked_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, options: LossOptions
) -> Tensor:
    """The same, for options that have been checked."""
    if type(options.logit_scale) is not float:
        checks.floating("input", input)
        options, scale = options.split_scale()
        return targets.rounded(checked_loss(scaled(input, scale), target, weight, options), input)
    if weight is None and checks.are_rows_and_labels(input, target):
        loss = SoftmaxCrossEntropyFunction.apply_directly(input, target, None, options)
        return loss if input.itemsize > 2 else targets.rounded(loss, input)
    checks.floating("input", input)
    if _is_deferred(input, target) and weight is None and options.has_no_extras():
        index, reduction, smoothing = options[:3]
        return torch.nn.functional.cross_entropy(
            input, target, ignore_index=index, reduction=reduction, label_smoothing=smoothing
        )
    if checks.is_distributed(input, target, weight):
        from torchnn.heads import sharding

        return sharding.softmax_cross_entropy(partial(_loss, options), input, target, weight)
    return _loss(options, input, target, weight)


def _loss(
    options: LossOptions,
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    shard: ClassShard | None = None,
) -> Tensor:
    logits, target = targets.scores_and_target(input, target, shard is not None)
    has_labels = target.dim() < logits.dim()
    classes = logits.shape[1] if shard is None else shard.total_classes
    weight = targets.class_weight(weight, input, classes, has_labels, options)
    target = targets.safe_to_save(target, has_labels, options)
    loss = run(SoftmaxCrossEntropyFunction, logits, target, weight, options, shard)
    return targets.shaped_like(loss, input, options.reduction)
