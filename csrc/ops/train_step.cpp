// A whole training step: forward, loss, backward, clipping and the update.
#include "../train/batch.h"

TORCHNN_BEGIN_KERNELS

// Up to this many rows, plain SGD adds g^T x straight to a weight, and never stores its gradient.
constexpr Index kMostRowsForFactors = 32;
// Above this many multiply-adds, a product that belongs to torch's libraries gains more there than
// autograd costs, so the step declines.
constexpr double kProductWorthALibrary = 1 << 27;

// The width of the network's output, or 0 if anything does not fit.
inline Index output_width(const std::vector<Layer>& layers, const Criterion& criterion,
                          const View& x, const View& target) {
  if (!is_float(x.dtype) || x.ndim == 0 || x.ndim > Pool::kMostDims || layers.empty()) return 0;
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
    if (!after || is_for_library) return 0;
    width = after;
  }
  return criterion.takes(hidden, target) ? width : 0;
}

// What clip_grad_norm_ multiplies the gradients by.
inline double clipping_scale(Batch& batch, Index parameters, double max_norm) {
  double square = 0;
  for (Index i = 0; i < parameters; ++i) {
    const Tensor& gradient = batch.gradient(i);
    if (gradient) square += map_sum([&](Vec g) { return g * g; }, gradient);
  }
  const double norm = std::abs(batch.scale) * std::sqrt(square);
  return std::min(max_norm / (norm + 1e-6), 1.0);  // NaN passes through
}

// weight += rate g^T x
inline void add_factors(const Matrix& weight, const Pass::Gradient& gradient, Real rate) {
  map([rate](Vec g) { return rate * g; }, outputs(gradient.g), gradient.g);
  multiply({weight, gradient.g.matrix().transposed(), gradient.x.matrix(), weight});
}

// Whether any two overlap, as a decoder's weight does that is a view of its encoder's.
inline bool share_memory(const std::vector<Parameter>& parameters) {
  std::vector<std::pair<const char*, const char*>> spans;
  spans.reserve(parameters.size());
  for (const Parameter& p : parameters) spans.emplace_back(std::get<0>(p).data, std::get<0>(p).end);
  std::sort(spans.begin(), spans.end());
  const auto overlap = [](auto a, auto b) { return a.second > b.first; };
  return std::adjacent_find(spans.begin(), spans.end(), overlap) != spans.end();
}

// Calls function(number) for each parameter. Threads take them in `shares` runs, which hold about
// equally many elements.
template <class Function>
void for_each_parameter(const std::vector<Parameter>& parameters, Index shares,
                        const Function& function) {
  Index total = 0;
  for (const Parameter& p : parameters) total += std::get<0>(p).numel();
  const auto take = [&](Index begin, Index end) {
    for (Index i = 0, before = 0; i < Index(parameters.size()); ++i) {
      const Index size = std::get<0>(parameters[i]).numel(),
                  share = (before + size / 2) * shares / total;
      if (begin <= share && share < end) function(i);
      before += size;
    }
  };
  // Outside a parallel loop, a large parameter's own loop can use all the threads.
  shares > 1 ? parallel_for(shares, 1, take) : take(0, 1);
}

// A frozen parameter's group is -1. Returns the loss. If an operand does not fit, it declines and
// has changed nothing.
inline std::optional<Tensor> train_step(Tensor x, Tensor target, std::vector<LayerSpec> layer_specs,
                                        CriterionSpec criterion_spec,
                                        std::vector<Parameter> parameters, Groups groups,
                                        std::optional<double> max_norm, TensorSource draw_key,
                                        StepMemory* memory) {
  std::vector<Layer> layers;
  layers.reserve(layer_specs.size());
  for (const LayerSpec& spec : layer_specs) layers.emplace_back(spec, parameters);
  const Criterion criterion(criterion_spec);
  const Index width = output_width(layers, criterion, x, target);
  if (!width) return {};
  for (const Parameter& parameter : parameters) {
    if (!std::get<0>(parameter) || std::get<0>(parameter).is_negated()) return {};
    if (std::get<1>(parameter) >= 0 && !Update::is_fit(parameter, groups)) return {};
  }
  const auto update_of = [&](Index i) {
    return Update(parameters[i], *groups[std::get<1>(parameters[i])]);
  };

  const Index count = parameters.size();
  std::vector<bool> wants_factors(count);
  if (!max_norm && x.dtype == kRealDtype && x.size(0, x.ndim - 1) <= kMostRowsForFactors) {
    std::vector<int> uses(count);
    for (const Layer& layer : layers) {
      const Index i = layer.weight.number;
      if (layer.weight.is_trained) wants_factors[i] = ++uses[i] == 1 && update_of(i).plain_rate();
    }
  }

  if (!x.is_contiguous()) x.make_contiguous();
  for (Layer& layer : layers) {
    if (layer.dropout_p != 0) layer.dropout_key = draw_key();
  }
  // A second Python thread that calls the same step gets memory of its own.
  const std::unique_lock lock(memory->in_use, std::try_to_lock);
  const auto spare = lock ? nullptr : std::make_unique<StepMemory>();
  Batch batch(layers, criterion, x, target, width, wants_factors, (lock ? *memory : *spare).pools);
  Tensor loss = scalar_tensor(batch.loss(), x.dtype);

  const Pass& first = batch.passes()[0];
  for (std::size_t i = 0; i < layers.size(); ++i) layers[i].track(first.saved[i]);
  const double scale = batch.scale * (max_norm ? clipping_scale(batch, count, *max_norm) : 1);
  const auto update = [&](Index i) {
    if (const Tensor& gradient = batch.gradient(i)) update_of(i).apply(gradient, scale);
    if (!first.gradients[i].g) return;
    add_factors(std::get<0>(parameters[i]).matrix(), first.gradients[i],
                Real(*update_of(i).plain_rate()));
  };
  const Index parts = batch.passes().size();
  for_each_parameter(parameters, parts > 1 && !share_memory(parameters) ? parts : 1, update);
  return loss;
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(train_step)
