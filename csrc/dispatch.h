// Which instruction set's kernels run.
#pragma once

#include <string>
#include <string_view>

#include "kernels.h"

namespace torchnn {

// The targets that this processor can run, best first.
inline std::vector<const Target*> supported_targets() {
  std::vector<const Target*> targets;
#ifdef __x86_64__
  // No processor has AVX2 and FMA without F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      targets.push_back(&avx512::target);
    }
    targets.push_back(&avx2::target);
  }
#endif
  targets.push_back(&baseline::target);
  return targets;
}

inline std::vector<std::string_view> supported_target_names() {
  std::vector<std::string_view> names;
  for (const Target* target : supported_targets()) names.push_back(target->name);
  return names;
}

inline const Target* active_target = &baseline::target;

inline void use_target(std::string_view name) {
  for (const Target* target : supported_targets()) {
    if (name == target->name) return void(active_target = target);
  }
  throw std::invalid_argument("this processor cannot run " + std::string(name));
}

inline const Kernels& kernels_for(Dtype dtype) {
  return dtype == Dtype::float64 ? *active_target->in_double : *active_target->in_float;
}

}  // namespace torchnn
