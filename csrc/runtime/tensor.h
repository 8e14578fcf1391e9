// Torch's tensors, as the kernels' bindings see them.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <utility>

#include "matrix.h"
#include "platform.h"
#include "pool.h"

// Declared as Python.h does, so that kernels compile without Python's headers.
using PyObject = struct _object;

namespace torchnn {

// Python sees a ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Non-empty strided memory of any rank. It owns neither its data nor its shape and strides.
struct View {
  char* data = nullptr;
  const char* end = nullptr;  // one past the last element
  Dtype dtype = Dtype::other;
  int ndim = 0;
  const Index *shape = nullptr, *strides = nullptr;

  struct Axis {
    Index size = 1, stride = 0;
  };

  // False for None.
  explicit operator bool() const { return data != nullptr; }

  bool has_shape_of(const View& other) const {
    return std::equal(shape, shape + ndim, other.shape, other.shape + other.ndim);
  }
  Index size(int from, int to) const {
    Index product = 1;
    for (int dim = from; dim < to; ++dim) product *= shape[dim];
    return product;
  }
  Index numel() const { return size(0, ndim); }
  int last_dim() const { return std::max(ndim - 1, 0); }

  // Dimensions [from, to) as one, if their strides allow it.
  std::optional<Axis> merged(int from, int to) const {
    Axis axis;
    for (int dim = to - 1; dim >= from; --dim) {
      if (shape[dim] == 1) continue;
      if (axis.size == 1) axis.stride = strides[dim];
      if (strides[dim] != axis.stride * axis.size) return {};
      axis.size *= shape[dim];
    }
    return axis;
  }

  bool is_contiguous() const {
    const auto flat = merged(0, ndim);
    return flat && (flat->size == 1 || flat->stride == 1);
  }

  Matrix matrix(Axis rows, Axis cols) const {
    return {data, end, rows.size, cols.size, rows.stride, cols.stride, dtype};
  }

  // The dimensions before `from` as groups, those from `to` on as rows, those between as columns.
  TORCHNN_NOINLINE Stack stack(int from, int to) const {
    require(0 <= from && to <= ndim, "too few dimensions");
    const auto groups = merged(0, from), cols = merged(from, to), rows = merged(to, ndim);
    require(groups && cols && rows, "dimensions cannot be merged without a copy");
    return {matrix(*rows, *cols), groups->size, groups->stride};
  }

  // The last dimension as columns, and all before it as rows.
  Matrix matrix() const { return stack(last_dim(), ndim).regrouped().first; }
};

// A reference to a torch tensor in plain CPU memory, or None. Use it only with the GIL held.
// Within a training step it may instead hold a block of a Pool, or be an alias that holds nothing.
class Tensor : public View {
 public:
  Tensor() = default;
  explicit Tensor(const View& view) : View(view) {}
  Tensor(Tensor&& other) noexcept { *this = std::move(other); }
  Tensor& operator=(Tensor&& other) noexcept {
    std::swap<View>(*this, other);
    std::swap(object_, other.object_), std::swap(block_, other.block_);
    return *this;
  }
  ~Tensor() {
    if (object_) drop(object_);
    if (block_) block_->is_taken = false;
  }

  Tensor alias() const { return Tensor(static_cast<const View&>(*this)); }

  // None unless `object` is a plain, non-empty CPU tensor. Subclasses, other devices, sparse
  // layouts, ZeroTensors and torch.func's wrappers either lack memory or mean something else by it.
  // Throws if its storage has been freed.
  static Tensor of(PyObject* object);
  // A negated view is plain memory that holds the opposite of its values.
  bool is_negated() const;

  // A new contiguous tensor of shape (*leading, *last).
  static Tensor empty(Dtype dtype, const Index* leading, int count,
                      std::initializer_list<Index> last = {});
  static Tensor empty(Dtype dtype, std::initializer_list<Index> shape) {
    return empty(dtype, nullptr, 0, shape);
  }
  // A new tensor with its dimensions in the same order in memory.
  Tensor empty_like() const;

  // `stack` and `matrix` for inputs: where dimensions do not merge, these switch to a copy.
  TORCHNN_NOINLINE Stack input_stack(int from, int to) {
    require(0 <= from && to <= ndim, "too few dimensions");
    if (ndim > 2 && !(merged(0, from) && merged(from, to) && merged(to, ndim))) make_contiguous();
    return stack(from, to);
  }
  Matrix input_matrix() { return input_stack(last_dim(), ndim).regrouped().first; }

  // Switches to a contiguous copy.
  void make_contiguous();

  // Gives up the reference, or null for None.
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  static void drop(PyObject* object);
  static Tensor adopt(PyObject* result);

  PyObject* object_ = nullptr;
  Pool::Block* block_ = nullptr;
};

// An argument that may be None.
struct OptionalTensor : Tensor {
  OptionalTensor() = default;
  OptionalTensor(const View& view) : Tensor(view) {}
};

// A parameter, its optimizer's state, or None. These come by the dozen, and asking one whether it
// is negated takes longer than reading it. So that is left to the caller, who may ask only once.
struct StateTensor : Tensor {};

// A Python function that takes no arguments and returns a tensor.
struct TensorSource {
  PyObject* function;

  Tensor operator()() const;
};

}  // namespace torchnn
