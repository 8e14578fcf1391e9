"""Each target's log-probability and each row's entropy, for the logits z = x Wᵀ + b.

With p = softmax(z), a one-hot t, and the upstream gradients g and h of the two results:

    log_prob = Σ t log p        entropy = -Σ p log p
    dz = g (t - p) - h p (log p + entropy)

Each row has upstreams of its own, so backward computes the logits again, a chunk at a time.
Without the entropy this is the softmax loss negated, and that head computes it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchnn.core import checks, targets
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.internals import wanted_grads
from torchnn.core.kernel import Grads, always, kernel
from torchnn.core.options import LossOptions, loss_options
from torchnn.core.run import run
from torchnn.core.target_weights import weigh
from torchnn.heads import driver, plan
from torchnn.heads.gradients import safe_to_recompute
from torchnn.ops.dense import dense
from torchnn.ops.dense_cross_entropy import checked_head
from torchnn.ops.scale import scaled_layer
from torchnn.ops.softmax_cross_entropy import LossFormula
from torchnn.ops.whole_layer import WholeLayer, unrounded_dense, without_ignored_rows

# The log-probabilities and the entropies, or their gradients, or their tangents.
Pair = tuple[Tensor, Tensor]
UNREDUCED = LossOptions(reduction="none")

# ---- The formula.


class LogProbsFormula:
    def __init__(self, logits: Tensor, target: Tensor, options: LossOptions) -> None:
        self.loss = LossFormula(logits, target, None, options)
        self.p = self.loss.log_p.exp()
        self.terms = -weigh(self.p, self.loss.log_p)
        self.entropy = self.terms.sum(1, keepdim=True)

    def results(self) -> Pair:
        return 0 - self.loss.loss(), self.loss.q.reduce(self.entropy)

    def entropy_slopes(self) -> Tensor:
        return (self.terms - self.p * self.entropy) * self.loss.dz_dx

    def grad_logits(self, grad_log_probs: Tensor, grad_entropy: Tensor) -> Tensor:
        q = self.loss.q
        of_entropy = q.drop_ignored(q.upstream(grad_entropy) * self.entropy_slopes())
        return of_entropy - self.loss.grad_logits(grad_log_probs)

    def tangents(self, logits_dot: Tensor) -> Pair:
        terms = self.entropy_slopes() * self.loss.q.drop_ignored(logits_dot)
        of_entropy = self.loss.q.reduce(terms.sum(1, keepdim=True))
        return -self.loss.tangent(logits_dot, None, None), of_entropy


# ---- From logits that are there: a chunk's, or all those of a small head.


def _empty_pair(rows: Tensor, *_: object) -> Pair:
    return targets.empty_loss(rows, "none"), targets.empty_loss(rows, "none")


@kernel(cpu=_C.log_probs, has_triton=True, shapes=_empty_pair, is_opaque=always)
def log_probs_forward(logits: Tensor, target: Tensor, options: LossOptions) -> Pair:
    targets.check_labels(target, logits.shape[1], options.ignore_index)
    return LogProbsFormula(logits, target, options).results()


@kernel(
    cpu=_C.log_probs_backward,
    has_triton=True,
    shapes=lambda logits, *_: torch.empty_like(logits),
    is_opaque=always,
)
def log_probs_backward(
    logits: Tensor,
    target: Tensor,
    options: LossOptions,
    grad_log_probs: Tensor,
    grad_entropy: Tensor,
    may_overwrite: bool,
) -> Tensor:
    formula = LogProbsFormula(logits, target, options)
    return formula.grad_logits(grad_log_probs, grad_entropy).to(logits.dtype)


def _both(*grads: Tensor | None) -> Pair:
    """The two upstream gradients, with zeros for a result that was not used."""
    used = next(grad for grad in grads if grad is not None)
    first, second = (torch.zeros_like(used) if grad is None else grad for grad in grads)
    return first, second


class LogProbsFunction(Function):
    """Takes logits (N, C) and int64 labels. Half precision gives float32 results."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, options: LossOptions = UNREDUCED) -> Pair:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logits, target)
        ctx.options = options
        return tuple(log_probs_forward(logits, target, options))  # type: ignore[return-value]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        logits, target = ctx.saved_tensors
        return log_probs_backward(logits, target, ctx.options, *_both(*grads), False), None, None

    @staticmethod
    def jvp(ctx: Any, logits_dot: Tensor, *_: None) -> Pair:
        logits, target = ctx.saved_tensors
        return LogProbsFormula(logits, target, ctx.options).tangents(logits_dot)


# ---- In chunks.


def _forward_in_chunks(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions
) -> Pair:
    log_probs, entropy = (empty.zero_() for empty in _empty_pair(x))

    def of_chunk(logits: Tensor, at: driver.Rows) -> None:
        log_probs[at], entropy[at] = log_probs_forward.direct(logits, target[at], options)

    counts = target != options.ignore_index
    chunks = plan.plan_chunks(x, weight, counts, buffers=plan.kernel_buffers(x))
    driver.run_chunks(x, weight, bias, of_chunk, chunks, (False,) * 3)
    return log_probs, entropy


def _backward_in_chunks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: LossOptions,
    grad_log_probs: Tensor,
    grad_entropy: Tensor,
    needs: Sequence[bool],
) -> Grads:
    def of_chunk(logits: Tensor, at: driver.Rows) -> Tensor:
        upstream = grad_log_probs[at], grad_entropy[at]
        return log_probs_backward.direct(logits, target[at], options, *upstream, True)

    counts = (target != options.ignore_index) & ((grad_log_probs != 0) | (grad_entropy != 0))
    chunks = plan.plan_chunks(x, weight, counts, needs[1], plan.kernel_buffers(x))
    return driver.run_chunks(x, weight, bias, of_chunk, chunks, needs)


@kernel(device=_forward_in_chunks, shapes=_empty_pair, is_opaque=always)
def dense_log_probs_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: LossOptions
) -> Pair:
    layer = WholeLayer(x, weight, bias, target != options.ignore_index)
    return LogProbsFormula(layer.logits, target, options).results()


@kernel(
    device=_backward_in_chunks,
    shapes=lambda x, weight, *rest: driver.empty_grads(x, weight, rest[-1]),
    is_opaque=always,
)
def dense_log_probs_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    options: LossOptions,
    grad_log_probs: Tensor,
    grad_entropy: Tensor,
    needs: Sequence[bool],
) -> Grads:
    layer = WholeLayer(x, weight, bias, target != options.ignore_index)
    formula = LogProbsFormula(layer.logits, target, options)
    return layer.grads(formula.grad_logits(grad_log_probs, grad_entropy), needs)


class DenseLogProbsFunction(Function):
    """Returns the log-probabilities and the entropies, in float32 for half precision."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        options: LossOptions = UNREDUCED,
    ) -> Pair:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, bias, target)
        ctx.options = options
        return tuple(dense_log_probs_forward(x, weight, bias, target, options))  # type: ignore[return-value]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Grads:
        x, weight, bias, target = ctx.saved_tensors
        head, needs = (x, weight, bias, target, ctx.options), wanted_grads(ctx)[:3]
        return *dense_log_probs_backward(*head, *_both(*grads), needs), None, None

    @staticmethod
    def jvp(ctx: Any, x_dot: Tensor, weight_dot: Tensor, bias_dot: Tensor | None, *_: None) -> Pair:
        x, weight, bias, target = ctx.saved_tensors
        layer = WholeLayer(x, weight, bias, target != ctx.options.ignore_index)
        formula = LogProbsFormula(layer.logits, target, ctx.options)
        return formula.tangents(layer.tangent(x_dot, weight_dot, bias_dot))


# ---- The function.


def dense_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float | Tensor = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
) -> Any:
    """Each target's log-probability under `softmax(dense(input, linear_weight, linear_bias))`.

    `input` is (..., features), `linear_weight` (C, features), and `target` holds labels (...).
    With `return_entropy` the result is `(log_probs, entropy)`. Both are 0 at an ignored target.
    """
    options = loss_options(ignore_index, "none", 0.0, logit_scale, softcap)
    checks.floating("input", input)
    checks.real("target", target)
    if input.dim() and target.shape != input.shape[:-1]:
        raise ValueError(
            f"target must hold labels of shape {tuple(input.shape[:-1])}, got {tuple(target.shape)}"
        )
    target = target.clone()  # the caller may refill its labels before backward
    if not return_entropy:
        # Subtracting leaves an ignored position at 0, where negating would give -0.
        return 0 - checked_head(input, linear_weight, linear_bias, target, None, options, False)  # type: ignore[operator]
    if checks.is_distributed(input, linear_weight, linear_bias, target):
        raise TypeError("return_entropy is not available for a DTensor")

    if type(options.logit_scale) is not float:
        input, linear_bias, options = scaled_layer(input, linear_bias, options)
    is_called = checks.has_own_linear(linear_weight)  # such as a quantized one
    if not is_called:
        input, linear_weight, linear_bias = checks.layers(
            input, linear_weight, linear_bias, prefix="linear_"
        )
    batch, classes = input.shape[:-1], linear_weight.shape[0]
    target = targets.checked_target(target, input, (*batch, classes), len(batch))
    x, target = checks.as_rows(input), target.reshape(-1)
    layer = x, linear_weight, linear_bias
    ignored = targets.check_labels(target, classes, options.ignore_index)

    if is_called:
        x = without_ignored_rows(x, target != options.ignore_index)
        results = run(LogProbsFunction, dense(x, *layer[1:]), target, options)
    elif checks.are_plain(*layer, target) and plan.is_faster_unfused(x, linear_weight, ignored):
        results = LogProbsFunction.apply_directly(unrounded_dense(*layer), target, options)
    else:
        results = run(DenseLogProbsFunction, *safe_to_recompute(*layer, None), target, options)
    return tuple(targets.rounded(result.reshape(batch), input) for result in results)
