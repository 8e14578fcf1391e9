// One stage of a network in a training step: what it takes, its forward pass, and the parts of its
// backward pass that need no other layer. pass.h chains those.
#pragma once

#include "../gemm/layer.h"
#include "../loops/row_norm.h"
#include "../ops/batch_norm.cpp"
#include "../ops/dropout.cpp"
#include "../ops/optim.cpp"
#include "../ops/softmax.cpp"

TORCHNN_BEGIN_KERNELS

// BatchNorm's running mean, variance and count, its momentum, and whether it trains.
using BatchState =
    std::tuple<OptionalTensor, OptionalTensor, OptionalTensor, std::optional<double>, bool>;
// A norm's features and eps, and what only BatchNorm has.
using NormSpec = std::tuple<Index, double, std::optional<BatchState>>;
// The kind; the numbers of the weight and the bias among the parameters, or -1; the activation and
// the probability of the dropout that follow; and for a norm its spec.
using LayerSpec =
    std::tuple<std::string_view, Index, Index, std::string_view, double, std::optional<NormSpec>>;

// "plain" has only an activation or a dropout.
enum class Kind { dense, layer_norm, rms_norm, batch_norm, softmax, plain };

// A "head" is the Dense layer of a DenseCrossEntropy, which promises not to hold all its logits at
// once. With more logits than this, the step declines.
constexpr Index kMostHeadLogits = 1 << 21;

inline Kind kind_named(std::string_view name) {
  if (name == "dense" || name == "head") return Kind::dense;
  if (name == "layer") return Kind::layer_norm;
  if (name == "rms") return Kind::rms_norm;
  if (name == "batch") return Kind::batch_norm;
  if (name == "softmax" || name == "row_softmax") return Kind::softmax;
  require(name == "plain", "unknown kind of layer");
  return Kind::plain;
}

// A weight or a bias. The view is empty if the layer has none.
struct Operand : View {
  Index number = -1;
  bool is_trained = false;

  Operand(Index given, const std::vector<Parameter>& parameters) : number(given) {
    if (number < 0) return;
    static_cast<View&>(*this) = std::get<0>(parameters.at(number));
    is_trained = std::get<1>(parameters[number]) >= 0;
  }
};

struct Layer {
  std::string_view name;
  Kind kind;
  Operand weight, bias;
  std::string_view activation_name;
  Activation activation;
  double dropout_p;
  Tensor dropout_key{};
  const std::optional<NormSpec>& norm;

  // What forward leaves for backward.
  struct Saved {
    Tensor output;
    Tensor other;  // a norm's statistics, or the input of a Dense layer's activation
  };

  Layer(const LayerSpec& spec, const std::vector<Parameter>& parameters)
      : name(std::get<0>(spec)),
        kind(kind_named(name)),
        weight(std::get<1>(spec), parameters),
        bias(std::get<2>(spec), parameters),
        activation_name(std::get<3>(spec)),
        activation(activation_named(activation_name)),
        dropout_p(std::get<4>(spec)),
        norm(std::get<5>(spec)) {
    require(is_norm() == bool(norm) && (kind == Kind::batch_norm) == (norm && std::get<2>(*norm)),
            "a layer has the wrong options");
    const bool takes_activation = kind != Kind::softmax;
    const bool takes_dropout = is_norm() || (kind == Kind::plain && !activation);
    require((takes_activation || !activation) && (takes_dropout || dropout_p == 0),
            "a layer has an activation or a dropout that its kind does not apply");
  }

  bool is_norm() const {
    return kind == Kind::layer_norm || kind == Kind::rms_norm || kind == Kind::batch_norm;
  }
  bool is_trained() const { return weight.is_trained || bias.is_trained; }
  const BatchState& batch_state() const { return *std::get<2>(*norm); }
  bool measures_batch() const { return kind == Kind::batch_norm && std::get<4>(batch_state()); }

  // The size of the last dimension after this layer, or 0 if x does not fit. Reads no values.
  Index width_after(const View& x) const {
    const Index width = x.shape[x.ndim - 1];
    const auto is_vector = [&](const View& vector, Index size) {
      return !vector || (vector.dtype == x.dtype && vector.ndim == 1 && vector.shape[0] == size);
    };
    // These two work on dimension 1, which is the last only in a matrix.
    if ((name == "head" || name == "row_softmax") && x.ndim != 2) return 0;
    if (kind == Kind::dense) {
      bool fits = weight.dtype == x.dtype && weight.ndim == 2 && weight.shape[1] == width;
      fits = fits && (name != "head" || x.shape[0] * weight.shape[0] <= kMostHeadLogits);
      return fits && is_vector(bias, weight.shape[0]) ? weight.shape[0] : 0;
    }
    if (!is_norm()) return width;
    const Index features = std::get<0>(*norm);
    bool fits = is_vector(weight, features) && is_vector(bias, features);
    fits &= dropout_p == 0 || x.numel() < Index(1) << 32;
    if (kind != Kind::batch_norm) return fits && width == features ? width : 0;
    const auto& [mean, variance, count, momentum, is_training] = batch_state();
    fits &= x.ndim == 2 && width == features && (!is_training || x.shape[0] > 1);
    fits &= is_vector(mean, features) && is_vector(variance, features);
    fits &= bool(mean) == bool(variance);
    return fits && (!count || (count.dtype == Dtype::int64 && !count.ndim)) ? width : 0;
  }

  // `first_row` is where x starts in the whole batch.
  Saved forward(const Tensor& x, Index first_row) const {
    if (kind == Kind::dense) return dense_forward(x);
    if (kind == Kind::softmax) return {softmax(x.alias(), -1), {}};
    if (is_norm()) return norm_forward(x, first_row);
    if (!activation) return {drop(x, first_row), {}};
    Tensor y = x.empty_like();
    activation.forward(y, x);
    return {std::move(y), {}};
  }

  // A lone dropout's pass, forward or backward.
  Tensor drop(const Tensor& x, Index first_row) const {
    return dropout(x.alias(), Key(*this, x, first_row).tensor(), dropout_p);
  }

  // What the backward pass of a Dense layer's or a lone activation reads.
  const Tensor& gate(const Tensor& x, const Saved& saved) const {
    if (!activation.backward_reads_input()) return saved.output;
    return kind == Kind::dense ? saved.other : x;
  }

  // A norm's gradients of x, the weight and the bias.
  std::array<Tensor, 3> norm_backward(Tensor grad, const Tensor& x, const Saved& saved,
                                      Index first_row, bool needs_x) const {
    const Key key(*this, x, first_row);
    const std::vector<bool> needs{needs_x, weight.is_trained, bias.is_trained};
    if (kind == Kind::batch_norm) {
      return batch_norm_backward(std::move(grad), x.alias(), weight, bias, saved.other.alias(), 0,
                                 activation_name, needs, measures_batch(), key.fused())
          .value();
    }
    const auto backward =
        kind == Kind::layer_norm ? RowNorm<true>::backward : RowNorm<false>::backward;
    return backward(std::move(grad), x.alias(), weight, bias, saved.other.alias(), 0,
                    activation_name, needs, key.fused())
        .value();
  }

  // Moves BatchNorm's running statistics.
  void track(const Saved& saved) const {
    if (!measures_batch()) return;
    const auto& [mean, variance, count, momentum, _] = batch_state();
    if (mean)
      track_batch(saved.other.alias(), mean.alias(), variance.alias(), View(count), momentum);
  }

 private:
  // The dropout's key for part of a batch. A mask depends on the sum of the key's first number and
  // an element's index, so a part gets its share of the whole batch's mask by moving that number.
  struct Key {
    Index numbers[2] = {};
    double p;

    Key(const Layer& layer, const View& x, Index first_row) : p(layer.dropout_p) {
      if (p == 0) return;
      const auto key = read_dropout_key(layer.dropout_key);
      numbers[0] = key[0] + first_row * x.shape[x.ndim - 1], numbers[1] = key[1];
    }
    Tensor tensor() const {
      static constexpr Index kSize = 2, kStride = 1;
      char* const data = reinterpret_cast<char*>(const_cast<Index*>(numbers));
      return Tensor({data, data + sizeof numbers, Dtype::int64, 1, &kSize, &kStride});
    }
    FusedDropout fused() const { return p == 0 ? FusedDropout() : std::tuple{tensor(), p}; }
  };

  Saved dense_forward(const Tensor& x) const {
    const Matrix input = x.matrix();
    Product product = layer_product(weight, bias, input.rows, input.cols);
    Saved saved{empty_features(x, product.right.cols, x.dtype), {}};
    if (activation.backward_reads_input()) {
      saved.other = saved.output.empty_like();
      product.pre_activation = saved.other.matrix();
    }
    product.left = input, product.out = saved.output.matrix(), product.activation = activation;
    multiply(product);
    return saved;
  }

  Saved norm_forward(const Tensor& x, Index first_row) const {
    const double eps = std::get<1>(*norm);
    const Key key(*this, x, first_row);
    NormResults results;
    if (kind == Kind::batch_norm) {
      const View mean = measures_batch() ? View() : View(std::get<0>(batch_state()));
      const View variance = measures_batch() ? View() : View(std::get<1>(batch_state()));
      results =
          batch_norm(x.alias(), weight, bias, eps, activation_name, mean, variance, key.fused());
    } else {
      const auto compute =
          kind == Kind::layer_norm ? RowNorm<true>::forward : RowNorm<false>::forward;
      results = compute(x.alias(), weight, bias, eps, activation_name, key.fused());
    }
    return {std::move(results.value()[0]), std::move(results.value()[1])};
  }
};

TORCHNN_END_KERNELS
