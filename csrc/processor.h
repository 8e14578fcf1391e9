// What decides how matrices are multiplied fastest, and whether by torch's libraries or by us.
#pragma once

namespace torchnn {

struct Processor {
  bool is_amd = false, has_bfloat16 = false;

  // Whether bfloat16 goes faster in pairs than widened. That is measured on AMD's cores only.
  bool has_fast_pairs() const { return is_amd && has_bfloat16; }
};

inline Processor this_processor() {
#ifdef __x86_64__
  return {bool(__builtin_cpu_is("amd")), bool(__builtin_cpu_supports("avx512bf16"))};
#else
  return {};
#endif
}

}  // namespace torchnn
