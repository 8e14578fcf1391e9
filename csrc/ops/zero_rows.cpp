// Finds the rows of a gradient that backward can leave out.
#include "../loops/zero_rows.h"

TORCHNN_BEGIN_KERNELS

// For each row, 0 if it is all zero and else 1. None unless at least `fewest` rows are zero.
inline Tensor nonzero_rows(Tensor grad, Index fewest) {
  const Matrix rows = checked(grad.input_matrix());
  std::vector<Real> flags(padded(rows.rows));
  Index zeros = 0;
  for (Index row = 0; row < rows.rows && zeros + rows.rows - row >= fewest; ++row) {
    flags[row] = !is_zero_row(rows, row), zeros += flags[row] == 0;
  }
  if (zeros < fewest) return {};
  Tensor result = Tensor::empty(kRealDtype, {rows.rows});
  scatter({flags.data(), 0}, result.matrix());
  return result;
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(nonzero_rows)
