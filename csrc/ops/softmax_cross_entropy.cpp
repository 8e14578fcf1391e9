// The softmax loss, for the target weights q of class_loss.h. With z the scaled and capped logits:
//
//   total_weight = sum of q              weighted_gap = sum of q (max - z)
//   loss     = weighted_gap + total_weight ln(sum) + z_loss lse^2           lse = max + ln(sum)
//   dloss/dz = (total_weight + 2 z_loss lse) e^(z - max) / sum - q
//
// Forward reads the logits once. It either writes the gradient as well, or keeps four statistics a
// position, with which backward reads the logits once more.
#pragma once

#include <array>

#include "../loops/class_loss.h"
#include "../loops/elementwise.h"
#include "../loops/normalizer.h"

TORCHNN_BEGIN_KERNELS

constexpr Index kStatistics = 4;
constexpr Index kBackwardStatistics = 3;  // backward does not read the last

struct LossSummary : Normalizer {
  PerPosition total_weight, weighted_gap;

  TORCHNN_INLINE void merge(const LossSummary& other, Index p) {
    const Vec mine = max.from(p);
    Normalizer::merge(other, p);
    const Vec both = max.from(p);
    weighted_gap.set(p, weighted_gap.from(p) + weigh(total_weight.from(p), both - mine) +
                            other.weighted_gap.from(p) +
                            weigh(other.total_weight.from(p), both - other.max.from(p)));
    total_weight.set(p, total_weight.from(p) + other.total_weight.from(p));
  }

  // In the order in which they are stored.
  TORCHNN_INLINE std::array<PerPosition*, kStatistics> fields() {
    return {&max, &sum, &total_weight, &weighted_gap};
  }
};

class SoftmaxLoss : public ClassLoss {
 public:
  // `statistics` holds kStatistics arrays in the order of the positions, and then the mean's
  // divisor. Only backward requires it. Gradients below 1e-38 are common, and so are flushed.
  explicit SoftmaxLoss(const LossOperands& operands, const Matrix& statistics = {})
      : ClassLoss(operands, Denormals::flush),
        statistics_(checked(statistics, 1, statistics_size(operands))) {
    require(!statistics || has_plain_rows(statistics), "the statistics are not the forward pass's");
  }

  static Index statistics_size(const LossOperands& operands) {
    return kStatistics * operands.positions() + 1;
  }

  // Copies the logits to `copy`, if given, while they are in the cache.
  void forward(const Stack& copy = {}) const {
    const Stack arranged_copy = walk_.arrange(copy);
    const double divisor = reduce([&](const auto& span, const Labels& labels, PerPosition& losses) {
      forward_block(span, labels, losses, arranged_copy);
    });
    if (statistics_) saved_divisor() = Real(divisor);
  }

  // `result` may be the logits themselves.
  void backward(const Stack& result) const {
    const Stack grad_logits = walk_.arrange(result);
    distribute(saved_divisor(),
               [&](const auto& span, const Labels& labels, const PerPosition& upstream) {
                 backward_block(span, labels, upstream, grad_logits);
               });
  }

  // The gradient is for an upstream of 1. The logits must not be scaled or capped.
  void forward_with_gradient(const Stack& result) const {
    const Stack grad_logits = walk_.arrange(result);
    const Vec unit = splat(Real(1 / find_divisor()));
    reduce([&](const auto& span, const Labels& labels, PerPosition& losses) {
      PerPosition upstream;
      for (Index p = 0; p < span.block.size; p += kLanes) upstream.set(p, unit);
      fused_block(span, labels, upstream, losses, grad_logits);
    });
  }

 private:
  template <class Classes>
  void forward_block(const Classes& span, const Labels& labels, PerPosition& losses,
                     const Stack& copy) const {
    const Block& block = span.block;
    Scratch scratch[2];
    const auto copy_logits = [&](const auto& window) {
      if (copy) copy_block(window.part_of(logits_), window.part_of(copy), scratch[0]);
    };
    LossSummary summary;
    if (labels.kept_count == 0) {
      summary = {};
      span.each_window(copy_logits);
    } else {
      span.summarize(summary, [&](const auto window, LossSummary& part) {
        const Tile z = fetch_logits(window, scratch[0]);
        weigh_targets(window, labels, z, scratch[1], part);
        if (!copy) return part.find_sum(window, z, window.lookahead(logits_));
        part.find_sum(window, z, window.lookahead(logits_), window.lookahead(copy, 0));
        copy_logits(window);
      });
    }
    compute_losses(block, summary, losses);
    for (Index i = 0; statistics_ && i < kStatistics; ++i) {
      scatter(summary.fields()[i]->tile(), block.line_of(saved(i)));
    }
  }

  template <class Classes>
  void backward_block(const Classes& span, const Labels& labels, const PerPosition& upstream,
                      const Stack& grad_logits) const {
    const Block& block = span.block;
    LossSummary summary;
    for (Index i = 0; i < kBackwardStatistics; ++i) {
      gather(block.line_of(saved(i)), summary.fields()[i]->tile());
    }
    PerPosition factor;
    for (Index p = 0; p < block.size; p += kLanes) {
      prefetch_saved(block, p, kBackwardStatistics);
      factor.set(p, upstream.from(p) * exponential_factor(summary, p));
    }

    Scratch scratch[2];
    span.each_window([&](const auto window) {
      // The slope of the cap needs z, so then the gradient must not overwrite it.
      const Tile out = window.tile_of(grad_logits, scratch[transforms_logits_ ? 1 : 0]);
      if (labels.kept_count > 0) {
        const Tile z = fetch_logits(window, scratch[0]);
        const Lookahead next = window.lookahead(logits_), result = window.lookahead(grad_logits, 0);
        write_gradient(window, labels, upstream, out, scratch[1], [&](auto at) {
          next(at), result(at);
          return at(factor) * exp(at(z) - at(summary.max));
        });
        if (transforms_logits_) apply_slope(window, z, out);
      }
      put_gradient(window, labels, out, grad_logits);
    });
  }

  template <class Classes>
  void fused_block(const Classes& span, const Labels& labels, const PerPosition& upstream,
                   PerPosition& losses, const Stack& grad_logits) const {
    Scratch scratch[2];
    const Exponentials exponentials(span, grad_logits, scratch[0]);
    LossSummary summary;
    if (labels.kept_count == 0) {
      summary = {};
    } else {
      span.summarize(summary, [&](const auto window, LossSummary& part) {
        const Tile z = window.fetch(logits_, scratch[0]);
        weigh_targets(window, labels, z, scratch[1], part);
        exponentials.compute(window, z, window.lookahead(logits_), part);
      });
    }
    compute_losses(span.block, summary, losses);

    span.each_window([&](const auto window) {
      const Tile e = exponentials.tile(window);
      if (labels.kept_count > 0) {
        PerPosition factor;
        for (Index p = 0; p < span.block.size; p += kLanes) {
          factor.set(p, upstream.from(p) * exponential_factor(summary, p) *
                            exponentials.correction(window, summary, p));
        }
        write_gradient(window, labels, upstream, e, scratch[1],
                       [e, &factor](auto at) { return at(e) * (1 / kExpScale) * at(factor); });
      }
      put_gradient(window, labels, e, grad_logits);
    });
  }

  // Fills in all of a window's summary but the sum.
  template <class Part>
  void weigh_targets(const Part window, const Labels& labels, const Tile z, Real* scratch,
                     LossSummary& summary) const {
    summary.find_max(window, z);
    with_dense_weights(
        window, scratch,
        [&] {
          for (Index p = 0; p < window.block.size; p += kLanes) {
            summary.total_weight.set(p, Vec{});
            summary.weighted_gap.set(p, Vec{});
          }
        },
        [&](const auto& q) {
          window.sum(summary.total_weight, q);
          window.sum(summary.weighted_gap,
                     [&](auto at) { return weigh(q(at), at(summary.max) - at(z)); });
        });
    if (!has_labels_) return;
    const LabelPlaces places = locate(window, labels, z);
    const PerPosition picked = pick(z, places, window.block.size);
    for (Index p = 0; p < window.block.size; p += kLanes) {
      const Vec weight = places.weight.from(p), gap = summary.max.from(p) - picked.from(p);
      summary.total_weight.set(p, summary.total_weight.from(p) + weight);
      summary.weighted_gap.set(p, summary.weighted_gap.from(p) + weigh(weight, gap));
    }
  }

  void compute_losses(const Block& block, const LossSummary& summary, PerPosition& losses) const {
    for (Index p = 0; p < block.size; p += kLanes) {
      if (statistics_) prefetch_saved(block, p, kStatistics);
      const Vec log_sum = log(summary.sum.from(p)), lse = summary.max.from(p) + log_sum;
      Vec loss = summary.weighted_gap.from(p) + summary.total_weight.from(p) * log_sum;
      if (z_loss_ != 0) loss += z_loss_ * lse * lse;
      losses.set(p, loss);
    }
  }

  // What multiplies e^(z - max) in dloss/dz.
  TORCHNN_INLINE Vec exponential_factor(const LossSummary& summary, Index p) const {
    Vec weight = summary.total_weight.from(p);
    if (z_loss_ != 0) weight += 2 * z_loss_ * (summary.max.from(p) + log(summary.sum.from(p)));
    return weight / summary.sum.from(p);
  }

  // out = softmax_term(cursor) - upstream q.
  template <class Part, class Term>
  TORCHNN_INLINE void write_gradient(const Part& window, const Labels& labels,
                                     const PerPosition& upstream, const Tile out, Real* scratch,
                                     const Term& softmax_term) const {
    with_dense_weights(
        window, scratch, [&] { window.each([&](auto at) { at.set(out, softmax_term(at)); }); },
        [&](const auto& q) {
          window.each([&](auto at) { at.set(out, softmax_term(at) - at(upstream) * q(at)); });
        });
    if (has_labels_) subtract_at_labels(window, labels, out, upstream);
  }

  // ---- The statistics.

  Stack saved(Index statistic) const {
    const Index groups = operands_.logits.count, positions = operands_.logits.first.rows;
    Real* first = statistics_.at<Real>(0, statistic * groups * positions);
    Matrix matrix = matrix_of(first, positions, 1);
    matrix.end = statistics_.end;
    return walk_.arrange({matrix, groups, positions});
  }
  TORCHNN_INLINE void prefetch_saved(const Block& block, Index position, Index count) const {
    for (Index i = 0; i < count; ++i)
      prefetch_next_block(block.of(saved(i)).at<Real>(position, 0), block.size);
  }
  Real& saved_divisor() const { return *statistics_.at<Real>(0, statistics_.cols - 1); }

  const Matrix statistics_;
  const Real z_loss_ = Real(operands_.z_loss);
};

// Gives the loss; from `keep` = 1 also the statistics, and from 2 also a copy of the logits.
inline std::array<Tensor, 3> softmax_cross_entropy(Tensor logits, Tensor target,
                                                   OptionalTensor weight, LossOptions options,
                                                   Index keep, Shard shard) {
  LossOperands operands(logits, target, weight, options, shard);
  Tensor losses = operands.allocate_losses(logits), statistics, copy;
  if (keep >= 1) statistics = Tensor::empty(kRealDtype, {SoftmaxLoss::statistics_size(operands)});
  if (keep >= 2) copy = logits.empty_like();
  SoftmaxLoss(operands, statistics.matrix()).forward(copy ? copy.stack(1, 2) : Stack{});
  return {std::move(losses), std::move(statistics), std::move(copy)};
}

inline Tensor softmax_cross_entropy_backward(Tensor grad, Tensor logits, Tensor target,
                                             OptionalTensor weight, LossOptions options,
                                             Tensor statistics, bool in_place, Shard shard) {
  LossOperands operands(logits, target, weight, options, shard);
  operands.set_losses(grad);
  Tensor grad_logits = in_place ? std::move(logits) : logits.empty_like();
  SoftmaxLoss(operands, statistics.matrix()).backward(grad_logits.stack(1, 2));
  return grad_logits;
}

inline std::optional<std::array<Tensor, 2>> softmax_cross_entropy_with_gradient(
    Tensor logits, Tensor target, OptionalTensor weight, LossOptions options) {
  LossOperands operands(logits, target, weight, options, {});
  if (operands.transforms_logits()) return {};
  Tensor losses = operands.allocate_losses(logits), gradient = logits.empty_like();
  SoftmaxLoss(operands).forward_with_gradient(gradient.stack(1, 2));
  return std::array{std::move(losses), std::move(gradient)};
}

// The backward pass for a gradient from forward: multiplies it by the real upstream gradient, which
// is 0-d or has one number a position. Zeros stay zero, so ignored positions never get a NaN.
inline Tensor scale_gradient(Tensor gradient, Tensor upstream, bool in_place) {
  require(gradient.ndim == 2 || gradient.ndim == 3, "logits must have shape (N, C) or (N, C, D)");
  const Real scalar = upstream.ndim == 0 ? read_scalar(checked(upstream.matrix())) : 0;
  if (in_place && scalar == 1) return gradient;

  Tensor fresh = in_place ? Tensor() : gradient.empty_like();
  Tensor& result = in_place ? gradient : fresh;
  if (upstream.ndim == 0) {
    map([scalar](Vec g) { return weigh(g, splat(scalar)); }, outputs(result), gradient);
  } else {
    const Stack line = checked(upstream.stack(1, 1), gradient.stack(1, 2), 1);
    const Index strides[] = {line.stride, 0, line.first.row_stride};  // repeated over the classes
    const View repeated{upstream.data, upstream.end,   upstream.dtype,
                        gradient.ndim, gradient.shape, strides};
    map([&](Vec g, Vec u) { return weigh(g, u); }, outputs(result), gradient, repeated);
  }
  return std::move(result);
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(softmax_cross_entropy)
TORCHNN_EXPORT(softmax_cross_entropy_backward)
TORCHNN_EXPORT(softmax_cross_entropy_with_gradient)
TORCHNN_EXPORT(scale_gradient)
