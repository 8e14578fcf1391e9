// With d = x - target, and c = d clamped to [-delta, delta]: loss = c (d - c / 2), and dloss/dx =
// c.
#pragma once

#include "../loops/elementwise_loss.h"

TORCHNN_BEGIN_KERNELS

// NaN passes through.
TORCHNN_INLINE Vec clamp_within(Real bound, Vec v) {
  return -max(splat(-bound), -max(splat(-bound), v));
}

inline Tensor huber_error(Tensor x, Tensor target, std::string_view reduction, double delta) {
  const auto term = [bound = Real(delta)](Vec v, Vec t) {
    const Vec d = v - t, c = clamp_within(bound, d);
    return c * (d - Real(0.5) * c);
  };
  return elementwise_loss(term, reduction, x, target);
}

inline Tensor huber_error_backward(Tensor grad, Tensor x, Tensor target, std::string_view reduction,
                                   double delta) {
  const auto slope = [bound = Real(delta)](Vec v, Vec t) { return clamp_within(bound, v - t); };
  return elementwise_loss_backward(slope, reduction, grad, x, target);
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(huber_error)
TORCHNN_EXPORT(huber_error_backward)
