// What this processor can run, and which matrix products are left to torch's libraries on it.
#pragma once

#include <vector>

#include "matrix.h"

namespace torchnn {

struct InstructionSet {
  const char* name;
  int vector_bytes;  // identifies the variant of the kernels; see simd/variant.h
};

// Best first.
inline std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  // No processor has AVX2 and FMA without F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      sets.push_back({"avx512", 64});
    }
    sets.push_back({"avx2", 32});
  }
#endif
  sets.push_back({"default", 16});
  return sets;
}

struct Processor {
  bool is_amd = false, has_bfloat16 = false;

  // Whether bfloat16 multiplies faster in pairs than widened to float. Measured on AMD only.
  bool has_fast_pairs() const { return is_amd && has_bfloat16; }
};

inline Processor this_processor() {
#ifdef __x86_64__
  return {bool(__builtin_cpu_is("amd")), bool(__builtin_cpu_supports("avx512bf16"))};
#else
  return {};
#endif
}

// The most multiply-adds of a product that our kernels take. Python sets it for each dtype.
inline Index& product_limit(Dtype dtype) {
  static Index limits[int(Dtype::other) + 1];
  return limits[int(dtype)];
}

inline bool is_within_product_limit(Dtype dtype, Index rows, Index depth, Index cols) {
  return double(rows) * depth * cols <= product_limit(dtype);
}

}  // namespace torchnn
