// The products of one Dense layer, y = f(x W^T + b). With g the gradient before f:
//
//   dW = g^T x        db = sum of g's rows        dx = g W
#pragma once

#include "multiply.h"

TORCHNN_BEGIN_KERNELS

// The weight as a checked matrix of outputs x inputs, or an empty matrix if it is None.
inline Matrix weight_matrix(const View& weight, Index outputs, Index inputs) {
  require(!weight || weight.ndim == 2, "a weight must have two dimensions");
  return checked(weight.matrix(), outputs, inputs);
}

// The forward product for `width` inputs, still without its input and output.
inline Product layer_product(const View& weight, const View& bias, Index rows, Index width) {
  require(weight.ndim == 2, "a weight must have two dimensions");
  const Index outputs = weight.shape[0];
  return {{},
          {},
          weight_matrix(weight, outputs, width).transposed(),
          checked(bias.matrix(), 1, outputs).repeated(rows)};
}

// A new tensor with the leading dimensions of `like`, and `width` features.
inline Tensor empty_features(const View& like, Index width, Dtype dtype) {
  require(like.ndim > 0, "too few dimensions");
  return Tensor::empty(dtype, like.shape, like.ndim - 1, {width});
}

// The operands of a layer's backward pass. One that no wanted gradient reads may be missing.
struct SavedLayer {
  Matrix x, weight;
  Index inputs;  // 0 if both are missing

  SavedLayer(Tensor& given_x, const Tensor& given_weight, Index rows, Index outputs)
      : x(given_x.input_matrix()),
        inputs(x              ? x.cols
               : given_weight ? given_weight.matrix().cols
                              : 0) {
    x = checked(x, rows, inputs);
    weight = weight_matrix(given_weight, outputs, inputs);
  }

  // The dtype of the gradients. The upstream gradient may be float32 beside half-precision
  // operands.
  Dtype dtype_or(Dtype otherwise) const { return weight ? weight.dtype : x ? x.dtype : otherwise; }
};

// Either gradient may be missing.
inline void parameter_gradients(const Matrix& g, const Matrix& x, const Matrix& grad_weight,
                                const Matrix& grad_bias) {
  Product product{grad_weight, g.transposed(), x};
  if (grad_weight) {
    // The bias's gradient comes with the weight's, unless that is better computed transposed.
    if (!is_thin(product)) product.left_row_sums = grad_bias;
    multiply(product);
  }
  if (!grad_bias || product.left_row_sums) return;
  Real one = 1;
  multiply({grad_bias, matrix_of(&one, 1, 1).repeated(g.rows).transposed(), g});
}

TORCHNN_END_KERNELS
