// Rows of a gradient that are all zero, as those of padding are. They add nothing to any other.
#pragma once

#include "../simd/tile.h"

TORCHNN_BEGIN_KERNELS

// Whether `is_found(Vec)` holds in any lane of a row. Lanes past the row's end hold zeros.
template <class Test>
bool row_has(const Matrix& matrix, Index row, const Test& is_found) {
  // Most rows show what they are in their first elements, so the first piece is short.
  constexpr Index kPiece = 512;
  Real piece[kPiece];
  for (Index col = 0, count = kLanes; col < matrix.cols; col += count, count = kPiece) {
    count = std::min(count, matrix.cols - col);
    const Tile values = read(matrix.block(row, col, 1, count), piece);
    Ints found{};
    for (Index c = 0; c < count; c += kLanes) found |= is_found(load(values.at(0, c)));
    if (any_lane(found)) return true;
  }
  return false;
}

TORCHNN_INLINE bool is_zero_row(const Matrix& matrix, Index row) {
  if (has_plain_rows(matrix) && matrix.cols >= kLanes) {
    // A whole vector, as after a ReLU one element would be a branch that cannot be predicted.
    if (sum_lanes(minus_abs(load(matrix.at<Real>(row, 0))))[0] != 0) return false;
  } else if (matrix.dtype == kRealDtype && unaligned(matrix.at<Real>(row, 0)) != 0) {
    return false;
  }
  return !row_has(matrix, row, [&](Vec v) { return v != 0; });
}

inline bool is_zero(const Matrix& matrix) {
  for (Index row = 0; row < matrix.rows; ++row) {
    if (!is_zero_row(matrix, row)) return false;
  }
  return true;
}

TORCHNN_END_KERNELS
