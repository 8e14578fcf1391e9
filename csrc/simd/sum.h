// Long sums. Adding n terms one by one lets the rounding error grow with n, so kernels add short
// runs plainly and combine the runs with these.
#pragma once

#include "variant.h"

TORCHNN_BEGIN_KERNELS

// Kahan's step, for numbers or vectors: moves `recent` into `total`, and leaves in `recent` the
// part that rounding would have lost.
template <class T>
TORCHNN_INLINE void carry(T& total, T& recent) {
  const T sum = total + recent;
  recent = sum - sum == 0 ? recent - (sum - total) : T{};  // an infinite sum must not become NaN
  total = sum;
}

template <class T>
struct CompensatedSum {
  T total{}, recent{};

  TORCHNN_INLINE void add(T term) { recent += term, carry(total, recent); }
};

TORCHNN_END_KERNELS
