// Dropout's mask. Each element's fate is a hash of the key and its index, so no mask need be
// stored, and any thread or vector width finds the same one. torchnn/ops/dropout.py has the same
// hash.
#pragma once

#include <array>

#include "../simd/tile.h"

TORCHNN_BEGIN_KERNELS

typedef std::uint32_t Counters __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t SignedCounters __attribute__((vector_size(4 * kLanes)));

inline std::array<Index, 2> read_dropout_key(const View& key) {
  require(key.dtype == Dtype::int64 && key.ndim == 1 && key.shape[0] == 2,
          "a dropout key must hold two int64 numbers");
  return {unaligned(key.matrix().at<Index>(0, 0)), unaligned(key.matrix().at<Index>(0, 1))};
}

class DropoutMask {
 public:
  DropoutMask(const View& key, double p) {
    require(0 <= p && p <= 1, "p must be between 0 and 1");
    const auto [first, second] = read_dropout_key(key);
    first_key_ = first, second_key_ = second;
    threshold_ = std::int32_t(p * (1 << 30));
    scale_ = p < 1 ? Real(1 / (1 - p)) : 0;
  }

  // The factors of the kLanes elements from `index` on. All take its upper 32 bits, so across a
  // multiple of 2^32 two passes agree only if they cut the same vectors, as attention's do.
  TORCHNN_INLINE Vec operator()(Index index) const {
    Counters h = counters(Lanes{}) + (std::uint32_t(index) + first_key_);
    h = (h ^ h >> 16) * 0x7feb352d + (second_key_ + std::uint32_t(index >> 32));
    h = (h ^ h >> 15) * 0x6c8e9cf5;
    h = (h ^ h >> 15) * 0x2c1b3c6d;
    const SignedCounters draws = SignedCounters(h >> 2);
    return __builtin_convertvector(draws >= threshold_, Ints) ? splat(scale_) : Vec{};
  }

  // In place, on whole rows of a contiguous matrix of fewer than 2^32 elements.
  void apply_to_tile(const Tile values, Index first_row, Index rows, Index cols) const {
    const DropoutMask mask = *this;  // a copy, which stays in registers
    for (Index r = 0; r < rows; ++r) {
      for (Index c = 0; c < cols; c += kLanes) {
        store(values.at(r, c), load(values.at(r, c)) * mask((first_row + r) * cols + c));
      }
    }
  }

 private:
  template <std::size_t... kLane>
  TORCHNN_INLINE static Counters counters(std::index_sequence<kLane...>) {
    return Counters{kLane...};
  }

  std::uint32_t first_key_, second_key_;
  std::int32_t threshold_;
  Real scale_;
};

TORCHNN_END_KERNELS
