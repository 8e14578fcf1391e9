// y = x / (1 - p) where an element is kept, and x * 0 where it is dropped. Backward is the same.
//
// Each element's fate is a hash of the key and its index, so no mask need be stored, and any
// thread or vector width finds the same one. torchnn/ops/dropout.py has the same hash.
#include "../loops/elementwise.h"

TORCHNN_BEGIN_KERNELS

typedef std::uint32_t Counters __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t SignedCounters __attribute__((vector_size(4 * kLanes)));

class DropoutMask {
 public:
  DropoutMask(Index first_key, Index second_key, double p)
      : first_key_(first_key),
        second_key_(second_key),
        threshold_(std::int32_t(p * (1 << 30))),
        scale_(splat(p < 1 ? Real(1 / (1 - p)) : 0)) {
    for (Index lane = 0; lane < kLanes; ++lane) lanes_[lane] = lane;
  }

  // The factors of kLanes elements. `index` is a multiple of kLanes.
  TORCHNN_INLINE Vec operator()(Index index) const {
    Counters h = lanes_ + (std::uint32_t(index) + first_key_);
    h = (h ^ h >> 16) * 0x7feb352d + (second_key_ + std::uint32_t(index >> 32));
    h = (h ^ h >> 15) * 0x6c8e9cf5;
    h = (h ^ h >> 15) * 0x2c1b3c6d;
    const SignedCounters draws = SignedCounters(h >> 2);
    return __builtin_convertvector(draws >= threshold_, Ints) ? scale_ : Vec{};
  }

 private:
  std::uint32_t first_key_, second_key_;
  std::int32_t threshold_;
  Vec scale_;
  Counters lanes_;
};

// `key` holds two int64 numbers.
inline Tensor dropout(Tensor x, Tensor key, double p) {
  check_dtype(x.dtype);
  require(key.dtype == Dtype::int64 && key.ndim == 1 && key.shape[0] == 2, "bad dropout key");
  require(0 <= p && p <= 1, "p must be between 0 and 1");
  const Index count = x.numel();
  if (const auto flat = x.merged(0, x.ndim); count > 1 && (!flat || flat->stride != 1)) {
    x.make_contiguous();
  }
  Tensor y = Tensor::empty(x.dtype, x.shape, x.ndim);
  const Matrix keys = key.matrix();
  const DropoutMask given(unaligned(keys.at<Index>(0, 0)), unaligned(keys.at<Index>(0, 1)), p);
  with_storage(x.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_for(ceil_div(count, kLanes), kMapGrain / kLanes, [&](Index begin, Index end) {
      const DropoutMask mask = given;  // a copy, which stays in registers
      const T* from = reinterpret_cast<const T*>(x.data);
      T* to = reinterpret_cast<T*>(y.data);
      const Index stop = std::min(end * kLanes, count);
      Index i = begin * kLanes;
      for (; i + kLanes <= stop; i += kLanes) store(to + i, load_streaming(from + i) * mask(i));
      if (i < stop) store_few(to + i, load_few(from + i, stop - i, x.end) * mask(i), stop - i);
    });
  });
  return y;
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(dropout)
