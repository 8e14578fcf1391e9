// The kernels are written once, for a type `Real` and a vector width, and compiled once for each
// pair of them, a *variant*. setup.py makes one translation unit of all the op files for each
// variant. A file that is compiled by itself gets the default: float, on 16-byte vectors.
#pragma once

#include <type_traits>

#include "../runtime/binding.h"
#include "../runtime/platform.h"

#ifndef TORCHNN_VECTOR_BYTES
#define TORCHNN_VECTOR_BYTES 16
#endif
#ifndef TORCHNN_REAL
#define TORCHNN_REAL float
#endif

#if TORCHNN_VECTOR_BYTES > 16
#include <immintrin.h>
#elif defined(__x86_64__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Code between TORCHNN_BEGIN_KERNELS and TORCHNN_END_KERNELS is private to the variant, and may use
// its instructions. Keep #includes and anything that runs at load time outside.
// clang-format off
#if TORCHNN_VECTOR_BYTES == 16  // SSE2 or NEON, which every 64-bit processor has
#define TORCHNN_BEGIN_KERNELS namespace torchnn { namespace {
#define TORCHNN_END_KERNELS } }
#else
#if TORCHNN_VECTOR_BYTES == 32
#define TORCHNN_FEATURES "avx2,fma,f16c"
#else
#define TORCHNN_FEATURES "avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c"
#endif
#define TORCHNN_BEGIN_KERNELS TORCHNN_BEGIN_TARGET(TORCHNN_FEATURES) namespace torchnn { namespace {
#define TORCHNN_END_KERNELS } } TORCHNN_END_TARGET
#endif

// Evaluates an expression as the library loads. tests/standalone.cpp has no Python to export to.
#ifdef TORCHNN_WITHOUT_PYTHON
#define TORCHNN_AT_LOAD(name, ...) \
  namespace torchnn { [[maybe_unused]] static inline bool export_##name() { return (__VA_ARGS__); } }
#else
#define TORCHNN_AT_LOAD(name, ...) \
  namespace torchnn { [[maybe_unused]] static const bool export_##name = (__VA_ARGS__); }
#endif
// clang-format on

// These make a function, or an integer, a member of torchnn._C.
#define TORCHNN_EXPORT(name) TORCHNN_EXPORT_AS(name, name)
#define TORCHNN_EXPORT_AS(name, ...) \
  TORCHNN_AT_LOAD(name, binding::add_kernel<TORCHNN_VECTOR_BYTES, kIsDouble>(#name, __VA_ARGS__))
#define TORCHNN_EXPORT_CONSTANT(name, value) \
  TORCHNN_AT_LOAD(name, binding::add_constant(#name, value))

TORCHNN_BEGIN_KERNELS

// The float variants also serve bfloat16 and float16.
using Real = TORCHNN_REAL;
constexpr bool kIsDouble = std::is_same_v<Real, double>;
constexpr Dtype kRealDtype = kIsDouble ? Dtype::float64 : Dtype::float32;

// Python has already checked what users passed. These checks make sure that no mistake, of
// anyone's, lets a kernel touch memory outside a tensor.

inline void check_dtype(Dtype dtype) {
  require(is_float(dtype) && (dtype == Dtype::float64) == kIsDouble,
          "an operand has the wrong dtype");
}

// An operand that was not given passes.
TORCHNN_NOINLINE inline Matrix checked(const Matrix& matrix, Index rows, Index cols) {
  if (!matrix) return {};
  require(matrix.rows == rows && matrix.cols == cols, "an operand has the wrong shape");
  check_dtype(matrix.dtype);
  return matrix;
}
inline Matrix checked(const Matrix& matrix) { return checked(matrix, matrix.rows, matrix.cols); }

// A stack with the groups and rows of `like`.
TORCHNN_NOINLINE inline Stack checked(const Stack& stack, const Stack& like, Index cols) {
  require(stack.count == like.count, "an operand has the wrong shape");
  return {checked(stack.first, like.first.rows, cols), stack.count, stack.stride};
}

TORCHNN_END_KERNELS
