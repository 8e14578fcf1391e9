// y = x / (1 - p) where an element is kept, and x * 0 where it is dropped. Backward is the same.
#pragma once

#include "../loops/dropout_mask.h"
#include "../loops/elementwise.h"

TORCHNN_BEGIN_KERNELS

inline Tensor dropout(Tensor x, Tensor key, double p) {
  check_dtype(x.dtype);
  const DropoutMask given(key, p);
  const Index count = x.numel();
  if (!x.is_contiguous()) x.make_contiguous();
  Tensor y = Tensor::empty(x.dtype, x.shape, x.ndim);
  with_storage(x.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_for(ceil_div(count, kLanes), kMapGrain / kLanes, [&](Index begin, Index end) {
      const DropoutMask mask = given;  // a copy, which stays in registers
      const T* from = reinterpret_cast<const T*>(x.data);
      T* to = reinterpret_cast<T*>(y.data);
      const Index stop = std::min(end * kLanes, count);
      Index i = begin * kLanes;
      for (; i + kLanes <= stop; i += kLanes)
        store_streaming(to + i, load_streaming(from + i) * mask(i));
      if (i < stop) store_few(to + i, load_few(from + i, stop - i, x.end) * mask(i), stop - i);
    });
  });
  return y;
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(dropout)
