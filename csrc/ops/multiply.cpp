// out = left right + addend, into a tensor that the caller owns.
#include "../gemm/multiply.h"

TORCHNN_BEGIN_KERNELS

// The addend is one row, or has the shape of `out`, and may be `out` itself.
inline std::optional<Tensor> multiply_into(Tensor out, Tensor left, Tensor right,
                                           OptionalTensor addend) {
  const Matrix a = checked(left.input_matrix()), b = right.input_matrix();
  const Product product{checked(out.matrix(), a.rows, b.cols), a, checked(b, a.cols, b.cols),
                        addend.ndim == 1 ? checked(addend.matrix(), 1, b.cols).repeated(a.rows)
                                         : checked(addend.input_matrix(), a.rows, b.cols)};
  // Torch's libraries take no factors of different dtypes.
  if (a.dtype == b.dtype && !is_within_product_limit(b.dtype, a.rows, a.cols, b.cols)) return {};
  prefer_huge_pages(out.data, out.end);
  multiply(product);
  return out;
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT_AS(multiply, multiply_into)
