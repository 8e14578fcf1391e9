// loss = (x - target)^2, and dloss/dx = 2 (x - target).
#pragma once

#include "../loops/elementwise_loss.h"

TORCHNN_BEGIN_KERNELS

inline Tensor squared_error(Tensor x, Tensor target, std::string_view reduction) {
  return elementwise_loss([&](Vec v, Vec t) { return (v - t) * (v - t); }, reduction, x, target);
}

inline Tensor squared_error_backward(Tensor grad, Tensor x, Tensor target,
                                     std::string_view reduction) {
  const auto slope = [&](Vec v, Vec t) { return 2 * (v - t); };
  return elementwise_loss_backward(slope, reduction, grad, x, target);
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(squared_error)
TORCHNN_EXPORT(squared_error_backward)
