// A batch's way through a network and its loss, and back: the chain rule, without autograd.
#pragma once

#include "criterion.h"
#include "layer.h"

TORCHNN_BEGIN_KERNELS

inline void add_into(const View& sum, const View& term) {
  map([&](Vec a, Vec b) { return a + b; }, outputs(sum), sum, term);
}

class Pass {
 public:
  // A Dense weight's gradient is g^T x. With few rows its factors are far smaller than it is.
  struct Gradient {
    Tensor whole;
    Tensor g, x;  // instead, if the step asked for the factors
  };

  Tensor loss;
  std::vector<Layer::Saved> saved;  // for each layer
  std::vector<Gradient> gradients;  // for each parameter

  Pass(const std::vector<Layer>& layers, const std::vector<bool>& wants_factors)
      : layers_(layers), wants_factors_(wants_factors) {}

  // It changes nothing that Python can see, and throws for a bad label.
  void run(const Criterion& criterion, Tensor x, const Tensor& target, Index first_row) {
    x_ = std::move(x), first_row_ = first_row;
    gradients.resize(wants_factors_.size()), saved.reserve(layers_.size());
    for (const Layer& layer : layers_) {
      saved.push_back(layer.forward(input_of(saved.size()), first_row));
    }
    auto [value, grad] = criterion(saved.back().output, target);
    loss = std::move(value);
    backward(std::move(grad));
  }

 private:
  const Tensor& input_of(std::size_t i) const { return i ? saved[i - 1].output : x_; }

  void backward(Tensor grad) {
    // No gradient need be carried below the first layer that learns.
    std::size_t first = 0;
    while (first < layers_.size() && !layers_[first].is_trained()) ++first;
    bool has_slope = false;  // whether `grad` has passed this layer's activation already
    for (std::size_t i = layers_.size(); i-- > first;) {
      const Layer& layer = layers_[i];
      if (layer.activation && !layer.is_norm() && !has_slope) {
        layer.activation.backward(grad, grad, layer.gate(input_of(i), saved[i]));
      }
      has_slope = false;
      if (layer.kind == Kind::dense) {
        has_slope = i > first && layers_[i - 1].activation && !layers_[i - 1].is_norm();
        grad = dense_backward(i, std::move(grad), i > first, has_slope);
      } else if (layer.is_norm()) {
        auto grads =
            layer.norm_backward(std::move(grad), input_of(i), saved[i], first_row_, i > first);
        grad = std::move(grads[0]);
        add(layer.weight, std::move(grads[1])), add(layer.bias, std::move(grads[2]));
      } else if (layer.kind == Kind::softmax) {
        grad = softmax_backward(std::move(grad), saved[i].output.alias(), -1);
      } else if (!layer.activation) {
        grad = layer.drop(grad, first_row_);
      }
      saved[i].output = {};  // so that the next gradients reuse its memory
    }
  }

  // Gives the gradient of x if `needs_x`. With `takes_slope` it has passed the activation below.
  Tensor dense_backward(std::size_t i, Tensor grad, bool needs_x, bool takes_slope) {
    const Operand &weight = layers_[i].weight, &bias = layers_[i].bias;
    const Tensor& x = input_of(i);
    const bool keeps_factors = weight.is_trained && wants_factors_[weight.number];
    Tensor grad_weight, grad_bias, grad_x;
    if (weight.is_trained && !keeps_factors) grad_weight = Tensor::empty(x.dtype, weight.shape, 2);
    if (bias.is_trained) grad_bias = Tensor::empty(x.dtype, bias.shape, 1);
    parameter_gradients(grad.matrix(), x.matrix(), grad_weight.matrix(), grad_bias.matrix());
    add(weight, std::move(grad_weight)), add(bias, std::move(grad_bias));
    if (needs_x) {
      grad_x = x.empty_like();
      Product product{grad_x.matrix(), grad.matrix(), weight.matrix()};
      if (takes_slope) {
        product.activation = layers_[i - 1].activation;
        product.gate = layers_[i - 1].gate(input_of(i - 1), saved[i - 1]).matrix();
      }
      multiply(product);
    }
    if (keeps_factors) {
      gradients[weight.number] = {{}, std::move(grad), mapped([&](Vec v) { return v; }, x)};
    }
    return grad_x;
  }

  // A parameter that is tied gets a term from each of its layers.
  void add(const Operand& parameter, Tensor term) {
    if (!term) return;
    Tensor& sum = gradients[parameter.number].whole;
    if (sum) return add_into(sum, term);
    sum = std::move(term);
  }

  const std::vector<Layer>& layers_;
  const std::vector<bool>& wants_factors_;
  Tensor x_;
  Index first_row_ = 0;  // of x in the whole batch
};

TORCHNN_END_KERNELS
