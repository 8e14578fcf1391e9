// Tensors for the kernels to fill. Torch allocates every one.
#pragma once

#include <pybind11/pybind11.h>

#include "platform.h"
#include "tensor.h"

namespace torchnn {

// A new tensor, or None.
class Output {
 public:
  Output() : object_(pybind11::none()) {}

  // In the same order in memory.
  static Output like(const Tensor& model) { return Output(model.object); }

  // Contiguous, of shape (*leading, last...). Torch copies the shape of a model tensor in much less
  // time than it parses one, so Python keeps a model, with no memory, for each recent shape.
  template <class... Last>
  static Output shaped(Dtype dtype, const Index* leading, int count, Last... last) {
    pybind11::tuple key(1 + count + sizeof...(last));
    Py_ssize_t next = 0;
    const auto append = [&](Index value) {
      PyTuple_SET_ITEM(key.ptr(), next++, pybind11::int_(value).release().ptr());
    };
    append(Index(dtype));
    for (int i = 0; i < count; ++i) append(leading[i]);
    (append(last), ...);
    return Output(own(PyObject_Call(torch.model_tensor, key.ptr(), nullptr)).ptr());
  }
  template <class... Sizes>
  static Output sized(Dtype dtype, Sizes... sizes) {
    return shaped(dtype, nullptr, 0, sizes...);
  }

  const Tensor& operator*() const { return *tensor_; }
  operator const std::optional<Tensor>&() const { return tensor_; }
  const pybind11::object& object() const { return object_; }

 private:
  explicit Output(PyObject* model)
      : object_(own(PyObject_CallOneArg(torch.empty_like, model))),
        tensor_(Tensor::of(object_.ptr())) {
    require(tensor_.has_value(), "torch.empty_like gave no plain CPU tensor");
    prefer_huge_pages(tensor_->data, tensor_->end);
  }

  static pybind11::object own(PyObject* result) {
    if (!result) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(result);
  }

  pybind11::object object_;
  std::optional<Tensor> tensor_;
};

}  // namespace torchnn
