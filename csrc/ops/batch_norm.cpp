// y = (x - mean) / sqrt(variance + eps) w + b, with the mean and variance of each channel.
#pragma once

#include "../loops/norm.h"

TORCHNN_BEGIN_KERNELS

// Vectors run across the channels, or with kAlongPositions along one channel's positions. A
// channel is then a column or a row of each matrix of a stack.
template <bool kAlongPositions>
struct BatchNorm {
  static Stack stack_of(Tensor& tensor) {
    Stack stack = tensor.input_stack(1, 2);
    check_dtype(tensor.dtype);
    if (kAlongPositions) stack.first = stack.first.transposed();
    const bool has_few_positions = stack.first.rows < std::min<Index>(4, stack.count);
    return !kAlongPositions && has_few_positions ? stack.regrouped() : stack;
  }
  static Index channels(const Stack& x) { return kAlongPositions ? x.first.rows : x.first.cols; }
  static Index count(const Stack& x) { return x.count * x.first.rows * x.first.cols / channels(x); }

  // The values of a number that each channel has, at a place in a slab.
  TORCHNN_INLINE static Vec at(const Real* numbers, const Slab& slab, Index r, Index c) {
    return kAlongPositions ? splat(numbers[slab.row + r]) : load(numbers + c);
  }

  static constexpr Sums kSums = kAlongPositions ? Sums::of_rows : Sums::of_columns;

  // Adds the two terms that `terms(r, c)` gives to their channels' sums.
  template <class Terms>
  TORCHNN_INLINE static void add_up(const Slab& slab, const Terms terms) {
    for (Index r = 0; r < slab.rows; ++r) {
      if constexpr (kAlongPositions) {
        const auto [first, second] = row_sums(slab.cols, [&](Index c) { return terms(r, c); });
        slab.sums[0][slab.row + r] += first, slab.sums[1][slab.row + r] += second;
      } else {
        for (Index c = 0; c < slab.cols; c += kLanes) {
          const TwoVecs both = terms(r, c);
          add_to(slab.sums[0] + c, both.first), add_to(slab.sums[1] + c, both.second);
        }
      }
    }
  }

  // Moves each channel's mean from where it is to that of x, and sets its variance. Returns whether
  // every move was small beside the spread. If not, the variance has lost digits to cancellation.
  static bool recenter(const Stack& x, const Table& statistics) {
    const Table sums = for_each_slab(x, kSums, [&](const Slab slab) {
      const Tile values = read_ragged(slab.of(x), slab.scratch[0]);
      const Real* const mean = statistics[kMean];
      add_up(slab, [&](Index r, Index c) {
        const Vec d = load_streaming(values.at(r, c)) - at(mean, slab, r, c);
        return TwoVecs{d, d * d};
      });
    });
    const Real terms = Real(count(x));
    Ints large_moves{};
    for (Index c = 0; c < channels(x); c += kLanes) {
      Vec mean = load(statistics[kMean] + c), move = load(sums[0] + c) / terms;
      const Vec variance = max(Vec{}, load(sums[1] + c) / terms - move * move);
      const Ints is_large = move * move > kMostCancellation * variance;
      large_moves |= is_large & first_lanes(channels(x) - c);
      carry(mean, move);
      store(statistics[kMean] + c, mean), store(statistics[kMeanRest] + c, move);
      store(statistics[kVariance] + c, variance);
    }
    return !any_lane(large_moves);
  }

  // A few values nearly always guess the mean well enough that one pass over the others will do.
  static void measure(const Stack& x, const Table& statistics) {
    Matrix sample = x.first;
    Index& length = kAlongPositions ? sample.cols : sample.rows;
    length = std::min<Index>(length, kAlongPositions ? 64 : 8);
    recenter({sample, 1, 0}, statistics);
    if (!recenter(x, statistics)) recenter(x, statistics);
  }

  // z = (x - mean) scale + shift. Its rows are the scale and the shift.
  static Table line_of(const Table& statistics, const View& weight, const View& bias, Index size) {
    Table line(2, size);
    line.set(0, weight, size, 1), line.set(1, bias, size);
    for (Index c = 0; c < size; c += kLanes) {
      store(line[0] + c, load(line[0] + c) * load(statistics[kInverseStd] + c));
      add_to(line[1] + c, -load(statistics[kMeanRest] + c) * load(line[0] + c));
    }
    return line;
  }

  // Not inlined, so that backward computes the very bits that forward did.
  TORCHNN_NOINLINE static void affine(const Slab slab, const Real* mean, const Tile line,
                                      const Tile x, const RaggedTile z) {
    for (Index r = 0; r < slab.rows; ++r) {
      for (Index c = 0; c < slab.cols; c += kLanes) {
        const Vec d = load_streaming(x.at(r, c)) - at(mean, slab, r, c);
        z.put(r, c, d * at(line.at(0, 0), slab, r, c) + at(line.at(1, 0), slab, r, c));
      }
    }
  }

  static NormResults forward(Tensor& input, const View& weight, const View& bias, double eps,
                             const NormTail& tail, const View& mean, const View& variance) {
    require(bool(mean) == bool(variance), "a running mean and variance must come together");
    const Stack x = stack_of(input);
    const Index size = channels(x);
    const Table statistics(kVariance + 1, size);
    statistics.fill(kInverseStd, 0), statistics.fill(kMeanRest, 0);
    statistics.set(kMean, mean, size), statistics.set(kVariance, variance, size);
    if (!mean) measure(x, statistics);
    const Real unbias = mean ? 1 : Real(double(count(x)) / double(count(x) - 1));
    for (Index c = 0; c < size; ++c) {
      statistics[kInverseStd][c] = 1 / std::sqrt(statistics[kVariance][c] + Real(eps));
      statistics[kVariance][c] *= unbias;
    }

    const Table line = line_of(statistics, weight, bias, size);
    Tensor output = Tensor::empty(input.dtype, input.shape, input.ndim);
    Tensor saved = Tensor::empty(kRealDtype, {kVariance + 1, size});
    scatter(statistics, saved.matrix());
    const Stack y = stack_of(output);
    for_each_slab(x, Sums::none, [&](const Slab& slab) {
      write_output(
          slab, read_ragged(slab.of(x), slab.scratch[0]), y, tail,
          [&](Tile from, RaggedTile to) { affine(slab, statistics[kMean], line, from, to); });
    });
    return std::array{std::move(output), std::move(saved)};
  }

  // dx = (g - (x - mean) slope - offset) scale. `trend` holds the slope and the offset, if any.
  static void write_dx(const Slab slab, const Real* mean, const Real* scale, const Tile trend,
                       const Tile x, const Tile g, const Stack& dx) {
    const RaggedTile result(slab.of(dx), slab.scratch[2]);
    for (Index r = 0; r < slab.rows; ++r) {
      for (Index c = 0; c < slab.cols; c += kLanes) {
        Vec v = load(g.at(r, c));
        if (trend.data) {
          const Vec d = load(x.at(r, c)) - at(mean, slab, r, c);
          v -= d * at(trend.at(0, 0), slab, r, c) + at(trend.at(1, 0), slab, r, c);
        }
        result.put(r, c, v * at(scale, slab, r, c));
      }
    }
    write(result, slab.of(dx));
  }

  // dx = (g - mean(g) - n mean(g n)) scale in training, and g scale otherwise. The two means are
  // the gradients of b and w over the count, so in training one pass finds those and another writes
  // dx.
  static NormGradients backward(Tensor& upstream, Tensor& input, const View& weight,
                                const View& bias, const View& saved, NormTail tail,
                                const std::vector<bool>& needs, bool is_training) {
    const Stack x = stack_of(input);
    Stack grad = stack_of(upstream);
    const Index size = channels(x);
    const Table statistics(checked(saved.matrix(), kVariance + 1, size));
    const Table line = line_of(statistics, weight, bias, size);
    Tensor grad_x = needs[0] ? Tensor::empty(input.dtype, input.shape, input.ndim) : Tensor();
    const Stack dx = grad_x ? stack_of(grad_x) : Stack{};
    const auto gradient = [&](const Slab& slab, Tile values) {
      return read_gradient(slab, values, grad, tail, [&](Tile from, RaggedTile to) {
        affine(slab, statistics[kMean], line, from, to);
      });
    };

    // The tail's backward is done only once if dx can hold its result without rounding.
    const bool parks_gradient =
        is_training && (tail.activation || tail.dropout) && dx && input.dtype == kRealDtype;
    const Table sums = for_each_slab(x, kSums, [&](const Slab slab) {
      const Tile values = read_ragged(slab.of(x), slab.scratch[0]), g = gradient(slab, values);
      const Real* const mean = statistics[kMean];
      add_up(slab, [&](Index r, Index c) {
        const Vec term = load_streaming(g.at(r, c));
        return TwoVecs{term * (load_streaming(values.at(r, c)) - at(mean, slab, r, c)), term};
      });
      if (parks_gradient) scatter(g, slab.of(dx));
      if (dx && !is_training) write_dx(slab, mean, line[0], {}, values, g, dx);
    });
    if (parks_gradient) grad = dx, tail.activation = {}, tail.dropout.reset();

    const Table trend(2, size);
    const Real terms = Real(count(x));
    for (Index c = 0; c < size; c += kLanes) {
      const Vec inverse_std = load(statistics[kInverseStd] + c), sum = load(sums[1] + c);
      const Vec rest = load(statistics[kMeanRest] + c);
      store(sums[0] + c, (load(sums[0] + c) - rest * sum) * inverse_std);
      store(trend[0] + c, load(sums[0] + c) * inverse_std / terms);
      store(trend[1] + c, sum / terms - rest * load(trend[0] + c));
    }
    if (dx && is_training) {
      for_each_slab(x, Sums::none, [&](const Slab& slab) {
        const Tile values = read_ragged(slab.of(x), slab.scratch[0]);
        write_dx(slab, statistics[kMean], line[0], trend, values, gradient(slab, values), dx);
      });
    }
    return norm_gradients(std::move(grad_x), sums, size, weight, needs);
  }
};

// With fewer, adding up each row's lanes costs more than transposing does.
inline bool has_many_positions(const View& x) { return x.size(2, x.ndim) >= 32; }

// Given a mean and a variance, it uses those and not the batch's.
inline NormResults batch_norm(Tensor x, OptionalTensor weight, OptionalTensor bias, double eps,
                              std::string_view activation, OptionalTensor mean,
                              OptionalTensor variance, FusedDropout dropout) {
  const NormTail tail(activation, dropout);
  if (!tail.suits(x, x.ndim == 2)) return {};
  const auto forward = has_many_positions(x) ? BatchNorm<true>::forward : BatchNorm<false>::forward;
  return forward(x, weight, bias, eps, tail, mean, variance);
}

inline NormGradients batch_norm_backward(Tensor grad, Tensor x, OptionalTensor weight,
                                         OptionalTensor bias, Tensor statistics, double /* eps */,
                                         std::string_view activation, std::vector<bool> needs,
                                         bool is_training, FusedDropout dropout) {
  const NormTail tail(activation, dropout);
  if (!tail.suits(x, x.ndim == 2)) return {};
  require(needs.size() == 3, "needs must cover the input, the weight and the bias");
  require(grad.has_shape_of(x), "an operand has the wrong shape");
  const auto backward =
      has_many_positions(x) ? BatchNorm<true>::backward : BatchNorm<false>::backward;
  return backward(grad, x, weight, bias, statistics, tail, needs, is_training);
}

// Counts a batch, and moves the running statistics towards its own. Returns None.
inline std::optional<Tensor> track_batch(Tensor saved, Tensor mean, Tensor variance,
                                         OptionalTensor count, std::optional<double> momentum) {
  if (count && (count.dtype != Dtype::int64 || count.ndim)) return {};
  const Index cols = mean.numel();
  const Table batch(checked(saved.matrix(), kVariance + 1, cols)), running(2, cols);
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
