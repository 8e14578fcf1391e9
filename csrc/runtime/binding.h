// Makes a Python function from a kernel's C++ signature.
//
// A kernel takes its arguments by position, and its first is a Tensor, whose dtype chooses between
// the float and the double variant. Python gets NotImplemented if a tensor is not plain CPU memory,
// or if the kernel returns an empty std::optional.
#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "tensor.h"

namespace torchnn::binding {

// ---- Arguments. `load` returns false for a tensor that the kernels cannot read.

constexpr char kStepMemoryName[] =
    "torchnn.StepMemory";  // of the capsule in which Python holds one

bool is_none(PyObject* object);  // also true for an argument that was left out
bool is_tuple_of(PyObject* object, Index only_item);
Index length(PyObject* sequence);
PyObject* item(PyObject* sequence, Index i);

bool load(PyObject* object, Tensor& value);
bool load(PyObject* object, OptionalTensor& value);
bool load(PyObject* object, StateTensor& value);
bool load(PyObject* object, Index& value);
bool load(PyObject* object, double& value);
bool load(PyObject* object, bool& value);
bool load(PyObject* object, std::string_view& value);
bool load(PyObject* object, TensorSource& value);
bool load(PyObject* object, StepMemory*& value);

// These hold each other, so each must know of the others.
template <class... T>
bool load(PyObject* sequence, std::tuple<T...>& values);
template <class T>
bool load(PyObject* object, std::optional<T>& value);

template <class T>
bool load(PyObject* sequence, std::vector<T>& values) {
  const Index count = length(sequence);
  values.reserve(count);
  for (Index i = 0; i < count; ++i) {
    T value{};
    if (!load(item(sequence, i), value)) return false;
    values.push_back(std::move(value));
  }
  return true;
}

template <class... T>
bool load(PyObject* sequence, std::tuple<T...>& values) {
  require(length(sequence) == sizeof...(T), "a tuple has the wrong length");
  Index i = 0;
  return std::apply([&](T&... value) { return (load(item(sequence, i++), value) && ...); }, values);
}

template <class T>
bool load(PyObject* object, std::optional<T>& value) {
  return is_none(object) || load(object, value.emplace());
}

// ---- Results. An array becomes a tuple, and a vector a list.

PyObject* not_implemented();
PyObject* to_python(Tensor&& tensor);
PyObject* to_sequence(Tensor* tensors, Index count, bool as_list);

template <std::size_t kCount>
PyObject* to_python(std::array<Tensor, kCount>&& tensors) {
  return to_sequence(tensors.data(), kCount, false);
}
inline PyObject* to_python(std::vector<Tensor>&& tensors) {
  return to_sequence(tensors.data(), tensors.size(), true);
}
template <class T>
PyObject* to_python(std::optional<T>&& result) {
  return result ? to_python(std::move(*result)) : not_implemented();
}

// ---- Calls.

using Function = void (*)();  // a kernel, with its signature erased

// What the active instruction set offers under one name.
struct Variants {
  Function in_float, in_double;
};
using Caller = PyObject* (*)(const Variants&, PyObject* const* arguments, Index count);

template <class T>
constexpr bool kIsOptional = false;
template <class T>
constexpr bool kIsOptional<std::optional<T>> = true;

void check_argument_count(Index given, Index least, Index most);

// Arguments of type std::optional may be left out at the end.
template <class Result, class... Arguments>
PyObject* call(const Variants& variants, PyObject* const* arguments, Index count) {
  Index least = 0, i = 0;
  ((++i, least = kIsOptional<Arguments> ? least : i), ...);
  check_argument_count(count, least, sizeof...(Arguments));
  std::tuple<Arguments...> values;
  i = 0;
  const auto load_all = [&](Arguments&... value) {
    return (load(i < count ? arguments[i++] : nullptr, value) && ...);
  };
  if (!std::apply(load_all, values)) return not_implemented();
  const bool is_double = std::get<0>(values).dtype == Dtype::float64;
  const Function kernel = is_double ? variants.in_double : variants.in_float;
  return to_python(
      std::apply(reinterpret_cast<Result (*)(Arguments...)>(kernel), std::move(values)));
}

// ---- Exports, which the op files make as the library loads.

struct Export {
  const char* name;
  int vector_bytes;
  bool is_double;
  Function kernel;
  Caller caller;
};
bool add_export(const Export& kernel);
bool add_constant(const char* name, Index value);

// All variants share one caller, so only one compiles it: one that setup.py optimizes fully.
#ifdef __x86_64__
constexpr int kVectorBytesOfCaller = 32;
#else
constexpr int kVectorBytesOfCaller = 16;
#endif

template <int kVectorBytes, bool kIsDouble, class Result, class... Arguments>
bool add_kernel(const char* name, Result (*kernel)(Arguments...)) {
  Caller caller = nullptr;
  if constexpr (kVectorBytes == kVectorBytesOfCaller && !kIsDouble)
    caller = call<Result, Arguments...>;
  return add_export({name, kVectorBytes, kIsDouble, reinterpret_cast<Function>(kernel), caller});
}

}  // namespace torchnn::binding
