// How a loss combines its terms.
#pragma once

#include <string_view>

#include "../runtime/tensor.h"

namespace torchnn {

enum class Reduction { none, mean, sum };

inline Reduction reduction_named(std::string_view name) {
  if (name == "mean") return Reduction::mean;
  if (name == "sum") return Reduction::sum;
  require(name == "none", "reduction must be 'mean', 'sum' or 'none'");
  return Reduction::none;
}

}  // namespace torchnn
