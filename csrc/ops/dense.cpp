// y = x W^T + b.
#include "../gemm/layer.h"

TORCHNN_BEGIN_KERNELS

inline std::optional<Tensor> dense(Tensor x, Tensor weight, OptionalTensor bias) {
  const Index rows = x.size(0, x.last_dim()), width = x.size(x.last_dim(), x.ndim);
  Product product = layer_product(weight, bias, rows, width);
  if (!is_within_product_limit(weight.dtype, rows, width, product.right.cols)) return {};
  product.left = checked(x.input_matrix());
  Tensor y = empty_features(x, product.right.cols, x.dtype);
  product.out = y.matrix();
  multiply(product);
  return y;
}

// `needs` says which of the gradients of x, the weight and the bias are wanted. With
// `is_wide`, the weight's is not rounded to half precision.
inline std::optional<std::array<Tensor, 3>> dense_backward(Tensor grad, OptionalTensor x,
                                                           OptionalTensor weight,
                                                           std::vector<bool> needs,
                                                           std::optional<bool> is_wide) {
  require(needs.size() >= 2, "needs must cover the input and the weight");
  require((weight || !needs[0]) && (x || !needs[1]), "a wanted gradient lacks its operand");
  const Matrix g = checked(grad.input_matrix());
  const SavedLayer layer(x, weight, g.rows, g.cols);
  const Dtype dtype = layer.dtype_or(grad.dtype);
  if (!is_within_product_limit(dtype, g.rows, g.cols, layer.inputs)) return {};

  Tensor grad_x, grad_weight, grad_bias;
  if (needs[0]) grad_x = empty_features(grad, layer.inputs, dtype);
  if (needs[1])
    grad_weight =
        Tensor::empty(is_wide.value_or(false) ? kRealDtype : dtype, {g.cols, layer.inputs});
  if (needs.size() > 2 && needs[2]) grad_bias = Tensor::empty(dtype, {g.cols});
  parameter_gradients(g, layer.x, grad_weight.matrix(), grad_bias.matrix());
  if (grad_x) multiply({grad_x.matrix(), g, layer.weight});
  return std::array{std::move(grad_x), std::move(grad_weight), std::move(grad_bias)};
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(dense)
TORCHNN_EXPORT(dense_backward)
