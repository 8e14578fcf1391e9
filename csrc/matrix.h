// Strided views of memory that torch owns. Kernels see tensors in no other form.
#pragma once

#include <cstdint>
#include <cstring>

namespace torchnn {

using Index = std::int64_t;

enum class Dtype : std::uint8_t { float32, float64, bfloat16, float16, int64, other };

constexpr Index itemsize(Dtype dtype) {
  constexpr std::uint64_t kBytes = 0x01'08'02'02'08'04;  // by Dtype, the first on the right
  return kBytes >> 8 * int(dtype) & 0xff;
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// A tensor can start at any byte, and weights mapped from a safetensors file often do.
template <class T>
inline T unaligned(const T* from) {
  T value;
  std::memcpy(&value, static_cast<const void*>(from), sizeof value);
  return value;
}

// Strides count elements, and are zero where one value is repeated.
struct Matrix {
  char* data = nullptr;
  // One past the tensor's last element. A vector load may overshoot a row, but never this.
  const char* end = nullptr;
  Index rows = 0, cols = 0, row_stride = 0, col_stride = 0;
  Dtype dtype = Dtype::float32;

  // False for an operand that was not given.
  explicit operator bool() const { return data != nullptr; }

  template <class T>
  T* at(Index row, Index col) const {
    return reinterpret_cast<T*>(data) + row * row_stride + col * col_stride;
  }
  Matrix transposed() const { return {data, end, cols, rows, col_stride, row_stride, dtype}; }
  Matrix shifted(Index elements) const {
    return {data + elements * itemsize(dtype), end, rows, cols, row_stride, col_stride, dtype};
  }
  Matrix block(Index row, Index col, Index row_count, Index col_count) const {
    Matrix part = shifted(row * row_stride + col * col_stride);
    part.rows = row_count;
    part.cols = col_count;
    return part;
  }
  // Row 0, `count` times over.
  Matrix repeated(Index count) const { return {data, end, count, cols, 0, col_stride, dtype}; }
};

// Matrices of one shape at a fixed distance: a three-dimensional view.
struct Stack {
  Matrix first;
  Index count = 0, stride = 0;

  explicit operator bool() const { return bool(first); }
  Matrix operator[](Index i) const { return first.shifted(i * stride); }
  // The same elements, with the stack's axis and the row axis exchanged.
  Stack regrouped() const {
    Stack other{first, first.rows, first.row_stride};
    other.first.rows = count;
    other.first.row_stride = stride;
    return other;
  }
};

}  // namespace torchnn
