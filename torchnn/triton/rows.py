"""What the kernels on rows of classes share: how they are cut into tiles, and their arithmetic.

A program takes POSITIONS positions through all their classes, CLASSES at a time: one long row, or
many short ones. Whatever has one number a position is a column. All the tensors of scores in one
call have the same strides, so one set of offsets serves them all.

A vector load must be aligned and masked as a whole, and rows of 50,257 classes are neither. Such a
row is taken in two PARTS: its aligned body, and then one small tile of what lies around that.

The loops are `while`, as the interpreter of Triton 3.6 cannot run `range` on NumPy 2.4.
"""

import triton
import triton.language as tl

VECTOR = tl.constexpr(8)  # elements: 16 bytes of half precision


@triton.jit
def place(positions, inner, row_stride, inner_stride, POSITIONS: tl.constexpr):
    """This program's positions, which of them exist, and the offsets of their first classes."""
    position = tl.program_id(0).to(tl.int64) * POSITIONS + tl.arange(0, POSITIONS)[:, None]
    return position, position < positions, offset_of(position, inner, row_stride, inner_stride)


@triton.jit
def offset_of(position, inner, row_stride, inner_stride):
    return position // inner * row_stride + position % inner * inner_stride


# fmt: off
@triton.jit
def tile(
    start, classes, class_stride, done,
    part: tl.constexpr, PARTS: tl.constexpr, CLASSES: tl.constexpr,
):
    # fmt: on
    """The tile after `done` classes of a part: offsets, classes, their mask and their count."""
    if PARTS == 1:
        klass = done + tl.arange(0, CLASSES)[None, :]
        offsets = start + klass.to(tl.int64) * class_stride
        is_class, count = klass < classes, tl.minimum(classes - done, CLASSES)
    else:
        # Dividing and multiplying shows the compiler that these are whole vectors.
        aligned = (start + VECTOR - 1) // VECTOR * VECTOR
        lead = (aligned - start).to(tl.int32)
        body = (classes - lead) // VECTOR * VECTOR
        if part == 0:
            step = done + tl.arange(0, CLASSES)[None, :]
            offsets, klass, is_class = aligned + step, lead + step, step < body
            count = tl.minimum(tl.maximum(body - done, 0), CLASSES)
        else:
            step = tl.arange(0, 2 * VECTOR)[None, :]
            klass = tl.where(step < lead, step, body + step)
            offsets, is_class, count = start + klass, klass < classes, classes - body
    return offsets, klass, is_class, count


@triton.jit
def read_labels(labels, position, exists, total_classes, ignore_index):
    """Each position's label, whether it is kept, and whether it is one of the classes."""
    label = tl.load(labels + position, exists, 0)
    kept = exists & (label != ignore_index)
    is_class = (label >= 0) & (label < total_classes)
    tl.device_assert(is_class | ~kept, "target is out of range for the number of classes")
    return label, kept, is_class


@triton.jit
def read_logits(pointers, inside, scale, softcap, SCALED: tl.constexpr, CAPPED: tl.constexpr):
    """z, which is -inf outside the tensor, and dz/dx. `scale` has the dtype to compute in."""
    z = tl.load(pointers, inside).to(scale.dtype)
    slope = scale
    if CAPPED:
        t = tanh(z * (scale / softcap))
        z = softcap * t
        slope = scale * (1 - t * t)
    elif SCALED:
        z *= scale
    return tl.where(inside, z, float("-inf")), slope


@triton.jit
def lowest(like):
    """Where a maximum starts. It stays finite, so that -inf minus it is -inf and not NaN."""
    most: tl.constexpr = 1.7976931348623157e308 if like.dtype.is_fp64() else 3.4028234663852886e38
    return tl.full(like.shape, -most, like.dtype)


@triton.jit
def normalize(peak, total, z):
    """Takes a tile into a running maximum and Σ e^(z - maximum)."""
    new_peak = tl.maximum(peak, tl.max(z, 1, keep_dims=True))
    return new_peak, total * exp(peak - new_peak) + row_sum(exp(z - new_peak))


@triton.jit
def row_sum(x):
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def weigh(weight, x):
    """weight * x, where a weight of zero also silences an infinite x."""
    return tl.where(weight == 0, 0.0, weight * x)


@triton.jit
def exp(x, RATE: tl.constexpr = 1.0):
    """e^(RATE x). In float32 it flushes denormals, and so takes fewer steps than `tl.exp`."""
    return tl.exp(RATE * x) if x.dtype.is_fp64() else tl.exp2(x * (RATE * 1.4426950408889634))


@triton.jit
def tanh(x):
    """Within about 10 ulp. Near 0, where the exponential form cancels, it is the Taylor series."""
    near: tl.constexpr = 0.05 if x.dtype.is_fp64() else 0.3
    square = x * x
    series = tl.full((), 62 / 2835, x.dtype) * square + tl.full((), -17 / 315, x.dtype)
    series = series * square + tl.full((), 2 / 15, x.dtype)
    series = series * square + tl.full((), -1 / 3, x.dtype)
    # 1 - 2 / (e^2x + 1). Squaring a reciprocal root takes fewer instructions than dividing.
    root = tl.rsqrt(0.5 * exp(x, 2.0) + 0.5)
    return tl.where(tl.abs(x) < near, x + x * square * series, 1 - root * root)
