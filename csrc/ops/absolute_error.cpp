// With d = x - target, loss = |d|, and dloss/dx is the sign of d.
#pragma once

#include "../loops/elementwise_loss.h"

TORCHNN_BEGIN_KERNELS

inline Tensor absolute_error(Tensor x, Tensor target, std::string_view reduction) {
  return elementwise_loss([&](Vec v, Vec t) { return -minus_abs(v - t); }, reduction, x, target);
}

inline Tensor absolute_error_backward(Tensor grad, Tensor difference, std::string_view reduction) {
  const auto sign = [&](Vec d) { return d > 0 ? splat(1) : d < 0 ? splat(-1) : Vec{}; };
  return elementwise_loss_backward(sign, reduction, grad, difference);
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(absolute_error)
TORCHNN_EXPORT(absolute_error_backward)
