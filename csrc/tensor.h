// The one place where a torch tensor becomes a pointer. It is read through DLPack's C exchange
// interface, which is stable across torch versions and needs no linking.
#pragma once

#include <Python.h>

#include <optional>
#include <stdexcept>

#include "matrix.h"

namespace torchnn {

// The parts of the DLPack 1.x binary layout that are used here.
namespace dlpack {
struct Description {
  void* data;
  std::int32_t device_type, device_id, ndim;
  std::uint8_t type_code, bits;
  std::uint16_t lanes;
  const Index *shape, *strides;
  std::uint64_t byte_offset;
};

struct Exchange {
  std::uint32_t major, minor;
  void* unused[4];
  int (*describe)(void* tensor, Description*);
};

constexpr std::int32_t kCpu = 1;
constexpr std::uint8_t kInt = 0, kFloat = 2, kBfloat = 4;
}  // namespace dlpack

// What Python hands over at import, and keeps alive.
struct Torch {
  const dlpack::Exchange* exchange;
  PyObject *tensor_type, *parameter_type, *is_neg, *empty_like, *model_tensor;
};
inline Torch torch{};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// A tensor in plain, non-empty CPU memory. The shape and strides are torch's own arrays, and are
// good only while the GIL is held; the views made from them are copies.
struct Tensor {
  PyObject* object;  // borrowed
  char* data;
  const char* end;
  Dtype dtype;
  int ndim;
  const Index *shape, *strides;

  // Nothing for any other object: subclasses, other devices, sparse layouts, ZeroTensors and the
  // wrappers of torch.func either lack memory or mean something else by it.
  static std::optional<Tensor> of(PyObject* object) {
    const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
    if (type != torch.tensor_type && type != torch.parameter_type) return {};
    dlpack::Description d;
    if (torch.exchange->describe(object, &d) != 0) return PyErr_Clear(), std::nullopt;
    if (d.device_type != dlpack::kCpu || !d.data) return {};

    Dtype dtype = Dtype::other;
    if (d.type_code == dlpack::kFloat) {
      dtype = d.bits == 32 ? Dtype::float32 : d.bits == 64 ? Dtype::float64 : Dtype::float16;
    }
    if (d.type_code == dlpack::kBfloat) dtype = Dtype::bfloat16;
    if (d.type_code == dlpack::kInt && d.bits == 64) dtype = Dtype::int64;

    Index span = 1;
    for (int dim = 0; dim < d.ndim; ++dim) {
      if (d.shape[dim] == 0) return {};
      span += (d.shape[dim] - 1) * d.strides[dim];
    }
    char* data = static_cast<char*>(d.data) + d.byte_offset;
    return Tensor{object, data, data + span * itemsize(dtype), dtype, d.ndim, d.shape, d.strides};
  }

  // A negated view is plain memory that holds the opposite of its values.
  bool is_negated() const {
    PyObject* answer = PyObject_CallOneArg(torch.is_neg, object);
    if (!answer) PyErr_Clear();
    Py_XDECREF(answer);
    return answer != Py_False;
  }

  bool is_float() const { return dtype < Dtype::int64; }

  struct Axis {
    Index size = 1, stride = 0;
  };

  // Dimensions [from, to) as one.
  Axis merged(int from, int to) const {
    Axis axis;
    for (int dim = to - 1; dim >= from; --dim) {
      if (shape[dim] == 1) continue;
      if (axis.size == 1) axis.stride = strides[dim];
      require(strides[dim] == axis.stride * axis.size,
              "dimensions cannot be merged without a copy");
      axis.size *= shape[dim];
    }
    return axis;
  }

  Matrix matrix(Axis rows, Axis cols) const {
    return {data, end, rows.size, cols.size, rows.stride, cols.stride, dtype};
  }

  // The last dimension as columns, and all before it as rows.
  Matrix matrix() const {
    const int last = ndim > 0 ? ndim - 1 : 0;
    return matrix(merged(0, last), merged(last, ndim));
  }

  // The dimensions before `from` as groups, those from `to` on as rows, those between as columns.
  Stack stack(int from, int to) const {
    require(0 <= from && to <= ndim, "too few dimensions");
    const Axis groups = merged(0, from);
    return {matrix(merged(to, ndim), merged(from, to)), groups.size, groups.stride};
  }
};

}  // namespace torchnn
