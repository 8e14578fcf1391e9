// A vector of `Real`, on the vector extensions of GCC and Clang: arithmetic, comparisons and
// `mask ? a : b` work lane by lane, and a * b + c becomes one instruction where the target has it.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "variant.h"

TORCHNN_BEGIN_KERNELS

constexpr Index kLanes = TORCHNN_VECTOR_BYTES / sizeof(Real);
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
constexpr Real kLowest = std::numeric_limits<Real>::lowest();

using Int = std::conditional_t<kIsDouble, std::int64_t, std::int32_t>;
typedef Real Vec __attribute__((vector_size(TORCHNN_VECTOR_BYTES)));
typedef Int Ints __attribute__((vector_size(TORCHNN_VECTOR_BYTES)));
typedef std::make_unsigned_t<Int> Bits __attribute__((vector_size(TORCHNN_VECTOR_BYTES)));
typedef Real UnalignedVec __attribute__((vector_size(TORCHNN_VECTOR_BYTES), aligned(1)));
using Lanes = std::make_index_sequence<kLanes>;

constexpr Index padded(Index count) { return (count + kLanes - 1) & -kLanes; }

TORCHNN_INLINE Vec splat(Real x) { return x - Vec{}; }
TORCHNN_INLINE Vec load(const Real* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
TORCHNN_INLINE void store(Real* to, Vec v) { *reinterpret_cast<UnalignedVec*>(to) = v; }

// The larger of the two, or `b` if either is NaN.
TORCHNN_INLINE Vec max(Vec a, Vec b) {
  // GCC compiles the portable form to a compare and a blend when `a` is a constant.
#if defined(__x86_64__) && TORCHNN_VECTOR_BYTES == 64
  return kIsDouble ? Vec(_mm512_maskz_max_pd(0xff, __m512d(a), __m512d(b)))
                   : Vec(_mm512_maskz_max_ps(0xffff, __m512(a), __m512(b)));
#elif defined(__x86_64__) && TORCHNN_VECTOR_BYTES == 32
  return kIsDouble ? Vec(_mm256_max_pd(__m256d(a), __m256d(b)))
                   : Vec(_mm256_max_ps(__m256(a), __m256(b)));
#else
  return a > b ? a : b;
#endif
}

TORCHNN_INLINE Vec sqrt(Vec v) {
  // A loop over the lanes would stay scalar, as std::sqrt must set errno.
#if defined(__x86_64__) && TORCHNN_VECTOR_BYTES == 64
  return kIsDouble ? Vec(_mm512_maskz_sqrt_pd(0xff, __m512d(v)))
                   : Vec(_mm512_maskz_sqrt_ps(0xffff, __m512(v)));
#elif defined(__x86_64__) && TORCHNN_VECTOR_BYTES == 32
  return kIsDouble ? Vec(_mm256_sqrt_pd(__m256d(v))) : Vec(_mm256_sqrt_ps(__m256(v)));
#elif defined(__x86_64__)
  return kIsDouble ? Vec(_mm_sqrt_pd(__m128d(v))) : Vec(_mm_sqrt_ps(__m128(v)));
#elif defined(__aarch64__)
  return kIsDouble ? Vec(vsqrtq_f64(float64x2_t(v))) : Vec(vsqrtq_f32(float32x4_t(v)));
#else
  for (Index i = 0; i < kLanes; ++i) v[i] = std::sqrt(v[i]);
  return v;
#endif
}

constexpr std::make_unsigned_t<Int> kSignBit = std::numeric_limits<Int>::min();
TORCHNN_INLINE Vec minus_abs(Vec v) { return Vec(Bits(v) | kSignBit); }

// weight * x, but exactly 0 for a weight of 0, even if x is infinite or NaN.
TORCHNN_INLINE Vec weigh(Vec weight, Vec x) { return weight == 0 ? Vec{} : weight * x; }

template <std::size_t... kLane>
TORCHNN_INLINE Vec lane_numbers(std::index_sequence<kLane...>) {
  return Vec{Real(kLane)...};
}
TORCHNN_INLINE Ints first_lanes(Index count) { return lane_numbers(Lanes{}) < Real(count); }

// Lane i of the result is lane Pick::lane(i) of a and b laid end to end.
template <class Pick, std::size_t... kLane>
TORCHNN_INLINE Vec shuffle(Vec a, Vec b, std::index_sequence<kLane...>) {
  return TORCHNN_SHUFFLE(Ints, a, b, Pick::lane(kLane)...);
}

template <int kFirst>
struct EveryOther {
  static constexpr int lane(int i) { return 2 * i + kFirst; }
};

template <std::size_t... kLane>
TORCHNN_INLINE Vec look_up(const Real* table, Ints index, std::index_sequence<kLane...>) {
  return Vec{table[index[kLane]]...};
}

// kLanes 64-bit integers. With 32-bit lanes they are split into low and high halves; with 64-bit
// lanes `low` holds them whole.
struct WideInts {
  Ints low, high;

  TORCHNN_INLINE static WideInts at(const Index* from) {
    Vec a, b;
    std::memcpy(&a, from, sizeof a);
    if (kIsDouble) return {Ints(a), Ints{}};
    std::memcpy(&b, from + kLanes / 2, sizeof b);
    return {Ints(shuffle<EveryOther<0>>(a, b, Lanes{})),
            Ints(shuffle<EveryOther<1>>(a, b, Lanes{}))};
  }
  TORCHNN_INLINE Ints equals(Index value) const {
    return (low == Int(value)) & (high == Int(kIsDouble ? 0 : value >> 32));
  }
  // In [0, limit), for a limit that fits a lane.
  TORCHNN_INLINE Ints is_below(Index limit) const {
    return (high == 0) & (low >= 0) & (low < Int(limit));
  }
};

// ---- Across the lanes of one vector. The result is repeated in every lane.

template <int kDistance>
struct Partner {
  static constexpr int lane(int i) { return i ^ kDistance; }
};

// Lane i gets the sum of the lanes whose number equals i modulo `kApart`.
template <int kApart = 1, int kDistance = kLanes / 2>
TORCHNN_INLINE Vec sum_lanes(Vec v) {
  if constexpr (kDistance >= kApart) {
    v = sum_lanes<kApart, kDistance / 2>(v + shuffle<Partner<kDistance>>(v, v, Lanes{}));
  }
  return v;
}

TORCHNN_INLINE bool any_lane(Ints flags) { return sum_lanes(flags ? splat(1) : Vec{})[0] != 0; }

template <int kDistance = kLanes / 2>
TORCHNN_INLINE Vec max_lanes(Vec v) {
  v = max(v, shuffle<Partner<kDistance>>(v, v, Lanes{}));
  if constexpr (kDistance > 1) v = max_lanes<kDistance / 2>(v);
  return v;
}

// ---- Transposition of kLanes vectors: first within each 16 bytes, where shuffles are cheapest,
// then of those 16-byte cells.

constexpr int kCell = 16 / sizeof(Real);

template <int kHalf>
struct Interleave {
  static constexpr int lane(int i) {
    return i / kCell * kCell + kHalf * kCell / 2 + i % kCell / 2 + i % 2 * kLanes;
  }
};

template <int kDistance, int kHalf>
struct Exchange {
  static constexpr int lane(int i) {
    return (i & kDistance ? kLanes + i - kDistance : i) + kHalf * kDistance;
  }
};

template <int kDistance = 1>
TORCHNN_INLINE void transpose(Vec (&rows)[kLanes]) {
  constexpr bool kInCell = kDistance < kCell;
  constexpr int kApart = kInCell ? kCell / 2 / kDistance : kDistance;
  using Low = std::conditional_t<kInCell, Interleave<0>, Exchange<kApart, 0>>;
  using High = std::conditional_t<kInCell, Interleave<1>, Exchange<kApart, 1>>;
  TORCHNN_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & kApart) continue;
    const Vec a = rows[i], b = rows[i + kApart];
    rows[i] = shuffle<Low>(a, b, Lanes{});
    rows[i + kApart] = shuffle<High>(a, b, Lanes{});
  }
  if constexpr (2 * kDistance < kLanes) transpose<2 * kDistance>(rows);
}

// x86 processors take up to a hundred cycles to produce a denormal, so a kernel may choose to flush
// them to zero. `keep` leaves the mode as the caller set it.
enum class Denormals { keep, flush };

// Sets the mode for this thread while it lives.
struct DenormalScope {
#ifdef __x86_64__
  const unsigned saved;
  explicit DenormalScope(Denormals denormals) : saved(_mm_getcsr()) {
    if (denormals == Denormals::flush) _mm_setcsr(saved | _MM_FLUSH_ZERO_ON);
  }
  ~DenormalScope() { _mm_setcsr(saved); }
#else
  explicit DenormalScope(Denormals) {}
#endif
};

TORCHNN_END_KERNELS
