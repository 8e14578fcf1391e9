// Quick answers to "is there nothing here to refuse or convert?". Python asks before each op, and
// goes through the arguments one by one only if the answer is no.
#pragma once

#include <algorithm>

#include "tensor.h"

namespace torchnn {

// Each is None or a tensor that the kernels can read.
inline bool are_readable(PyObject* const* arguments, Py_ssize_t count) {
  return std::all_of(arguments, arguments + count, [](PyObject* argument) {
    if (argument == Py_None) return true;
    const auto tensor = Tensor::of(argument);
    return tensor && !tensor->is_negated();
  });
}

// Float tensors of one shape and dtype.
inline bool are_alike(PyObject* const* arguments, Py_ssize_t count) {
  const auto first = count > 0 ? Tensor::of(arguments[0]) : std::nullopt;
  return first && first->is_float() &&
         std::all_of(arguments + 1, arguments + count, [&](PyObject* argument) {
           const auto other = Tensor::of(argument);
           return other && other->dtype == first->dtype &&
                  std::equal(first->shape, first->shape + first->ndim, other->shape,
                             other->shape + other->ndim);
         });
}

// Floats (N, C), and int64 labels (N,).
inline bool are_rows_and_labels(PyObject* const* arguments, Py_ssize_t count) {
  if (count != 2) return false;
  const auto rows = Tensor::of(arguments[0]), labels = Tensor::of(arguments[1]);
  return rows && labels && rows->is_float() && rows->ndim == 2 && labels->dtype == Dtype::int64 &&
         labels->ndim == 1 && labels->shape[0] == rows->shape[0];
}

// An input, and the weight and bias of each Dense layer that it passes through.
inline bool are_layers(PyObject* const* arguments, Py_ssize_t count) {
  const auto input = count % 2 ? Tensor::of(arguments[0]) : std::nullopt;
  if (!input || !input->is_float() || input->ndim == 0) return false;
  Index width = input->shape[input->ndim - 1];
  for (Py_ssize_t i = 1; i < count; i += 2) {
    const auto weight = Tensor::of(arguments[i]), bias = Tensor::of(arguments[i + 1]);
    if (!weight || weight->dtype != input->dtype || weight->ndim != 2) return false;
    if (weight->shape[1] != width) return false;
    width = weight->shape[0];
    if (arguments[i + 1] == Py_None) continue;
    if (!bias || bias->dtype != input->dtype || bias->ndim != 1) return false;
    if (bias->shape[0] != width) return false;
  }
  return true;
}

}  // namespace torchnn
