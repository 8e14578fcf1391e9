"""The softmax loss in Triton, with the algebra of the C++ kernel:

    q = w ((1 - smoothing) t + smoothing / C),   q_sum = sum of q,   shortfall = sum of q (max - z)
    loss = shortfall + q_sum ln(sum) + z_loss lse^2,   dloss/dz = (q_sum + 2 z_loss lse) p - q

A program works on tiles of POSITIONS x CLASSES: one long row at a time, or many short ones. Each
tensor of scores comes with three strides: of its rows, its classes, and the positions in a row.
"""

import triton
import triton.language as tl


@triton.jit
def _offsets(position, klass, inner, row_stride, class_stride, inner_stride):
    start = position // inner * row_stride + position % inner * inner_stride
    return start[:, None] + klass.to(tl.int64)[None, :] * class_stride


@triton.jit
def _weigh(weight, x):
    """weight * x, where a weight of zero also silences an infinite x."""
    return tl.where(weight == 0, 0.0, weight * x)


@triton.jit
def _tanh(x):
    # Through e^y - 1. Near 0, dividing by log(e^y) cancels the rounding of e^y.
    y = -2 * tl.abs(x)
    e = tl.exp(y)
    expm1 = tl.where(e == 1, y, tl.where(y > -1, (e - 1) * y / tl.log(e), e - 1))
    return tl.where(x < 0, expm1, -expm1) / (expm1 + 2)


@triton.jit
def _logits(pointers, inside, scale, softcap, SCALED: tl.constexpr, CAPPED: tl.constexpr):
    """z, which is -inf outside the tensor, and dz/dx."""
    z = tl.load(pointers, inside, 0.0).to(scale.dtype)
    slope = scale
    if SCALED:
        z *= scale
    if CAPPED:
        tanh = _tanh(z / softcap)
        z = softcap * tanh
        slope = scale * (1 - tanh * tanh)
    return tl.where(inside, z, float("-inf")), slope


@triton.jit
def _labels(labels, weight, position, exists, total_classes, ignore_index, REAL: tl.constexpr):
    """Each position's label, whether it is kept, and its class weight: NaN for a stray label."""
    label = tl.load(labels + position, exists, 0)
    kept = exists & (label != ignore_index)
    is_class = (label >= 0) & (label < total_classes)
    tl.device_assert(is_class | ~kept, "target is out of range for the number of classes")
    w = tl.full(position.shape, 1, REAL)
    if weight is not None:
        w = tl.load(weight + label, kept & is_class, 0.0).to(REAL)
    return label, kept, tl.where(kept, tl.where(is_class, w, float("nan")), 0.0)


@triton.jit
def _spread_weights(probabilities, weight, klass, is_class, inside, smoothing, total_classes):
    """The part of q that is not on a label."""
    q = smoothing / total_classes
    if probabilities is not None:
        q += (1 - smoothing) * tl.load(probabilities, inside, 0.0).to(smoothing.dtype)
    if weight is not None:
        q *= tl.load(weight + klass, is_class, 0.0).to(smoothing.dtype)[None, :]
    return tl.where(inside, q, 0.0)


# fmt: off
@triton.jit(do_not_specialize=["positions"])
def loss_forward(
    results, statistics, copy, copy_row, copy_class, copy_inner,
    logits, labels, probabilities, weight,
    positions, inner, classes, first_class, total_classes, ignore_index,
    x_row, x_class, x_inner, t_row, t_class, t_inner,
    smoothing: tl.float64, scale: tl.float64, softcap: tl.float64, z_loss: tl.float64,
    REAL: tl.constexpr, SMOOTHED: tl.constexpr, SCALED: tl.constexpr, CAPPED: tl.constexpr,
    POSITIONS: tl.constexpr, CLASSES: tl.constexpr,
):
    # fmt: on
    """Writes two arrays to `results`: each position's loss, and its share of the mean's divisor."""
    smoothing, scale = tl.full((), smoothing, REAL), tl.full((), scale, REAL)
    softcap, z_loss = tl.full((), softcap, REAL), tl.full((), z_loss, REAL)
    position = tl.program_id(0).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)
    exists = position < positions
    kept, share = exists, tl.full((POSITIONS,), 1, REAL)
    if labels is not None:
        label, kept, share = _labels(
            labels, weight, position, exists, total_classes, ignore_index, REAL
        )

    # The maximum stays finite, so that -inf minus it is -inf and not NaN.
    lowest: tl.constexpr = -1.7976931348623157e308 if REAL.is_fp64() else -3.4028234663852886e38
    peak = tl.full((POSITIONS,), lowest, REAL)
    total = tl.zeros((POSITIONS,), REAL)
    q_sum = tl.zeros((POSITIONS,), REAL)
    shortfall = tl.zeros((POSITIONS,), REAL)
    start = 0
    while start < classes:  # the interpreter of Triton 3.6 cannot run `range` on NumPy 2.4
        klass = start + tl.arange(0, CLASSES)
        inside = kept[:, None] & (klass < classes)[None, :]
        x = logits + _offsets(position, klass, inner, x_row, x_class, x_inner)
        z, _slope = _logits(x, inside, scale, softcap, SCALED, CAPPED)
        if copy is not None:
            to = copy + _offsets(position, klass, inner, copy_row, copy_class, copy_inner)
            tl.store(to, tl.load(x, inside, 0.0), exists[:, None] & (klass < classes)[None, :])
        new_peak = tl.maximum(peak, tl.max(z, 1))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(z - new_peak[:, None]), 1)
        if SMOOTHED or probabilities is not None:
            t = probabilities
            if probabilities is not None:
                t += _offsets(position, klass, inner, t_row, t_class, t_inner)
            q = _spread_weights(
                t, weight, first_class + klass, klass < classes, inside, smoothing, total_classes
            )
            shortfall += _weigh(q_sum, new_peak - peak)
            shortfall += tl.sum(_weigh(q, new_peak[:, None] - z), 1)
            q_sum += tl.sum(q, 1)
        peak = new_peak
        start += CLASSES

    if labels is not None:
        local = label - first_class
        is_here = kept & (local >= 0) & (local < classes)
        x_label = logits + position // inner * x_row + position % inner * x_inner + local * x_class
        z_label, _label_slope = _logits(x_label, is_here, scale, softcap, SCALED, CAPPED)
        q_label = tl.where(is_here | (share != share), (1 - smoothing) * share, 0.0)
        shortfall += _weigh(q_label, peak - z_label)
        q_sum += q_label

    log_total = tl.log(total)
    lse = peak + log_total
    loss = shortfall + q_sum * log_total + _weigh(z_loss, lse * lse)
    tl.store(results + position, tl.where(kept, loss, 0.0), exists)
    tl.store(results + positions + position, share, exists)
    if statistics is not None:
        at = statistics + position
        tl.store(at, peak, exists)
        tl.store(at + positions, total, exists)
        tl.store(at + positions + positions, q_sum, exists)
        tl.store(at + positions + positions + positions, shortfall, exists)


# fmt: off
@triton.jit(do_not_specialize=["positions"])
def loss_backward(
    grad_logits, grad, statistics, g_row, g_inner, out_row, out_class, out_inner,
    logits, labels, probabilities, weight,
    positions, inner, classes, first_class, total_classes, ignore_index,
    x_row, x_class, x_inner, t_row, t_class, t_inner,
    smoothing: tl.float64, scale: tl.float64, softcap: tl.float64, z_loss: tl.float64,
    REAL: tl.constexpr, SMOOTHED: tl.constexpr, SCALED: tl.constexpr, CAPPED: tl.constexpr,
    POSITIONS: tl.constexpr, CLASSES: tl.constexpr,
):
    # fmt: on
    """One tile a program. Each reads its logits before it writes, so `grad_logits` may be they."""
    smoothing, scale = tl.full((), smoothing, REAL), tl.full((), scale, REAL)
    softcap, z_loss = tl.full((), softcap, REAL), tl.full((), z_loss, REAL)
    tiles_in_row = tl.cdiv(classes, CLASSES)
    position = (tl.program_id(0) // tiles_in_row).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)
    klass = tl.program_id(0) % tiles_in_row * CLASSES + tl.arange(0, CLASSES)
    exists = position < positions
    kept = exists
    if labels is not None:
        label, kept, share = _labels(
            labels, weight, position, exists, total_classes, ignore_index, REAL
        )

    at = statistics + position
    peak = tl.load(at, kept, 0.0)
    total = tl.load(at + positions, kept, 1.0)
    q_sum = tl.load(at + positions + positions, kept, 0.0)
    q_sum += _weigh(2 * z_loss, peak + tl.log(total))
    divisor = tl.load(statistics + positions + positions + positions + positions)
    upstream = tl.load(grad + position // inner * g_row + position % inner * g_inner, kept, 0.0)

    inside = kept[:, None] & (klass < classes)[None, :]
    x = logits + _offsets(position, klass, inner, x_row, x_class, x_inner)
    z, slope = _logits(x, inside, scale, softcap, SCALED, CAPPED)
    dz = (q_sum / total)[:, None] * tl.exp(z - peak[:, None])
    if SMOOTHED or probabilities is not None:
        t = probabilities
        if probabilities is not None:
            t += _offsets(position, klass, inner, t_row, t_class, t_inner)
        dz -= _spread_weights(
            t, weight, first_class + klass, klass < classes, inside, smoothing, total_classes
        )
    if labels is not None:
        is_label = (label - first_class).to(tl.int32)[:, None] == klass[None, :]
        dz -= tl.where(is_label, ((1 - smoothing) * share)[:, None], 0.0)
    dz *= (upstream.to(REAL) / divisor)[:, None]
    if SCALED or CAPPED:
        dz *= slope
    tl.store(
        grad_logits + _offsets(position, klass, inner, out_row, out_class, out_inner),
        tl.where(kept[:, None], dz, 0.0),
        exists[:, None] & (klass < classes)[None, :],
    )
