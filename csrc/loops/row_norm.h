// Norms along the last dimension: LayerNorm, which subtracts the mean, and RMSNorm, which does not.
#pragma once

#include "norm.h"

TORCHNN_BEGIN_KERNELS

struct TwoVecs {
  Vec first, second;
};

// The means over a row of the two terms that `terms(col)` gives.
template <class Terms>
TORCHNN_INLINE std::array<Real, 2> row_means(Index cols, const Terms terms) {
  constexpr Index kRun = 32 * kLanes;
  const Index whole = cols & -kLanes;
  CompensatedSum<Vec> first, second;
  for (Index c = 0; c < whole;) {
    TwoVecs even{}, odd{};  // two of each, so that an addition need not wait for the last one
    const Index stop = std::min(whole, c + kRun);
    for (; c + kLanes < stop; c += 2 * kLanes) {
      const TwoVecs a = terms(c), b = terms(c + kLanes);
      even.first += a.first, even.second += a.second, odd.first += b.first, odd.second += b.second;
    }
    if (c < stop) {
      const TwoVecs a = terms(c);
      even.first += a.first, even.second += a.second, c += kLanes;
    }
    first.add(even.first + odd.first), second.add(even.second + odd.second);
  }
  if (whole < cols) {
    const TwoVecs a = terms(whole);
    const Ints present = first_lanes(cols - whole);
    first.total += present ? a.first : Vec{}, second.total += present ? a.second : Vec{};
  }
  return {sum_lanes(first.total)[0] / Real(cols), sum_lanes(second.total)[0] / Real(cols)};
}

template <bool kCenters>
struct RowNorm {
  static constexpr Index kStatistics = kCenters ? 3 : 1;

  // From x to n, for one row.
  struct Normalizer {
    Real inverse_std, mean = 0, rest = 0;

    TORCHNN_INLINE Normalizer(const Tile statistics, Index row)
        : inverse_std(*statistics.at(kInverseStd, row)) {
      if (kCenters) mean = *statistics.at(kMean, row), rest = *statistics.at(kMeanRest, row);
    }
    TORCHNN_INLINE Vec operator()(Vec x) const {
      return (kCenters ? x - mean - rest : x) * inverse_std;
    }
  };

  static Table parameters_of(const View& weight, const View& bias, Index cols) {
    Table parameters(2, cols);
    parameters.set(0, weight, cols, 1), parameters.set(1, bias, cols);
    return parameters;
  }

  // The squares are taken about a first mean, so that they do not cancel. Each pass covers all the
  // slab's rows, which lets the processor overlap their divisions and square roots.
  static void measure(const Slab slab, const Tile x, const Tile statistics, Real eps) {
    for (Index r = 0; kCenters && r < slab.rows; ++r) {
      const auto value = [&](Index c) { return TwoVecs{load_streaming(x.at(r, c)), {}}; };
      *statistics.at(kMean, slab.row + r) = row_means(slab.cols, value)[0];
    }
    for (Index r = 0; r < slab.rows; ++r) {
      const Real mean = kCenters ? *statistics.at(kMean, slab.row + r) : 0;
      const auto [rest, square] = row_means(slab.cols, [&](Index c) {
        const Vec d = load(x.at(r, c)) - mean;
        return TwoVecs{d, d * d};
      });
      if (kCenters) *statistics.at(kMeanRest, slab.row + r) = rest;
      const Real variance = kCenters ? std::max<Real>(square - rest * rest, 0) : square;
      *statistics.at(kInverseStd, slab.row + r) = variance + eps;
    }
    Real* const inverse_std = statistics.at(kInverseStd, slab.row);
    for (Index r = 0; r < slab.rows; ++r) inverse_std[r] = 1 / std::sqrt(inverse_std[r]);
  }

  // Not inlined, so that backward computes the very bits that forward did.
  TORCHNN_NOINLINE static void affine(const Slab slab, const Tile statistics, const Tile parameters,
                                      const Tile x, const Tile z) {
    for (Index r = 0; r < slab.rows; ++r) {
      const Normalizer normalize(statistics, slab.row + r);
      for (Index c = 0; c < slab.cols; c += kLanes) {
        const Vec n = normalize(load(x.at(r, c)));
        store(z.at(r, c), n * load(parameters.at(0, c)) + load(parameters.at(1, c)));
      }
    }
  }

  static std::array<Tensor, 2> forward(Tensor input, OptionalTensor weight, OptionalTensor bias,
                                       double eps, std::string_view activation_name) {
    const Activation* activation = activation_named(activation_name);
    const Stack x{checked(input.input_matrix()), 1, 0};
    const Table parameters = parameters_of(weight, bias, x.first.cols);
    Tensor output = Tensor::empty(input.dtype, input.shape, input.ndim);
    Tensor saved = Tensor::empty(kRealDtype, {kStatistics, x.first.rows});
    const Stack y{output.matrix(), 1, 0};
    const Tile statistics = rows_of(saved.matrix());
    for_each_slab(x, false, [&](const Slab& slab) {
      const Tile values = read(slab.of(x), slab.scratch[0]);
      measure(slab, values, statistics, Real(eps));
      write_output(slab, values, y, activation,
                   [&](Tile from, Tile to) { affine(slab, statistics, parameters, from, to); });
    });
    return {std::move(output), std::move(saved)};
  }

  // With h = g w: dx = (h - mean(h) - n mean(h n)) inverse_std. RMSNorm has no mean(h).
  static void differentiate(const Slab slab, const Tile statistics, const Real* weight,
                            const Tile x, const Tile g, const Tile dx) {
    for (Index r = 0; r < slab.rows; ++r) {
      const Normalizer normalize(statistics, slab.row + r);
      const auto [offset, slope] = row_means(slab.cols, [&](Index c) {
        const Vec h = load_streaming(g.at(r, c)) * load(weight + c);
        return TwoVecs{h, h * normalize(load_streaming(x.at(r, c)))};
      });
      for (Index c = 0; c < slab.cols; c += kLanes) {
        const Vec grad = load(g.at(r, c)), n = normalize(load(x.at(r, c)));
        const Vec h = grad * load(weight + c);
        store(dx.at(r, c), ((kCenters ? h - offset : h) - n * slope) * normalize.inverse_std);
        add_to(slab.sums[0] + c, grad * n), add_to(slab.sums[1] + c, grad);
      }
    }
  }

  static std::array<Tensor, 3> backward(Tensor upstream, Tensor input, OptionalTensor weight,
                                        OptionalTensor bias, Tensor saved, double /* eps */,
                                        std::string_view activation_name, std::vector<bool> needs) {
    require(needs.size() == 3, "needs must cover the input, the weight and the bias");
    const Activation* activation = activation_named(activation_name);
    const Stack x{checked(input.input_matrix()), 1, 0};
    const Index rows = x.first.rows, cols = x.first.cols;
    const Stack grad{checked(upstream.input_matrix(), rows, cols), 1, 0};
    const Table parameters = parameters_of(weight, bias, cols);
    const Table statistics(checked(saved.matrix(), kStatistics, rows));
    Tensor grad_x = needs[0] ? Tensor::empty(input.dtype, input.shape, input.ndim) : Tensor();
    const Stack dx{grad_x.matrix(), 1, 0};
    const Table sums = for_each_slab(x, true, [&](const Slab& slab) {
      const Tile values = read(slab.of(x), slab.scratch[0]);
      const Tile g = read_gradient(slab, values, grad, activation, [&](Tile from, Tile to) {
        affine(slab, statistics, parameters, from, to);
      });
      const Tile result = dx ? tile_for(slab.of(dx), slab.scratch[2]) : Tile{slab.scratch[2], 0};
      differentiate(slab, statistics, parameters[0], values, g, result);
      if (dx) write(result, slab.of(dx));
    });
    return norm_gradients(std::move(grad_x), sums, cols, weight, needs);
  }
};

TORCHNN_END_KERNELS
