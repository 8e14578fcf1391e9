"""The divergence of a student's distribution S from a teacher's T, from their hidden states.

S and T are the softmax of each side's logits over the temperature τ, and M = β T + (1 - β) S:

    β = 0      KL(T‖S)                        dz = g (S - T) / τ
    β = 1      KL(S‖T)                        dz = g S (log S/T - KL(S‖T)) / τ
    between    β KL(T‖M) + (1 - β) KL(S‖M)    dz = g (1 - β) S (log S/M - KL(S‖M)) / τ

dz is the gradient of the student's logits. The teacher gets none.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from torchnn.core import checks, targets
from torchnn.core.dtypes import COMPUTE_DTYPE, computable_with, widen
from torchnn.core.extension import _C
from torchnn.core.function import Function
from torchnn.core.internals import is_watched, wanted_grads
from torchnn.core.kernel import Grads, Route, always, kernel
from torchnn.core.options import LARGEST, check_positive, check_probability, check_reduction
from torchnn.core.run import run
from torchnn.core.target_weights import weigh
from torchnn.heads import driver, gradients, plan
from torchnn.heads.gradients import Layer
from torchnn.ops.dense import dense
from torchnn.ops.softmax import log_softmax
from torchnn.ops.whole_layer import WholeLayer, unrounded_dense, without_ignored_rows

# ---- The formula.


class DivergenceFormula:
    def __init__(
        self, logits: Tensor, teacher_logits: Tensor, temperature: float, beta: float
    ) -> None:
        self.temperature, self.beta = temperature, beta
        log_s, _ = log_softmax(widen(logits) / temperature, 1)
        log_t, _ = log_softmax(teacher_logits.to(log_s.dtype) / temperature, 1)
        self.s, self.t = log_s.exp(), log_t.exp()
        gap = torch.where(log_s.isinf() & log_t.isinf(), 0, log_t - log_s)
        self.log_s_ratio, self.log_t_ratio = -gap, gap  # each over the other, or over M
        if 0 < beta < 1:
            # S, T and M are taken relative to the larger of S and T, so that nothing overflows.
            gap = gap.clamp(-LARGEST, LARGEST)
            log_s = -gap.detach().clamp(min=0)
            log_t = gap + log_s
            s, t = log_s.exp(), log_t.exp()
            # This is exact for equal ends, and keeps the digits of the smaller share.
            log_m = (s + beta * (t - s) if beta < 0.5 else t + (1 - beta) * (s - t)).log()
            self.log_s_ratio, self.log_t_ratio = log_s - log_m, log_t - log_m

    def losses(self) -> Tensor:
        of_student, of_teacher = weigh(self.s, self.log_s_ratio), weigh(self.t, self.log_t_ratio)
        if self.beta in (0, 1):
            return (of_student if self.beta else of_teacher).sum(1)
        return (self.beta * of_teacher + (1 - self.beta) * of_student).sum(1)

    def slopes(self) -> Tensor:
        """The derivative of each row's loss by its logits."""
        if self.beta == 0:
            return (self.s - self.t) / self.temperature
        terms = weigh(self.s, self.log_s_ratio)
        share = 1 if self.beta == 1 else 1 - self.beta
        return share / self.temperature * (terms - self.s * terms.sum(1, keepdim=True))


# ---- From logits that are there: a chunk's, or all those of a small head.


@kernel(cpu=_C.kl_divergence, has_triton=True)
def kl_divergence(
    logits: Tensor, teacher_logits: Tensor, temperature: float, beta: float, grad: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Each row's loss. With `grad`, also the gradient of its logits, which it may overwrite."""
    formula = DivergenceFormula(logits, teacher_logits, temperature, beta)
    if grad is None:
        return formula.losses(), None
    grad, slopes = grad.unsqueeze(1), formula.slopes()
    slopes = torch.where((grad == 0) & ~slopes.isfinite(), 0, slopes)  # a masked row adds no NaN
    return formula.losses(), (grad * slopes).to(logits.dtype)


def _divisor(x: Tensor, mask: Tensor | None) -> Tensor | int:
    return x.shape[0] if mask is None else mask.sum().to(COMPUTE_DTYPE[x.dtype])


def _reduce(losses: Tensor, mask: Tensor | None, reduction: str) -> Tensor:
    return targets.reduce(without_ignored_rows(losses, mask), reduction, _divisor(losses, mask))


def _upstream(x: Tensor, grad: Tensor | None, mask: Tensor | None, reduction: str) -> Tensor:
    """The backward pass of `_reduce`. A `grad` of None is 1."""
    grad = x.new_ones((), dtype=COMPUTE_DTYPE[x.dtype]) if grad is None else grad
    grad = grad / _divisor(x, mask) if reduction == "mean" else grad
    return without_ignored_rows(grad.expand(x.shape[0]), mask)


class DivergenceFunction(Function):
    """For a head that holds all its logits."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        taught: Tensor,
        mask: Tensor | None,
        temperature: float,
        beta: float,
        reduction: str,
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logits, taught, mask)
        ctx.options, ctx.reduction = (temperature, beta), reduction
        return _reduce(kl_divergence(logits, taught, temperature, beta, None)[0], mask, reduction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        (logits, taught, mask), (temperature, beta) = ctx.saved_tensors, ctx.options
        upstream = _upstream(logits, grad, mask, ctx.reduction)
        return kl_divergence(logits.clone(), taught, temperature, beta, upstream)[1], *[None] * 5

    @staticmethod
    def jvp(ctx: Any, logits_dot: Tensor, *_: object) -> Tensor:
        logits, taught, mask = ctx.saved_tensors
        slopes = DivergenceFormula(logits, taught, *ctx.options).slopes()
        return _reduce((slopes * logits_dot).sum(1), mask, ctx.reduction)


# ---- The formula of the whole head.


class Head(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    teacher_x: Tensor
    teacher_weight: Tensor
    teacher_bias: Tensor | None
    mask: Tensor | None


def _formula(head: Head, temperature: float, beta: float) -> tuple[WholeLayer, DivergenceFormula]:
    mask = head.mask
    student = WholeLayer(*head[:3], mask)
    teacher_weight = head.teacher_weight.to(head.teacher_x.dtype)
    teacher = WholeLayer(head.teacher_x, teacher_weight, head.teacher_bias, mask)
    logits = without_ignored_rows(student.logits, mask), without_ignored_rows(teacher.logits, mask)
    return student, DivergenceFormula(*logits, temperature, beta)


# ---- In chunks.


def _in_chunks(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    mask: Tensor | None,
    grad: Tensor | None,
    temperature: float,
    beta: float,
    reduction: str,
    needs: Sequence[bool],
) -> Grads:
    upstream = _upstream(x, grad, mask, reduction)
    losses = targets.empty_loss(x, "none").zero_()
    counts = upstream != 0 if grad is not None and grad.dim() else mask
    # The teacher's logits get a chunk's budget of their own, or the products would be too short.
    chunks = plan.plan_chunks(x, weight, counts, needs[1], plan.kernel_buffers(x))
    teacher_weight = teacher_weight.to(teacher_x.dtype)
    buffer = driver.logits_buffer(teacher_x, teacher_weight, chunks)

    def of_chunk(logits: Tensor, at: driver.Rows) -> Tensor | None:
        taught = driver.logits_of(buffer, teacher_x[at], teacher_weight, teacher_bias)
        losses[at], grad_logits = kl_divergence.direct(
            logits,
            computable_with(taught, x.dtype),
            temperature,
            beta,
            upstream[at] if True in needs else None,
        )
        return grad_logits

    grads = driver.run_chunks(x, weight, bias, of_chunk, chunks, needs)
    return _reduce(losses, mask, reduction), *grads


def _empty_results(x: Tensor, weight: Tensor, *rest: Any) -> Grads:
    *_, reduction, needs = rest
    return targets.empty_loss(x, reduction), *driver.empty_grads(x, weight, needs)


@kernel(device=_in_chunks, shapes=_empty_results, is_opaque=always)
def dense_kl_divergence_pass(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    mask: Tensor | None,
    grad: Tensor | None,
    temperature: float,
    beta: float,
    reduction: str,
    needs: Sequence[bool],
) -> Grads:
    """The loss and the gradients of x, W and b. With a `grad` for each row, only the gradients."""
    head = Head(x, weight, bias, teacher_x, teacher_weight, teacher_bias, mask)
    student, formula = _formula(head, temperature, beta)
    grads: Grads = (None, None, None)
    if any(needs):
        upstream = _upstream(x, grad, mask, reduction).unsqueeze(1)
        grads = student.grads(upstream * formula.slopes(), needs)
    return _reduce(formula.losses(), mask, reduction), *grads


# ---- The Function.


class DenseKLDivergenceFunction(Function):
    """Takes rows, and a mask (N,) of booleans or None. Half precision gives a float32 loss.

    The teacher's weight is cast to the dtype of its input.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        teacher_x: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        mask: Tensor | None = None,
        temperature: float = 1.0,
        beta: float = 0.0,
        reduction: str = "mean",
    ) -> Tensor:
        head = Head(x, weight, bias, teacher_x, teacher_weight, teacher_bias, mask)
        options, needs = (temperature, beta, reduction), gradients.early_needs(ctx, x, reduction)
        loss, *grads = dense_kl_divergence_pass(*head, None, *options, needs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*head)
        ctx.options, ctx.early_grads = options, None
        if True in needs:
            ctx.early_grads = gradients.EarlyGrads(
                grads, mask if mask is None else mask.clone(), x.dtype
            )
        return cast(Tensor, loss)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        grads = gradients.take_early(ctx, grad)
        if grads is None:
            head, options, needs = Head(*ctx.saved_tensors), ctx.options, wanted_grads(ctx)[:3]
            grads = dense_kl_divergence_pass(*head, grad, *options, needs)[1:]  # type: ignore[call-arg]
        return *grads, *[None] * 7

    @staticmethod
    def jvp(
        ctx: Any, x_dot: Tensor, weight_dot: Tensor, bias_dot: Tensor | None, *_: object
    ) -> Tensor:
        head, (temperature, beta, reduction) = Head(*ctx.saved_tensors), ctx.options
        student, formula = _formula(head, temperature, beta)
        terms = formula.slopes() * student.tangent(x_dot, weight_dot, bias_dot)
        return _reduce(terms.sum(1), head.mask, reduction)


# ---- The function.


def dense_kl_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    beta: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """How far a student's softmax is from a teacher's, without the logits of either.

    `input` is (..., features) and `linear_weight` (C, features). The teacher's are alike, and may
    have other features. `beta` is 0 for KL(teacher‖student), 1 for the reverse, and in between
    gives the generalised Jensen-Shannon divergence. Only positions where `mask` is true count.
    """
    temperature, beta = check_positive("temperature", temperature), check_probability("beta", beta)
    beta = beta and max(beta, 1 / LARGEST)  # float32 must not round it to 0
    check_reduction(reduction)
    layers = input, linear_weight, linear_bias, teacher_input, teacher_weight, teacher_bias
    if checks.is_distributed(*layers, mask):
        raise TypeError("dense_kl_divergence is not available for a DTensor")
    student = _checked_layer(*layers[:3], "input", "linear_", True)
    # Autocast shares no cast of a frozen weight, so each call would save a copy of its own. The
    # teacher's is therefore cast only where it is multiplied.
    teacher = _checked_layer(*layers[3:], "teacher_input", "teacher_", False)
    batch = input.shape[:-1]
    _check_alike(student, teacher)
    mask = None if mask is None else _checked_mask(mask, input).reshape(-1)

    x = checks.as_rows(student[0])
    student, teacher = (x, *student[1:]), (checks.as_rows(teacher[0]), *teacher[1:])
    if layer := _layer_to_call(student, teacher, mask):
        weight = teacher[1] if layer is dense else teacher[1].to(teacher[0].dtype)
        taught = layer(*[t if t is None else t.detach() for t in (teacher[0], weight, teacher[2])])
        logits = layer(without_ignored_rows(x, mask), *student[1:])
        taught = without_ignored_rows(computable_with(taught, logits.dtype), mask)
        loss = run(DivergenceFunction, logits, taught, mask, temperature, beta, reduction)
    else:
        student = gradients.safe_to_recompute(*student, reduction)
        constants = map(_as_constant, (*teacher, mask))
        loss = run(DenseKLDivergenceFunction, *student, *constants, temperature, beta, reduction)
    return targets.rounded(loss.reshape(batch) if reduction == "none" else loss, x)


def _layer_to_call(student: Layer, teacher: Layer, mask: Tensor | None) -> Route | None:
    """What gives all the logits at once, where they are few or a quantized layer must be called."""
    if checks.has_own_linear(student[1]) or checks.has_own_linear(teacher[1]):
        return dense
    if not checks.are_plain(*student, *teacher):
        return None
    masked = 0 if mask is None else len(mask) - int(mask.sum())
    is_small = all(plan.is_faster_unfused(*layer[:2], masked) for layer in (student, teacher))
    return unrounded_dense if is_small else None


def _checked_layer(
    input: Tensor, weight: Tensor, bias: Tensor | None, name: str, prefix: str, casts_weight: bool
) -> Layer:
    checks.floating(name, input)
    if checks.has_own_linear(weight) and input.dim():
        return input, weight, bias
    input, weight, bias = checks.layers(
        input, weight, bias, name=name, prefix=prefix, casts_weights=casts_weight
    )
    return input, weight, bias


def _check_alike(student: Layer, teacher: Layer) -> None:
    checks.beside("teacher_input", teacher[0], student[0])
    if teacher[0].shape[:-1] != student[0].shape[:-1]:
        raise ValueError(
            f"teacher_input must have input's positions {tuple(student[0].shape[:-1])}, "
            f"got {tuple(teacher[0].shape[:-1])}"
        )
    if teacher[1].shape[0] != student[1].shape[0]:
        raise ValueError(
            f"the vocabularies must be equal, but linear_weight has {student[1].shape[0]} classes "
            f"and teacher_weight has {teacher[1].shape[0]}"
        )


def _checked_mask(mask: Tensor, input: Tensor) -> Tensor:
    """Booleans, or zeros and ones such as a tokenizer's attention mask."""
    checks.beside("mask", mask, input)
    if mask.shape != input.shape[:-1]:
        raise ValueError(f"mask must have shape {tuple(input.shape[:-1])}, got {tuple(mask.shape)}")
    if mask.dtype is not torch.bool and (
        found := targets.first_where((mask != 0) & (mask != 1), mask)
    ):
        raise ValueError(f"mask must hold only 0 and 1, got {found[1]} at index {found[0]}")
    return mask != 0


def _as_constant(tensor: Tensor | None) -> Tensor | None:
    """Out of the graph. What a teacher gave under `inference_mode` can be saved only as a copy."""
    if tensor is None:
        return None
    is_unsavable = not is_watched() and torch.is_grad_enabled() and tensor.is_inference()
    return tensor.clone() if is_unsavable else tensor.detach()
