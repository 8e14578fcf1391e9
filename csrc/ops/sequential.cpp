// A run of Dense layers with their activations, in one call each way. Each activation is applied in
// the epilogue of the product before it, and its backward in the product that gives its gradient.
#include <memory>

#include "../gemm/layer.h"

TORCHNN_BEGIN_KERNELS

// Beyond this many hidden values Python calls the layers one by one, to free memory between them.
constexpr Index kMostHiddenValues = 1 << 18;

using Tensors = std::vector<OptionalTensor>;
using Names = std::vector<std::string_view>;

// Memory for a matrix that no caller sees. Layers take turns with two of these.
class Temporary {
 public:
  Matrix allocate(Index rows, Index cols, Dtype dtype) {
    const Index bytes = rows * cols * itemsize(dtype);
    data_.reset(new char[bytes]);
    return {data_.get(), data_.get() + bytes, rows, cols, cols, 1, dtype};
  }

 private:
  std::unique_ptr<char[]> data_;
};

// `parameters` holds each layer's weight and bias. Gives y and, with `keep`, the hidden outputs and
// then the input of each activation whose backward reads it.
inline std::optional<std::vector<Tensor>> sequential(Tensor x, Tensors parameters,
                                                     Names activations, bool keep) {
  const std::size_t depth = activations.size();
  require(depth > 0 && parameters.size() == 2 * depth, "each layer needs a weight and a bias");
  const Index rows = x.size(0, x.last_dim());
  Index width = x.size(x.last_dim(), x.ndim);
  double hidden_values = 0;
  std::vector<Product> products;
  products.reserve(depth);
  for (std::size_t i = 0; i < depth; ++i) {
    products.push_back(layer_product(parameters[2 * i], parameters[2 * i + 1], rows, width));
    products[i].activation = activation_named(activations[i]);
    const Matrix& weight = products[i].right;
    if (i > 0) hidden_values += double(rows) * width;
    if (!is_within_product_limit(weight.dtype, rows, width, weight.cols)) return {};
    width = weight.cols;
  }
  if (hidden_values > kMostHiddenValues) return {};

  std::vector<Tensor> results(keep ? depth : 1);
  Temporary hidden[2];
  Matrix input = checked(x.input_matrix());
  for (std::size_t i = 0; i < depth; ++i) {
    Product& product = products[i];
    width = product.right.cols;
    const auto allocate = [&](Tensor& result) {
      result = empty_features(x, width, x.dtype);
      return result.matrix();
    };
    // A hidden output has x's dtype whether or not it is kept, so that the results are the same.
    product.out = i + 1 == depth ? allocate(results[0])
                  : keep         ? allocate(results[i + 1])
                                 : hidden[i % 2].allocate(rows, width, x.dtype);
    if (keep && product.activation.backward_reads_input()) {
      product.pre_activation = allocate(results.emplace_back());
    }
    product.left = input;
    multiply(product);
    input = product.out;
  }
  return results;
}

// The activation that made the first layer's input, and its gate.
using InputActivation = std::optional<std::tuple<std::string_view, OptionalTensor>>;

// `needs` and the result list the gradients of x and of each layer's weight and bias. A gate is
// what an activation's backward reads. Whatever no wanted gradient reads may be None.
inline std::optional<std::vector<Tensor>> sequential_backward(Tensor grad, Tensors inputs,
                                                              Tensors weights, Tensors gates,
                                                              Names activations,
                                                              std::vector<bool> needs,
                                                              InputActivation input_activation) {
  const std::size_t depth = activations.size();
  require(depth > 0 && inputs.size() == depth && weights.size() == depth && gates.size() == depth &&
              needs.size() == 1 + 2 * depth,
          "the lists must describe the same layers");
  // No gradient need be carried below the first layer that wants one.
  std::size_t first = 0;
  while (!needs[0] && first < depth && !needs[2 * first + 1] && !needs[2 * first + 2]) ++first;
  std::vector<Tensor> grads(needs.size());
  if (first == depth) return grads;

  const Index rows = grad.size(0, grad.last_dim());
  Index width = grad.size(grad.last_dim(), grad.ndim);
  double hidden_values = 0;
  std::vector<SavedLayer> layers;  // the last layer first
  layers.reserve(depth);
  for (std::size_t i = depth; i-- > first;) {
    const SavedLayer& layer = layers.emplace_back(inputs[i], weights[i], rows, width);
    require((layer.weight || (i == first && !needs[0])) && (layer.x || !needs[2 * i + 1]),
            "a wanted gradient lacks its operand");
    if (!is_within_product_limit(layer.dtype_or(grad.dtype), rows, width, layer.inputs)) return {};
    width = layer.inputs;
    if (i > 0) hidden_values += double(rows) * width;
  }
  if (hidden_values > kMostHiddenValues) return {};

  if (const Activation last = activation_named(activations.back())) {
    require(bool(gates.back()), "an activation lacks its gate");
    Tensor before = Tensor::empty(grad.dtype, grad.shape, grad.ndim);
    last.backward(before, grad, gates.back());
    grad = std::move(before);
  }

  Temporary hidden[2];
  Matrix g = checked(grad.input_matrix());
  for (std::size_t i = depth; i-- > first;) {
    const SavedLayer& layer = layers[depth - 1 - i];
    const Dtype dtype = layer.dtype_or(grad.dtype);
    Tensor &grad_weight = grads[2 * i + 1], &grad_bias = grads[2 * i + 2];
    if (needs[2 * i + 1]) grad_weight = Tensor::empty(dtype, {g.cols, layer.inputs});
    if (needs[2 * i + 2]) grad_bias = Tensor::empty(dtype, {g.cols});
    parameter_gradients(g, layer.x, grad_weight.matrix(), grad_bias.matrix());
    if (i == first && !needs[0]) break;

    if (i == 0) grads[0] = empty_features(grad, layer.inputs, dtype);
    Product product{i > 0 ? hidden[i % 2].allocate(rows, layer.inputs, g.dtype) : grads[0].matrix(),
                    g, layer.weight};
    const auto fuse_backward = [&](std::string_view name, Tensor& gate) {
      product.activation = activation_named(name);
      if (!product.activation) return;
      require(bool(gate), "an activation lacks its gate");
      product.gate = checked(gate.input_matrix(), rows, layer.inputs);
    };
    if (i > 0) fuse_backward(activations[i - 1], gates[i - 1]);
    if (i == 0 && input_activation) std::apply(fuse_backward, *input_activation);
    multiply(product);
    g = product.out;
  }
  return grads;
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(sequential)
TORCHNN_EXPORT(sequential_backward)
TORCHNN_EXPORT_CONSTANT(most_hidden_values, kMostHiddenValues)
