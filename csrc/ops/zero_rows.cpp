// Finds the rows of a gradient that backward can leave out.
#include "../loops/zero_rows.h"

TORCHNN_BEGIN_KERNELS

// Leading dimensions that cannot be merged are taken apart, so that looking costs no copy.
inline bool has_zero_row(const View& grad) {
  if (!grad.merged(0, grad.last_dim())) {
    View part{grad.data, grad.end, grad.dtype, grad.ndim - 1, grad.shape + 1, grad.strides + 1};
    for (Index i = 0; i < grad.shape[0]; ++i) {
      part.data = grad.data + i * grad.strides[0] * itemsize(grad.dtype);
      if (has_zero_row(part)) return true;
    }
    return false;
  }
  const Matrix rows = checked(grad.matrix());
  for (Index row = 0; row < rows.rows; ++row) {
    if (is_zero_row(rows, row)) return true;
  }
  return false;
}

// `grad` if it has a row that is all zero, and otherwise None.
inline Tensor with_zero_row(Tensor grad) { return has_zero_row(grad) ? std::move(grad) : Tensor{}; }

// For each row, 0 if it is all zero and else 1. None if leaving the zero rows out would neither pay
// nor matter: they are fewer than `fewest`, and each of `rowwise` is finite in them.
inline Tensor nonzero_rows(Tensor grad, std::vector<OptionalTensor> rowwise, Index fewest) {
  const Matrix rows = checked(grad.input_matrix());
  std::vector<Real> flags(padded(rows.rows));
  Index zeros = 0;
  for (Index row = 0; row < rows.rows; ++row) {
    flags[row] = !is_zero_row(rows, row), zeros += flags[row] == 0;
  }
  bool is_wanted = zeros >= fewest;
  for (OptionalTensor& tensor : rowwise) {
    if (!tensor) continue;
    const Matrix given = tensor.input_matrix(), values = checked(given, rows.rows, given.cols);
    for (Index row = 0; row < rows.rows && !is_wanted; ++row) {
      is_wanted = flags[row] == 0 && row_has(values, row, [&](Vec v) { return v * 0 != 0; });
    }
  }
  if (!is_wanted) return {};
  Tensor result = Tensor::empty(kRealDtype, {rows.rows});
  scatter({flags.data(), 0}, result.matrix());
  return result;
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(with_zero_row)
TORCHNN_EXPORT(nonzero_rows)
