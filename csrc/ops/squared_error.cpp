// loss = (x - target)^2, and dloss/dx = 2 (x - target).
#include "../loops/elementwise.h"
#include "../loops/reduction.h"

TORCHNN_BEGIN_KERNELS

inline Tensor squared_error(Tensor x, Tensor target, std::string_view reduction_name) {
  const Reduction reduction = reduction_named(reduction_name);
  const auto squared_difference = [&](Vec a, Vec b) { return (a - b) * (a - b); };
  if (reduction == Reduction::none) return mapped(squared_difference, target, x);
  const double total = map_sum(squared_difference, x, target);
  return scalar_tensor(reduction == Reduction::mean ? total / x.numel() : total, x.dtype);
}

inline Tensor squared_error_backward(Tensor grad, Tensor x, Tensor target,
                                     std::string_view reduction) {
  const Real scale = Real(reduction_named(reduction) == Reduction::mean ? 2.0 / x.numel() : 2.0);
  return mapped([scale](Vec g, Vec t, Vec v) { return scale * (v - t) * g; }, grad, target, x);
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(squared_error)
TORCHNN_EXPORT(squared_error_backward)
