// The range check on class labels.
#pragma once

#include <stdexcept>
#include <string>

#include "matrix.h"

namespace torchnn {

constexpr bool is_class(Index label, Index classes) {
  return static_cast<std::uint64_t>(label) < static_cast<std::uint64_t>(classes);
}

constexpr char kBinaryHint[] =
    ". One column of logits calls for a binary loss: torchnn.SigmoidCrossEntropy or "
    "torch.nn.BCEWithLogitsLoss.";

// Counts the ignored labels, and throws for the first that is neither a class nor ignored.
// Python sees an IndexError.
inline Index check_labels(const Matrix& labels, Index classes, Index ignore_index) {
  Index ignored = 0;
  for (Index row = 0; row < labels.rows; ++row) {
    for (Index col = 0; col < labels.cols; ++col) {
      const Index label = unaligned(labels.at<Index>(row, col));
      ignored += label == ignore_index;
      if (is_class(label, classes) || label == ignore_index) continue;
      throw std::out_of_range("target " + std::to_string(label) + " at index " +
                              std::to_string(row * labels.cols + col) + " is out of range for " +
                              std::to_string(classes) + " classes" +
                              (classes == 1 && label == 1 ? kBinaryHint : ""));
    }
  }
  return ignored;
}

}  // namespace torchnn
