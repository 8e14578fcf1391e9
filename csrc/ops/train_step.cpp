// A whole training step: forward, loss, backward, clipping and the update.
#include "../train/pass.h"

TORCHNN_BEGIN_KERNELS

// Up to this many rows, plain SGD adds g^T x straight to a weight, and no gradient is ever stored.
constexpr Index kMostRowsForFactors = 32;
// Where torch's libraries multiply faster than we do, they make up for autograd from this size on.
constexpr double kProductWorthALibrary = 1 << 27;

inline bool fits(const std::vector<Layer>& layers, const Criterion& criterion, const View& x,
                 const View& target) {
  if (!is_float(x.dtype) || x.ndim == 0 || x.ndim > Pool::kMostDims || layers.empty()) return false;
  Index shape[Pool::kMostDims];
  std::copy_n(x.shape, x.ndim, shape);
  const View hidden{nullptr, nullptr, x.dtype, x.ndim, shape};
  const Index rows = x.size(0, x.ndim - 1);
  Index& width = shape[x.ndim - 1];
  for (const Layer& layer : layers) {
    const Index after = layer.width_after(hidden);
    const bool is_for_library = layer.kind == Kind::dense &&
                                double(rows) * width * after > kProductWorthALibrary &&
                                !is_within_product_limit(x.dtype, rows, width, after);
    if (!after || is_for_library) return false;
    width = after;
  }
  return criterion.takes(hidden, target);
}

// What clip_grad_norm_ multiplies the gradients by.
inline double clipping_scale(const Pass& pass, double max_norm) {
  double square = 0;
  for (const Pass::Gradient& gradient : pass.gradients) {
    if (gradient.whole) square += map_sum([&](Vec g) { return g * g; }, gradient.whole);
  }
  return std::min(max_norm / (std::sqrt(square) + 1e-6), 1.0);  // NaN passes through
}

// A frozen parameter's group is -1. Returns the loss, or is empty and has changed nothing.
inline std::optional<Tensor> train_step(Tensor x, Tensor target, std::vector<LayerSpec> layer_specs,
                                        CriterionSpec criterion_spec,
                                        std::vector<Parameter> parameters, Groups groups,
                                        std::optional<double> max_norm, TensorSource draw_key,
                                        Pool* pool) {
  std::vector<Layer> layers;
  layers.reserve(layer_specs.size());
  for (const LayerSpec& spec : layer_specs) layers.emplace_back(spec, parameters);
  const Criterion criterion(criterion_spec);
  if (!fits(layers, criterion, x, target)) return {};
  for (const Parameter& parameter : parameters) {
    if (std::get<1>(parameter) >= 0 && !Update::is_fit(parameter, groups)) return {};
  }
  const auto update_of = [&](Index i) {
    return Update(parameters[i], *groups[std::get<1>(parameters[i])]);
  };

  std::vector<int> uses(parameters.size());
  for (const Layer& layer : layers) {
    if (layer.weight.is_trained) ++uses[layer.weight.number];
  }
  std::vector<bool> wants_factors(parameters.size());
  if (!max_norm && x.dtype == kRealDtype && x.size(0, x.ndim - 1) <= kMostRowsForFactors) {
    for (std::size_t i = 0; i < uses.size(); ++i) {
      wants_factors[i] = uses[i] == 1 && update_of(i).plain_rate();
    }
  }

  if (!x.is_contiguous()) x.make_contiguous();
  for (Layer& layer : layers) {
    if (layer.dropout_p != 0) layer.dropout_key = draw_key();
  }
  Tensor loss = Tensor::empty(x.dtype, {});
  Pool spare;  // for a second Python thread that calls the same step
  const Pool::Step scope(pool->is_busy() ? spare : *pool);
  Pass pass(layers, criterion, x, target, wants_factors);
  write_scalar(read_scalar(pass.loss.matrix()), loss.matrix());

  for (std::size_t i = 0; i < layers.size(); ++i) layers[i].track(pass.saved[i]);
  const double scale = max_norm ? clipping_scale(pass, *max_norm) : 1;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const Pass::Gradient& gradient = pass.gradients[i];
    if (gradient.whole) update_of(i).apply(gradient.whole, scale);
    if (!gradient.g) continue;
    const Real rate = Real(*update_of(i).plain_rate());
    map([rate](Vec g) { return rate * g; }, outputs(gradient.g), gradient.g);
    const Matrix weight = std::get<0>(parameters[i]).matrix();
    multiply({weight, gradient.g.matrix().transposed(), gradient.x.matrix(), weight});
  }
  return loss;
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(train_step)
