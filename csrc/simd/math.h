// Elementary functions of vectors, each over the range that the kernels need.
#pragma once

#include <limits>

#include "vec.h"

TORCHNN_BEGIN_KERNELS

constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1;
constexpr int kExponentBias = std::numeric_limits<Real>::max_exponent - 1;
// ln 2 in two parts, the first so short that its product with an exponent is exact.
constexpr Real kLn2High = kIsDouble ? 0x1.62e42fee00000p-1 : 0x1.63p-1;
constexpr Real kLn2Low = kIsDouble ? 0x1.a39ef35793c76p-33 : -0x1.bd0106p-13;
// As a float, ln 2 happens to be off by only 2e-9, so with a fused multiply-add one part will do.
constexpr bool kRoughLn2 = !kIsDouble && TORCHNN_VECTOR_BYTES > 16;

template <std::size_t kTerms>
TORCHNN_INLINE Vec polynomial(Vec x, const double (&highest_first)[kTerms]) {
  Vec y = splat(Real(highest_first[0]));
  TORCHNN_UNROLL
  for (std::size_t i = 1; i < kTerms; ++i) y = y * x + Real(highest_first[i]);
  return y;
}

// 2^kShift e^x = power * (1 + r * slope), with power = 2^(n + kShift), x = n ln 2 + r and |r| <=
// (ln 2) / 2.
struct Exponential {
  Vec power, r, slope;

  TORCHNN_INLINE Vec value() const { return power * (r * slope + 1); }
};

template <int kShift = 0, bool kPrecise = false>
TORCHNN_INLINE Exponential split_exp(Vec x) {
  constexpr int kBias = kExponentBias + kShift;
  // At this bound n is -kBias, which makes the power exactly 0. NaN passes through.
  x = max(splat(Real(-kBias * 0.6931471805599453)), x);
  // Adding this rounds to an integer and leaves the biased exponent in the low bits.
  constexpr Real kRounder = Real(3LL << (kMantissaBits - 1)) + kBias;
  const Vec rounded = x * Real(1.4426950408889634) + kRounder;
  const Vec n = rounded - kRounder;
  const Vec r =
      kRoughLn2 && !kPrecise ? x - n * Real(0.6931471805599453) : x - n * kLn2High - n * kLn2Low;
  // Float: a minimax fit, relative error 3e-9. Double: the Taylor series, 4e-18.
  const Vec slope = kIsDouble ? polynomial(r, {1 / 6227020800., 1 / 479001600., 1 / 39916800.,
                                               1 / 3628800., 1 / 362880., 1 / 40320., 1 / 5040.,
                                               1 / 720., 1 / 120., 1 / 24., 1 / 6., 1 / 2., 1.})
                              : polynomial(r, {0.00138144669, 0.00836878051, 0.0416683942,
                                               0.166665201, 0.499999934, 1.});
  return {Vec(Bits(rounded) << kMantissaBits), r, slope};
}

// e^x for x <= 0, within 1 + |x| / 20 ulp; 0 where the result would be denormal.
TORCHNN_INLINE Vec exp(Vec x) { return split_exp(x).value(); }

// kExpScale e^x for x <= 0. The scale keeps every e^x that can be represented, denormals included,
// in the normal range, where it has all its digits and is fast. The caller divides it out last.
constexpr int kExpShift = kIsDouble ? 64 : 32;
constexpr Real kExpScale = kIsDouble ? 0x1p64 : 0x1p32;
// With `kPrecise` the error stays near 1 ulp for large |x| too, for one more instruction.
template <bool kPrecise = false>
TORCHNN_INLINE Vec scaled_exp(Vec x) {
  return split_exp<kExpShift, kPrecise>(x).value();
}

// tanh x for any x, within about 3 ulp. Going through e^y - 1 keeps the digits of a small x.
TORCHNN_INLINE Vec fast_tanh(Vec x) {
  const Exponential e = split_exp(2 * minus_abs(x));
  const Vec expm1 = e.power * (e.r * e.slope) + (e.power - 1);
  const Vec magnitude = expm1 / (expm1 + 2);
  return Vec((Bits(magnitude) & ~kSignBit) | (Bits(x) & kSignBit));
}

// ln x for finite normal x > 0, within about 2 ulp; -inf at 0, and NaN at NaN.
TORCHNN_INLINE Vec log(Vec x) {
  // x = 2^n m with m in [sqrt(1/2), sqrt(2)), and ln m = 2 atanh(s) for s = (m - 1) / (m + 1).
  const Ints exponent = Ints(Bits(x) - Bits(splat(Real(0.7071067811865476)))) >> kMantissaBits;
  const Vec m = Vec(Bits(x) - (Bits(exponent) << kMantissaBits));
  const Vec n = __builtin_convertvector(exponent, Vec);
  const Vec s = (m - 1) / (m + 1), s2 = s * s;
  const Vec tail = kIsDouble ? polynomial(s2, {2 / 21., 2 / 19., 2 / 17., 2 / 15., 2 / 13., 2 / 11.,
                                               2 / 9., 2 / 7., 2 / 5., 2 / 3.})
                             : polynomial(s2, {2 / 9., 2 / 7., 2 / 5., 2 / 3.});
  const Vec y = n * kLn2High + (2 * s + (s * s2 * tail + n * kLn2Low));
  return x > 0 ? y : x - kInfinity;
}

// max(x, 0), keeping NaN, and its backward from its output.
TORCHNN_INLINE Vec rectify(Vec x) { return max(Vec{}, x); }
TORCHNN_INLINE Vec rectify_backward(Vec grad, Vec y) { return y <= 0 ? Vec{} : grad; }

TORCHNN_END_KERNELS
