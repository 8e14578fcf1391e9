"""The divergence of a student from a teacher in Triton, with the algebra of the C++ kernel."""

import triton
import triton.language as tl
from torch import Tensor

from torchnn.core.dtypes import COMPUTE_DTYPE
from torchnn.triton.launch import in_one_layout, launch, require
from torchnn.triton.rows import exp, lowest, normalize, place, read_logits, row_sum, tile, weigh


@triton.jit
def _read(pointers, inside, scale):
    z, _slope = read_logits(pointers, inside, scale, scale, True, False)
    return z


@triton.jit
def _terms(log_s, log_t, teacher_share, student_share, KIND: tl.constexpr):
    """Each class's terms of KL(S‖M) and of KL(T‖M)."""
    gap = tl.where(log_t == log_s, 0.0, log_t - log_s)  # the two may share a -inf
    student, teacher = tl.zeros_like(gap), tl.zeros_like(gap)
    if KIND == "forward":
        teacher = weigh(exp(log_t), gap)
    elif KIND == "reverse":
        student = weigh(exp(log_s), -gap)
    else:
        # M is taken relative to the larger of the two, so that nothing overflows.
        log_s_ratio, log_t_ratio = tl.where(gap < 0, 0.0, -gap), tl.where(gap > 0, 0.0, gap)
        ratio = exp(-tl.abs(gap))
        s, t = tl.where(gap < 0, 1.0, ratio), tl.where(gap > 0, 1.0, ratio)
        log_m_ratio = tl.where(gap == 0, 0.0, tl.log(student_share * s + teacher_share * t))
        larger = exp(tl.where(gap > 0, log_t, log_s))
        student = weigh(larger * s, log_s_ratio - log_m_ratio)
        teacher = weigh(larger * t, log_t_ratio - log_m_ratio)
    return student, teacher


# fmt: off
@triton.jit(do_not_specialize=["positions"])
def divergence(
    losses, teacher_logits, grad,
    scale: tl.float64, teacher_share: tl.float64, student_share: tl.float64, KIND: tl.constexpr,
    logits, positions, inner, classes, row_stride, class_stride, inner_stride,
    REAL: tl.constexpr, POSITIONS: tl.constexpr, CLASSES: tl.constexpr, PARTS: tl.constexpr,
):
    # fmt: on
    """Writes `losses`. Given `grad`, it also overwrites the student's logits by their gradient."""
    scale = tl.full((), scale, REAL)
    teacher_share = tl.full((), teacher_share, REAL)
    student_share = tl.full((), student_share, REAL)
    position, exists, start = place(positions, inner, row_stride, inner_stride, POSITIONS)

    zero = tl.zeros((POSITIONS, 1), REAL)
    peak_s, total_s, peak_t, total_t = lowest(zero), zero, lowest(zero), zero
    for part in tl.static_range(PARTS):
        done = 0
        while done < (1 if part else classes):
            at, _klass, is_class, _count = tile(
                start, classes, class_stride, done, part, PARTS, CLASSES
            )
            z_s = _read(logits + at, exists & is_class, scale)
            z_t = _read(teacher_logits + at, exists & is_class, scale)
            peak_s, total_s = normalize(peak_s, total_s, z_s)
            peak_t, total_t = normalize(peak_t, total_t, z_t)
            done += CLASSES
    log_total_s, log_total_t = tl.log(total_s), tl.log(total_t)

    # The forward divergence's gradient needs no sum, so it is written in the same pass.
    SWEEPS: tl.constexpr = 1 if grad is None or KIND == "forward" else 2
    from_student, from_teacher = zero, zero
    for sweep in tl.static_range(SWEEPS):
        tl.debug_barrier()  # several warps read a small tile, and one of them overwrites it
        for part in tl.static_range(PARTS):
            done = 0
            while done < (1 if part else classes):
                at, _klass, is_class, _count = tile(
                    start, classes, class_stride, done, part, PARTS, CLASSES
                )
                inside = exists & is_class
                log_s = _read(logits + at, inside, scale) - peak_s - log_total_s
                log_t = _read(teacher_logits + at, inside, scale) - peak_t - log_total_t
                student, teacher = _terms(log_s, log_t, teacher_share, student_share, KIND)
                if sweep == 0 and KIND != "forward":
                    from_student += row_sum(student)
                if sweep == 0 and KIND != "reverse":
                    from_teacher += row_sum(teacher)
                if sweep == SWEEPS - 1 and grad is not None:
                    if KIND == "forward":
                        dz = exp(log_s) - exp(log_t)
                    else:
                        dz = student - exp(log_s) * from_student
                    upstream = tl.load(grad + position, exists, 0.0).to(REAL)
                    factor = upstream * scale * (student_share if KIND == "mixed" else 1)
                    tl.store(logits + at, weigh(factor, dz), inside)
                done += CLASSES

    if KIND == "mixed":
        from_student, from_teacher = student_share * from_student, teacher_share * from_teacher
    tl.store(losses + position, from_student + from_teacher, exists)


def kl_divergence(
    logits: Tensor, teacher_logits: Tensor, temperature: float, beta: float, grad: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    logits, teacher_logits = in_one_layout(logits, teacher_logits, allocates=False)
    require(logits.dim() == 2 and (grad is None or grad.shape == logits.shape[:1]))
    losses = logits.new_empty(len(logits), dtype=COMPUTE_DTYPE[logits.dtype])
    launch(
        divergence,
        logits,
        losses=losses,
        teacher_logits=teacher_logits,
        grad=None if grad is None else grad.contiguous(),
        scale=1 / temperature,
        teacher_share=beta,
        student_share=1 - beta,
        KIND={0.0: "forward", 1.0: "reverse"}.get(beta, "mixed"),
    )
    return losses, None if grad is None else logits
