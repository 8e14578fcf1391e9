// The sum of all elements, with the same bits for any number of threads. Tensor.sum's differ.
#include "../loops/elementwise.h"

TORCHNN_BEGIN_KERNELS

inline Tensor sum_elements(Tensor x) {
  return scalar_tensor(map_sum([&](Vec v) { return v; }, x), kRealDtype);
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT_AS(sum, sum_elements)
