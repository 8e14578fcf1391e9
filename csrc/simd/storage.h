// Loads and stores of the types that tensors hold. Half-precision values are widened to float as
// they are read, and rounded to nearest even as they are written.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "vec.h"

TORCHNN_BEGIN_KERNELS

enum class Bfloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

// Calls visit(T{}) with the type that holds `dtype`. Double kernels are given nothing but doubles.
template <class Visitor>
TORCHNN_INLINE void with_storage(Dtype dtype, const Visitor& visit) {
  if constexpr (!kIsDouble) {
    if (dtype == Dtype::bfloat16) return visit(Bfloat16{});
    if (dtype == Dtype::float16) return visit(Float16{});
  }
  visit(Real{});
}

// ---- 16-bit words to and from whole lanes.

typedef std::uint16_t Words __attribute__((vector_size(2 * kLanes)));

#if defined(__x86_64__) && TORCHNN_VECTOR_BYTES == 64
// The masked forms, with every lane on, spare GCC 12 a false warning about the plain ones.
constexpr __mmask16 kAllLanes = 0xffff;
TORCHNN_INLINE __m256i load_raw(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
TORCHNN_INLINE void store_raw(void* to, __m256i v) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), v);
}
TORCHNN_INLINE Bits load_words(const void* from) {
  return Bits(_mm512_maskz_cvtepu16_epi32(kAllLanes, load_raw(from)));
}
TORCHNN_INLINE void store_words(void* to, Bits v) {
  store_raw(to, _mm512_maskz_cvtepi32_epi16(kAllLanes, __m512i(v)));
}
TORCHNN_INLINE Vec load(const Float16* from) {
  return Vec(_mm512_maskz_cvtph_ps(kAllLanes, load_raw(from)));
}
TORCHNN_INLINE void store(Float16* to, Vec v) {
  store_raw(to, _mm512_maskz_cvtps_ph(kAllLanes, __m512(v), _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(__x86_64__) && TORCHNN_VECTOR_BYTES == 32
TORCHNN_INLINE __m128i load_raw(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
TORCHNN_INLINE void store_raw(void* to, __m128i v) {
  _mm_storeu_si128(static_cast<__m128i*>(to), v);
}
TORCHNN_INLINE Bits load_words(const void* from) {
  return Bits(_mm256_cvtepu16_epi32(load_raw(from)));
}
TORCHNN_INLINE void store_words(void* to, Bits v) {
  const __m256i lanes = __m256i(v);
  store_raw(to,
            _mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1)));
}
TORCHNN_INLINE Vec load(const Float16* from) { return Vec(_mm256_cvtph_ps(load_raw(from))); }
TORCHNN_INLINE void store(Float16* to, Vec v) {
  store_raw(to, _mm256_cvtps_ph(__m256(v), _MM_FROUND_TO_NEAREST_INT));
}

#else
TORCHNN_INLINE Bits load_words(const void* from) {
  Words words;
  std::memcpy(&words, from, sizeof words);
  return __builtin_convertvector(words, Bits);
}
TORCHNN_INLINE void store_words(void* to, Bits v) {
  const Words words = __builtin_convertvector(v, Words);
  std::memcpy(to, &words, sizeof words);
}

// Float16 has 5 exponent bits with bias 15 and 10 mantissa bits; float has 8, 127 and 23.
constexpr unsigned kRebias = (127 - 15) << 23;
TORCHNN_INLINE Vec load(const Float16* from) {
  const Bits half = load_words(from), exponent = half & 0x7c00;
  const Bits normal = ((half & 0x7fff) << 13) + kRebias;
  const Bits denormal = Bits(Vec(normal + (1 << 23)) - Real(0x1p-14));
  const Bits magnitude = exponent == 0x7c00 ? normal + kRebias : exponent == 0 ? denormal : normal;
  return Vec(magnitude | (half & 0x8000) << 16);
}
TORCHNN_INLINE void store(Float16* to, Vec v) {
  const Bits bits = Bits(v) & 0x7fffffff;
  const Vec size = Vec(bits);
  const Bits normal = (bits - kRebias + 0xfff + (bits >> 13 & 1)) >> 13;
  // Next to 0.5, a float's last place is a float16 denormal's, so the addition does the rounding.
  const Bits denormal = Bits(size + Real(0.5)) - Bits(splat(0.5));
  const Bits beyond = size == size ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits magnitude = size < Real(0x1p-14) ? denormal : size < 65536 ? normal : beyond;
  store_words(to, magnitude | (Bits(v) >> 16 & 0x8000));
}
#endif

// A bfloat16 is the upper half of a float.
TORCHNN_INLINE Vec load(const Bfloat16* from) { return Vec(load_words(from) << 16); }
TORCHNN_INLINE void store(Bfloat16* to, Vec v) {
  const Bits rounded = (Bits(v) + 0x7fff + (Bits(v) >> 16 & 1)) >> 16;
  store_words(to, v == v ? rounded : Bits{} + 0x7fc0);
}

// A load for long sequential reads. Zen 5 streams memory a fifth slower when each cache line is
// touched only once, as 64-byte vectors do, so the next line is prefetched.
template <class T>
TORCHNN_INLINE Vec load_streaming(const T* from) {
  if (TORCHNN_VECTOR_BYTES == 64) __builtin_prefetch(reinterpret_cast<const char*>(from) + 64);
  return load(from);
}

// A store for long sequential writes. Each cache line must be fetched before it is written, and the
// hardware does that too late.
template <class T>
TORCHNN_INLINE void store_streaming(T* to, Vec v) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(to) + 1024), 1);
  store(to, v);
}

// ---- Fewer than kLanes elements.

// Fixed-size moves: a call to memcpy, or AVX2's masked store on AMD, costs several times as much.
template <Index kPiece = kLanes / 2, class T>
TORCHNN_INLINE void copy_few(T* to, const T* from, Index count) {
  const Index done = count & -(2 * kPiece);
  if (count & kPiece) std::memcpy(to + done, from + done, kPiece * sizeof(T));
  if constexpr (kPiece > 1) copy_few<kPiece / 2>(to, from, count);
}

// The lanes past `count` are unspecified: where the tensor goes on, they hold what follows.
template <class T>
TORCHNN_INLINE Vec load_few(const T* from, Index count, const char* end) {
  if (__builtin_expect(end - reinterpret_cast<const char*>(from) >= Index(kLanes * sizeof(T)), 1)) {
    return load(from);
  }
  T lanes[kLanes] = {};
  copy_few(lanes, from, count);
  return load(lanes);
}

template <class T>
TORCHNN_INLINE void store_few(T* to, Vec v, Index count) {
  T lanes[kLanes];
  store(lanes, v);
#if defined(__x86_64__) && TORCHNN_VECTOR_BYTES == 64
  if constexpr (sizeof(T) == 2)
    return _mm256_mask_storeu_epi16(to, (1 << count) - 1, load_raw(lanes));
  _mm512_mask_storeu_ps(to, (1 << (count << kIsDouble)) - 1, __m512(v));
#else
  copy_few(to, lanes, count);
#endif
}

// ---- Elements that lie `stride` apart.

// Built in registers. Going through an array would stall the vector load on the scalar stores.
template <class T, std::size_t... kLane>
TORCHNN_INLINE Vec load_apart(const T* from, Index stride, Index count,
                              std::index_sequence<kLane...>) {
  const auto element = [=](Index i) { return unaligned(from + std::min(i, count - 1) * stride); };
  if constexpr (std::is_same_v<T, Real>) {
    return Vec{element(kLane)...};
  } else {
    const Words words{std::uint16_t(element(kLane))...};
    return load(reinterpret_cast<const T*>(&words));
  }
}

// The lanes past `count` repeat the last element.
template <class T>
TORCHNN_INLINE Vec load_apart(const T* from, Index stride, Index count = kLanes) {
  return load_apart(from, stride, count, Lanes{});
}

template <class T>
TORCHNN_INLINE void store_apart(T* to, Index stride, Vec v, Index count = kLanes) {
  T lanes[kLanes];
  store(lanes, v);
  TORCHNN_UNROLL
  for (Index i = 0; i < kLanes; ++i) {
    if (i < count) to[i * stride] = lanes[i];
  }
}

TORCHNN_END_KERNELS
