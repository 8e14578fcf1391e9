// Norms along the last dimension: LayerNorm, which subtracts the mean, and RMSNorm, which does not.
#pragma once

#include "norm.h"
#include "zero_rows.h"

TORCHNN_BEGIN_KERNELS

template <class Terms>
TORCHNN_INLINE std::array<Real, 2> row_means(Index cols, const Terms terms) {
  const auto [first, second] = row_sums(cols, terms);
  return {first / Real(cols), second / Real(cols)};
}

template <bool kCenters>
struct RowNorm {
  static constexpr Index kStatistics = kCenters ? 3 : 1;

  // From x to n, for one row.
  struct Normalizer {
    Real inverse_std, mean = 0, shift = 0;

    TORCHNN_INLINE Normalizer(const Tile statistics, Index row)
        : inverse_std(*statistics.at(kInverseStd, row)) {
      if (!kCenters) return;
      mean = *statistics.at(kMean, row), shift = -*statistics.at(kMeanRest, row) * inverse_std;
    }
    TORCHNN_INLINE Vec operator()(Vec x) const {
      return kCenters ? (x - mean) * inverse_std + shift : x * inverse_std;
    }
  };

  static Table parameters_of(const View& weight, const View& bias, Index cols) {
    Table parameters(2, cols);
    parameters.set(0, weight, cols, 1), parameters.set(1, bias, cols);
    return parameters;
  }

  // The squares are taken about a guess of the mean, so that they do not cancel. The first few
  // elements nearly always guess well enough, and then one pass over the row will do.
  static void measure(const Slab slab, const Tile x, const Tile statistics, Real eps) {
    const Index sample = std::min<Index>(slab.cols, kLanes);
    const Ints is_sampled = first_lanes(sample);
    Real* const inverse_std = statistics.at(kInverseStd, slab.row);
    for (Index r = 0; r < slab.rows; ++r) {
      Real mean = 0;
      if (kCenters) mean = sum_lanes(is_sampled ? load(x.at(r, 0)) : Vec{})[0] * (1 / Real(sample));
      for (int attempt = 0; attempt < 2; ++attempt) {
        auto [move, square] = row_means(slab.cols, [&](Index c) {
          const Vec d = load_streaming(x.at(r, c)) - mean;
          return TwoVecs{d, d * d};
        });
        const Real moved = kCenters ? move * move : 0, variance = std::max<Real>(square - moved, 0);
        inverse_std[r] = variance + eps;
        if (!kCenters) break;
        carry(mean, move);
        *statistics.at(kMean, slab.row + r) = mean, *statistics.at(kMeanRest, slab.row + r) = move;
        if (moved <= kMostCancellation * variance) break;
      }
    }
    // In a loop of their own, the processor overlaps the rows' square roots and divisions.
    for (Index r = 0; r < slab.rows; ++r) inverse_std[r] = 1 / std::sqrt(inverse_std[r]);
  }

  // Not inlined, so that backward computes the very bits that forward did.
  TORCHNN_NOINLINE static void affine(const Slab slab, const Tile statistics, const Tile parameters,
                                      const Tile x, const RaggedTile z) {
    for (Index r = 0; r < slab.rows; ++r) {
      const Normalizer normalize(statistics, slab.row + r);
      for (Index c = 0; c < slab.cols; c += kLanes) {
        __builtin_prefetch(x.at(r + slab.rows, c));  // the next slab, while nothing else is read
        const Vec n = normalize(load(x.at(r, c)));
        z.put(r, c, n * load(parameters.at(0, c)) + load(parameters.at(1, c)));
      }
    }
  }

  static NormResults forward(Tensor input, OptionalTensor weight, OptionalTensor bias, double eps,
                             std::string_view activation, FusedDropout dropout) {
    const NormTail tail(activation, dropout);
    if (!tail.suits(input, true)) return {};
    const Stack x{checked(input.input_matrix()), 1, 0};
    const Table parameters = parameters_of(weight, bias, x.first.cols);
    Tensor output = Tensor::empty(input.dtype, input.shape, input.ndim);
    Tensor saved = Tensor::empty(kRealDtype, {kStatistics, x.first.rows});
    const Stack y{output.matrix(), 1, 0};
    const Tile statistics = rows_of(saved.matrix());
    for_each_slab(x, Sums::none, [&](const Slab& slab) {
      const Tile values = read_ragged(slab.of(x), slab.scratch[0]);
      measure(slab, values, statistics, Real(eps));
      write_output(slab, values, y, tail, [&](Tile from, RaggedTile to) {
        affine(slab, statistics, parameters, from, to);
      });
    });
    return std::array{std::move(output), std::move(saved)};
  }

  // With h = g w: dx = (h - mean(h) - n mean(h n)) inverse_std. RMSNorm has no mean(h).
  // Rows that are taken together share the loads and stores of the column sums.
  template <Index... kRow>
  TORCHNN_INLINE static void differentiate_rows(const Slab slab, Index first, const Tile statistics,
                                                const Real* weight, const Tile x, const Tile g,
                                                const RaggedTile dx) {
    const Normalizer normalize[] = {{statistics, slab.row + first + kRow}...};
    const auto terms = [&](Index i, Index c) {
      __builtin_prefetch(dx.at(first + i, c), 1);  // so that the pass that writes it does not wait
      const Vec h = load_streaming(g.at(first + i, c)) * load(weight + c);
      return TwoVecs{h, h * normalize[i](load_streaming(x.at(first + i, c)))};
    };
    const std::array<Real, 2> means[] = {
        row_means(slab.cols, [&](Index c) { return terms(kRow, c); })...};
    for (Index c = 0; c < slab.cols; c += kLanes) {
      const Vec w = load(weight + c), grad[] = {load(g.at(first + kRow, c))...};
      const Vec n[] = {normalize[kRow](load(x.at(first + kRow, c)))...};
      const Vec h[] = {grad[kRow] * w - (kCenters ? means[kRow][0] : 0)...};
      (dx.put(first + kRow, c, (h[kRow] - n[kRow] * means[kRow][1]) * normalize[kRow].inverse_std),
       ...);
      add_to(slab.sums[0] + c, ((grad[kRow] * n[kRow]) + ...));
      add_to(slab.sums[1] + c, (grad[kRow] + ...));
    }
  }

  static void differentiate(const Slab slab, const Tile statistics, const Real* weight,
                            const Matrix& upstream, const Tile x, const Tile g,
                            const RaggedTile dx) {
    // A row whose upstream gradient is zero must add nothing, but 0 x NaN is NaN. A row of x that
    // is not finite shows in its inverse_std.
    const auto is_left_out = [&](Index r) {
      const Real inverse_std = *statistics.at(kInverseStd, slab.row + r);
      return !(0 < inverse_std && inverse_std < kInfinity) && is_zero_row(upstream, r);
    };
    for (Index r = 0; r < slab.rows; ++r) {
      if (is_left_out(r)) {
        std::fill_n(dx.at(r, 0), slab.cols, 0);
      } else if (r + 1 < slab.rows && !is_left_out(r + 1)) {
        differentiate_rows<0, 1>(slab, r++, statistics, weight, x, g, dx);
      } else {
        differentiate_rows<0>(slab, r, statistics, weight, x, g, dx);
      }
    }
  }

  static NormGradients backward(Tensor upstream, Tensor input, OptionalTensor weight,
                                OptionalTensor bias, Tensor saved, double /* eps */,
                                std::string_view activation, std::vector<bool> needs,
                                FusedDropout dropout) {
    require(needs.size() == 3, "needs must cover the input, the weight and the bias");
    const NormTail tail(activation, dropout);
    if (!tail.suits(input, true)) return {};
    const Stack x{checked(input.input_matrix()), 1, 0};
    const Index rows = x.first.rows, cols = x.first.cols;
    const Stack grad{checked(upstream.input_matrix(), rows, cols), 1, 0};
    const Table parameters = parameters_of(weight, bias, cols);
    const Table statistics(checked(saved.matrix(), kStatistics, rows));
    Tensor grad_x = needs[0] ? Tensor::empty(input.dtype, input.shape, input.ndim) : Tensor();
    const Stack dx{grad_x.matrix(), 1, 0};
    const Table sums = for_each_slab(x, Sums::of_columns, [&](const Slab& slab) {
      if (is_zero(slab.of(grad))) {
        std::fill_n(slab.scratch[2], padded(cols), 0);
        if (dx) scatter({slab.scratch[2], 0}, slab.of(dx));
        return;
      }
      const Tile values = read_ragged(slab.of(x), slab.scratch[0]);
      const Tile g = read_gradient(slab, values, grad, tail, [&](Tile from, RaggedTile to) {
        affine(slab, statistics, parameters, from, to);
      });
      const RaggedTile result =
          dx ? RaggedTile(slab.of(dx), slab.scratch[2]) : RaggedTile::whole({slab.scratch[2], 0});
      differentiate(slab, statistics, parameters[0], slab.of(grad), values, g, result);
      if (dx) write(result, slab.of(dx));
    });
    return norm_gradients(std::move(grad_x), sums, cols, weight, needs);
  }
};

TORCHNN_END_KERNELS
