// Strided views of memory in two and three dimensions.
#pragma once

#include <cstdint>
#include <cstring>

namespace torchnn {

using Index = std::int64_t;

enum class Dtype : std::uint8_t { float32, float64, bfloat16, float16, int64, boolean, other };

constexpr bool is_float(Dtype dtype) { return dtype < Dtype::int64; }

constexpr Index itemsize(Dtype dtype) {
  if (dtype == Dtype::float32) return 4;
  if (dtype == Dtype::boolean) return 1;
  return dtype == Dtype::bfloat16 || dtype == Dtype::float16 ? 2 : 8;
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Reads from any address: weights mapped from a safetensors file are often misaligned.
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
