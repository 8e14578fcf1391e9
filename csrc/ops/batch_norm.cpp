// y = (x - mean) / sqrt(variance + eps) w + b, with the mean and variance of each channel.
#include "../loops/norm.h"

TORCHNN_BEGIN_KERNELS

// (N, C, ...) with the channels as columns. The rows are the positions, unless those are too few.
inline Stack by_channel(Tensor& tensor) {
  const Stack stack = tensor.input_stack(1, 2);
  check_dtype(tensor.dtype);
  const bool are_few = stack.first.rows < std::min<Index>(4, stack.count);
  return are_few ? stack.regrouped() : stack;
}

// Moves each channel's mean from where it is to that of x, and sets its variance. Returns whether
// every move was small beside the spread. If not, the variance has lost digits to cancellation.
inline bool recenter(const Stack& x, const Table& statistics) {
  const Table sums = for_each_slab(x, true, [&](const Slab slab) {
    const Tile values = read(slab.of(x), slab.scratch[0]);
    const Real* const mean = statistics[kMean];
    for (Index r = 0; r < slab.rows; ++r) {
      for (Index c = 0; c < slab.cols; c += kLanes) {
        const Vec d = load_streaming(values.at(r, c)) - load(mean + c);
        add_to(slab.sums[0] + c, d), add_to(slab.sums[1] + c, d * d);
      }
    }
  });
  const Real count = Real(x.count * x.first.rows);
  Vec large_moves{};
  for (Index c = 0; c < x.first.cols; c += kLanes) {
    Vec mean = load(statistics[kMean] + c), move = load(sums[0] + c) / count;
    const Vec variance = max(Vec{}, load(sums[1] + c) / count - move * move);
    large_moves += move * move > variance ? splat(1) : Vec{};
    carry(mean, move);
    store(statistics[kMean] + c, mean), store(statistics[kMeanRest] + c, move);
    store(statistics[kVariance] + c, variance);
  }
  return sum_lanes(large_moves)[0] == 0;
}

// A few rows nearly always tell the mean well enough that one pass over the others will do.
inline void measure_channels(const Stack& x, const Table& statistics) {
  const Matrix sample = x.first.block(0, 0, std::min<Index>(x.first.rows, 24), x.first.cols);
  gather(sample.block(0, 0, 1, sample.cols), {statistics[kMean], 0});
  recenter({sample, 1, 0}, statistics);
  if (!recenter(x, statistics)) recenter(x, statistics);
}

// z = (x - mean) scale + shift.
struct ChannelAffine {
  Table terms;
  const Real *mean, *scale, *shift;

  ChannelAffine(const Table& statistics, const View& weight, const View& bias, Index cols)
      : terms(2, cols), mean(statistics[kMean]), scale(terms[0]), shift(terms[1]) {
    terms.set(0, weight, cols, 1), terms.set(1, bias, cols);
    for (Index c = 0; c < cols; c += kLanes) {
      store(terms[0] + c, load(scale + c) * load(statistics[kInverseStd] + c));
      add_to(terms[1] + c, -load(statistics[kMeanRest] + c) * load(scale + c));
    }
  }

  // Not inlined, so that backward computes the very bits that forward did.
  TORCHNN_NOINLINE void apply(const Slab slab, const Tile x, const Tile z) const {
    const Real *const m = mean, *const a = scale, *const b = shift;
    for (Index r = 0; r < slab.rows; ++r) {
      for (Index c = 0; c < slab.cols; c += kLanes) {
        store(z.at(r, c), (load_streaming(x.at(r, c)) - load(m + c)) * load(a + c) + load(b + c));
      }
    }
  }
};

// Given a mean and a variance, it uses those and not the batch's.
inline std::array<Tensor, 2> batch_norm(Tensor input, OptionalTensor weight, OptionalTensor bias,
                                        double eps, std::string_view activation_name,
                                        OptionalTensor mean, OptionalTensor variance) {
  const Activation* activation = activation_named(activation_name);
  const Stack x = by_channel(input);
  const Index cols = x.first.cols;
  const double count = double(x.count * x.first.rows), unbias = mean ? 1 : count / (count - 1);
  const Table statistics(4, cols);
  statistics.fill(kInverseStd, 0), statistics.fill(kMeanRest, 0);
  statistics.set(kMean, mean, cols), statistics.set(kVariance, variance, cols);
  if (!mean) measure_channels(x, statistics);
  for (Index c = 0; c < cols; ++c) {
    statistics[kInverseStd][c] = 1 / std::sqrt(statistics[kVariance][c] + Real(eps));
    statistics[kVariance][c] *= Real(unbias);
  }

  const ChannelAffine affine(statistics, weight, bias, cols);
  Tensor output = Tensor::empty(input.dtype, input.shape, input.ndim);
  Tensor saved = Tensor::empty(kRealDtype, {4, cols});
  scatter(statistics, saved.matrix());
  const Stack y = by_channel(output);
  for_each_slab(x, false, [&](const Slab& slab) {
    write_output(slab, read(slab.of(x), slab.scratch[0]), y, activation,
                 [&](Tile from, Tile to) { affine.apply(slab, from, to); });
  });
  return {std::move(output), std::move(saved)};
}

// dx = (g - mean(g) - n mean(g n)) scale in training, and g scale otherwise. The two means are the
// gradients of b and w over the count, so one pass finds those and a second writes dx.
inline std::array<Tensor, 3> batch_norm_backward(Tensor upstream, Tensor input,
                                                 OptionalTensor weight, OptionalTensor bias,
                                                 Tensor saved, double /* eps */,
                                                 std::string_view activation_name,
                                                 std::vector<bool> needs, bool is_training) {
  require(needs.size() == 3, "needs must cover the input, the weight and the bias");
  require(upstream.has_shape_of(input), "an operand has the wrong shape");
  const Activation* activation = activation_named(activation_name);
  const Stack x = by_channel(input);
  Stack grad = by_channel(upstream);
  const Index cols = x.first.cols;
  const Table statistics(checked(saved.matrix(), 4, cols));
  const ChannelAffine affine(statistics, weight, bias, cols);
  Tensor grad_x = needs[0] ? Tensor::empty(input.dtype, input.shape, input.ndim) : Tensor();
  const Stack dx = grad_x ? by_channel(grad_x) : Stack{};
  const auto gradient = [&](const Slab& slab, Tile values) {
    return read_gradient(slab, values, grad, activation,
                         [&](Tile from, Tile to) { affine.apply(slab, from, to); });
  };

  // The activation's backward is done only once if dx can hold its result without rounding.
  const bool parks_gradient = activation && dx && input.dtype == kRealDtype;
  const Table sums = for_each_slab(x, true, [&](const Slab slab) {
    const Tile values = read(slab.of(x), slab.scratch[0]), g = gradient(slab, values);
    const Real* const mean = affine.mean;
    for (Index r = 0; r < slab.rows; ++r) {
      for (Index c = 0; c < slab.cols; c += kLanes) {
        const Vec term = load_streaming(g.at(r, c));
        add_to(slab.sums[0] + c, term * (load_streaming(values.at(r, c)) - load(mean + c)));
        add_to(slab.sums[1] + c, term);
      }
    }
    if (parks_gradient) scatter(g, slab.of(dx));
  });
  if (parks_gradient) grad = dx, activation = nullptr;

  const Table line(2, cols);  // dx = (g - (x - mean) slope - offset) scale
  const Real count = Real(x.count * x.first.rows);
  for (Index c = 0; c < cols; c += kLanes) {
    const Vec inverse_std = load(statistics[kInverseStd] + c), sum = load(sums[1] + c);
    const Vec rest = load(statistics[kMeanRest] + c);
    store(sums[0] + c, (load(sums[0] + c) - rest * sum) * inverse_std);
    store(line[0] + c, load(sums[0] + c) * inverse_std / count);
    store(line[1] + c, sum / count - rest * load(line[0] + c));
  }
  const auto write_dx = [&](const Slab slab) {
    const Tile values = read(slab.of(x), slab.scratch[0]), g = gradient(slab, values);
    const Tile result = tile_for(slab.of(dx), slab.scratch[2]);
    const Real *const mean = affine.mean, *const scale = affine.scale;
    const Real *const slope = line[0], *const offset = line[1];
    const bool follows_batch = is_training;
    for (Index r = 0; r < slab.rows; ++r) {
      for (Index c = 0; c < slab.cols; c += kLanes) {
        Vec v = load(g.at(r, c));
        if (follows_batch) {
          v -= (load(values.at(r, c)) - load(mean + c)) * load(slope + c) + load(offset + c);
        }
        store(result.at(r, c), v * load(scale + c));
      }
    }
    write(result, slab.of(dx));
  };
  if (dx) for_each_slab(x, false, write_dx);
  return norm_gradients(std::move(grad_x), sums, cols, weight, needs);
}

// Counts a batch, and moves the running statistics towards its own. Returns None.
inline std::optional<Tensor> track_batch(Tensor saved, Tensor mean, Tensor variance,
                                         OptionalTensor count, std::optional<double> momentum) {
  if (count && (count.dtype != Dtype::int64 || count.ndim)) return {};
  const Index cols = mean.numel();
  const Table batch(checked(saved.matrix(), 4, cols)), running(2, cols);
  running.set(0, mean, cols), running.set(1, variance, cols);
  double share = momentum.value_or(0);
  if (count) {
    const std::uint64_t batches = unaligned(reinterpret_cast<std::uint64_t*>(count.data)) + 1;
    std::memcpy(count.data, &batches, sizeof batches);
    share = momentum.value_or(1 / double(Index(batches)));
  }
  for (Index i = 0; i < 2; ++i) {
    const Real* const latest = batch[i ? kVariance : kMean];
    for (Index c = 0; c < cols; ++c) {
      running[i][c] = Real((1 - share) * running[i][c] + share * latest[c]);
    }
    scatter({running[i], 0}, (i ? variance : mean).matrix());
  }
  return Tensor();
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(batch_norm)
TORCHNN_EXPORT(batch_norm_backward)
TORCHNN_EXPORT(track_batch)
