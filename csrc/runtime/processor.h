// What this processor can run, and which matrix products are left to torch's libraries on it.
#pragma once

#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "matrix.h"

namespace torchnn {

struct Processor {
  bool is_amd = false;
  bool has_avx2 = false, has_avx512 = false;       // each with what simd/variant.h adds to it
  bool has_bfloat16 = false, has_float16 = false;  // whether it multiplies them natively

  // Whether bfloat16 multiplies faster in pairs than widened to float. Measured on AMD only.
  bool has_fast_pairs() const { return is_amd && has_bfloat16; }
};

constexpr bool has_all(std::uint64_t bits, std::uint64_t wanted) {
  return (bits & wanted) == wanted;
}

#ifdef __x86_64__
// __builtin_cpu_supports would be shorter, but finds nothing in Zig's builds for Windows.
inline Processor detect_processor() {
  struct Registers {
    unsigned a = 0, b = 0, c = 0, d = 0;  // these stay 0 if there is no such leaf

    explicit Registers(unsigned leaf, unsigned subleaf = 0) {
      __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d);
    }
  };
  const Registers basic(1), extended(7);
  // The registers that the operating system saves when it switches threads.
  unsigned saved = 0;
  if (basic.c & bit_OSXSAVE) asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  constexpr unsigned kAvxState = 0x06, kAvx512State = 0xe0;
  constexpr unsigned kAvx512Bf16 = 1 << 5, kAvx512Fp16 = 1 << 23;  // older cpuid.h lack these

  Processor processor;
  processor.is_amd = Registers(0).b == signature_AMD_ebx;
  processor.has_avx2 = has_all(saved, kAvxState) && extended.b & bit_AVX2 &&
                       has_all(basic.c, bit_AVX | bit_FMA | bit_F16C);
  processor.has_avx512 =
      processor.has_avx2 && has_all(saved, kAvx512State) &&
      has_all(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  processor.has_bfloat16 = processor.has_avx512 && Registers(7, 1).a & kAvx512Bf16;
  processor.has_float16 = processor.has_avx512 && extended.d & kAvx512Fp16;
  return processor;
}
#elif defined(__aarch64__) && defined(__linux__)
// Float16 is not asked for, as torch has no fast products of it on Arm.
inline Processor detect_processor() {
  constexpr unsigned kBf16 = 1 << 14;  // older headers lack it
  Processor processor;
  processor.has_bfloat16 = has_all(getauxval(AT_HWCAP2), kBf16);
  return processor;
}
#else
inline Processor detect_processor() { return {}; }
#endif

inline const Processor& this_processor() {
  static const Processor processor = detect_processor();
  return processor;
}

struct InstructionSet {
  const char* name;
  int vector_bytes;  // identifies the variant of the kernels; see simd/variant.h
};

// Best first.
inline std::vector<InstructionSet> supported_instruction_sets() {
  std::vector<InstructionSet> sets;
  if (this_processor().has_avx512) sets.push_back({"avx512", 64});
  if (this_processor().has_avx2) sets.push_back({"avx2", 32});
  sets.push_back({"default", 16});
  return sets;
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
