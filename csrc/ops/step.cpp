// y = 1 where x > 0, and 0 elsewhere.
#include "../loops/elementwise.h"

TORCHNN_BEGIN_KERNELS

inline Tensor step(Tensor x) {
  return mapped([&](Vec v) { return v > 0 ? splat(1) : Vec{}; }, x);
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(step)
