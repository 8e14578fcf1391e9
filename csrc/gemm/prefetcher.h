// A weight's gradient reads a strip of its column-major `left` in short runs, each in another page,
// which the processor does not prefetch. So the next strip is requested while this one multiplies.
#pragma once

#include <algorithm>

#include "../simd/tile.h"

TORCHNN_BEGIN_KERNELS

// Fetches a column-major block in `steps` parts. All at once, the requests would stall the core.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const Matrix& block, Index steps)
      : data_(block.data),
        pitch_(block.col_stride * itemsize(block.dtype)),
        bytes_(block.rows * itemsize(block.dtype)),
        cols_(block.cols),
        cols_per_step_(ceil_div(cols_, steps)) {}

  TORCHNN_INLINE void step() {
    constexpr int kCacheLine = 64, kToSecondLevel = 2;
    for (const Index stop = std::min(done_ + cols_per_step_, cols_); done_ < stop; ++done_) {
      const char* column = data_ + done_ * pitch_;
      for (Index at = 0; at < bytes_; at += kCacheLine)
        __builtin_prefetch(column + at, 0, kToSecondLevel);
      __builtin_prefetch(column + bytes_ - 1, 0, kToSecondLevel);
    }
  }

 private:
  const char* data_ = nullptr;
  Index pitch_ = 0, bytes_ = 0, cols_ = 0, cols_per_step_ = 0, done_ = 0;
};

TORCHNN_END_KERNELS
