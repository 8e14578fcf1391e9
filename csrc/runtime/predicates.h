// Fast checks that an op's arguments need no conversion and raise no error. Python asks before each
// op, and examines the arguments one by one only if the answer is no.
#pragma once

#include <algorithm>

#include "binding.h"

namespace torchnn {

// Each is None or a tensor that the kernels can read.
inline bool are_readable(PyObject* const* arguments, Index count) {
  return std::all_of(arguments, arguments + count, [](PyObject* argument) {
    OptionalTensor tensor;
    return binding::load(argument, tensor);
  });
}

// Float tensors of one shape and dtype.
inline bool are_alike(PyObject* const* arguments, Index count) {
  if (count == 0) return false;
  const Tensor first = Tensor::of(arguments[0]);
  return is_float(first.dtype) && std::all_of(arguments + 1, arguments + count, [&](PyObject* arg) {
           const Tensor other = Tensor::of(arg);
           return other.dtype == first.dtype && other.has_shape_of(first);
         });
}

// Floats (N, C), and int64 labels (N,).
inline bool are_rows_and_labels(PyObject* const* arguments, Index count) {
  if (count != 2) return false;
  const Tensor rows = Tensor::of(arguments[0]), labels = Tensor::of(arguments[1]);
  return is_float(rows.dtype) && rows.ndim == 2 && labels.dtype == Dtype::int64 &&
         labels.ndim == 1 && labels.shape[0] == rows.shape[0];
}

// An input, and the weight and bias of each Dense layer that it passes through.
inline bool are_layers(PyObject* const* arguments, Index count) {
  if (count % 2 == 0) return false;
  const Tensor input = Tensor::of(arguments[0]);
  if (!is_float(input.dtype) || input.ndim == 0) return false;
  Index width = input.shape[input.ndim - 1];
  for (Index i = 1; i < count; i += 2) {
    const Tensor weight = Tensor::of(arguments[i]), bias = Tensor::of(arguments[i + 1]);
    if (weight.dtype != input.dtype || weight.ndim != 2 || weight.shape[1] != width) return false;
    width = weight.shape[0];
    if (binding::is_none(arguments[i + 1])) continue;
    if (bias.dtype != input.dtype || bias.ndim != 1 || bias.shape[0] != width) return false;
  }
  return true;
}

// A norm's input, its normalized shape, and vectors with a number for each feature, or None. The
// shape is a tuple of the last size alone, or None if the features are dimension 1. The vectors
// share a dtype: the input's, or float32 beside half precision.
inline bool are_features(PyObject* const* arguments, Index count) {
  if (count < 2) return false;
  const Tensor input = Tensor::of(arguments[0]);
  const bool is_last = !binding::is_none(arguments[1]);
  const int dim = is_last ? input.ndim - 1 : 1;
  if (!is_float(input.dtype) || dim < 0 || dim >= input.ndim) return false;
  if (is_last && !binding::is_tuple_of(arguments[1], input.shape[dim])) return false;
  Dtype dtype = Dtype::other;
  for (Index i = 2; i < count; ++i) {
    if (binding::is_none(arguments[i])) continue;
    const Tensor vector = Tensor::of(arguments[i]);
    if (vector.ndim != 1 || vector.shape[0] != input.shape[dim]) return false;
    const bool is_wider = itemsize(input.dtype) == 2 && vector.dtype == Dtype::float32;
    if (dtype == Dtype::other) dtype = is_wider ? vector.dtype : input.dtype;
    if (vector.dtype != dtype) return false;
  }
  return true;
}

}  // namespace torchnn
