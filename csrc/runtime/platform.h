// Everything that depends on the operating system or the compiler.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __linux__
#include <sys/mman.h>
#endif

// Code between these two is compiled for `features`. Command-line flags would also reach the
// standard library's inline functions, whose AVX copies the linker may then hand to every caller.
#define TORCHNN_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define TORCHNN_BEGIN_TARGET(features) \
  TORCHNN_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define TORCHNN_END_TARGET TORCHNN_PRAGMA(clang attribute pop)
#define TORCHNN_SHUFFLE(Mask, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define TORCHNN_BEGIN_TARGET(features) \
  TORCHNN_PRAGMA(GCC push_options) TORCHNN_PRAGMA(GCC target(features))
#define TORCHNN_END_TARGET TORCHNN_PRAGMA(GCC pop_options)
#define TORCHNN_SHUFFLE(Mask, a, b, ...) __builtin_shuffle(a, b, Mask{__VA_ARGS__})
#endif

// For loops over arrays of vectors, which stay in registers only when fully unrolled.
#define TORCHNN_UNROLL TORCHNN_PRAGMA(GCC unroll 16)
#define TORCHNN_INLINE inline __attribute__((always_inline))
// For code that runs once a block or less, and whose inlined copies would only slow the build.
#define TORCHNN_NOINLINE __attribute__((noinline))

namespace torchnn {

// A large output is fresh from the operating system, and faulting it in 4 KB at a time takes
// longer than computing it.
inline void prefer_huge_pages([[maybe_unused]] const char* begin,
                              [[maybe_unused]] const char* end) {
#ifdef __linux__
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto first = (reinterpret_cast<std::uintptr_t>(begin) + kHugePage - 1) & -kHugePage;
  const auto last = reinterpret_cast<std::uintptr_t>(end) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace torchnn
