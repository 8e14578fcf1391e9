// The cross-entropy of probabilities p, for the target weights q of class_loss.h without smoothing:
//
//   loss     = -sum of q ln(clip(p, eps, 1 - eps))
//   dloss/dp = -q / p inside the clip, and 0 outside it
#pragma once

#include <cstdio>

#include "../loops/class_loss.h"
#include "../simd/math.h"

TORCHNN_BEGIN_KERNELS

// Rounding may take a probability a little beyond [0, 1]. Python sees a ValueError.
inline void check_probability(double value) {
  if (-0.01 <= value && value <= 1.01) return;
  char number[16];
  std::snprintf(number, sizeof number, "%.3g", value);
  throw std::invalid_argument("input must hold probabilities, but holds " + std::string(number) +
                              ". For logits, use softmax_cross_entropy.");
}

class CategoricalLoss : public ClassLoss {
 public:
  CategoricalLoss(const LossOperands& operands, double eps)
      : ClassLoss(operands, Denormals::keep), low_(Real(eps)), high_(Real(1 - eps)) {}

  void forward() const {
    reduce([&](const auto& span, const Labels& labels, PerPosition& losses) {
      Scratch scratch[2];
      Sum sum;
      span.summarize(
          sum, [&](const auto& window, Sum& part) { scan(window, labels, scratch, part.value); });
      for (Index p = 0; p < span.block.size; p += kLanes) losses.set(p, -sum.value.from(p));
    });
  }

  void backward(const Stack& grad_p) const {
    const Stack grad = walk_.arrange(grad_p);
    const Index divisor = operands_.reduction == Reduction::mean ? operands_.positions() : 1;
    distribute(Real(divisor), [&](const auto& span, const Labels& labels,
                                  const PerPosition& upstream) {
      Scratch scratch[2];
      span.each_window([&](const auto window) {
        const Tile x = window.fetch(logits_, scratch[0]);
        const Tile out = window.tile_of(grad, scratch[0]);
        with_dense_weights(
            window, scratch[1],
            [&] {
              PerPosition amount = pick(x, locate(window, labels, x), span.block.size);
              for (Index p = 0; p < span.block.size; p += kLanes) {
                amount.set(p, upstream.from(p) * slope(amount.from(p)));
              }
              window.clear(out);
              subtract_at_labels(window, labels, out, amount);
            },
            [&](const auto& q) {
              window.each([&](auto at) { at.set(out, -at(upstream) * (q(at) * slope(at(x)))); });
            });
        window.put(out, grad);
      });
    });
  }

 private:
  // Sums q ln(clip(p)) over a window.
  template <class Part>
  TORCHNN_NOINLINE void scan(const Part window, const Labels& labels, Scratch* scratch,
                             PerPosition& sum) const {
    const Tile x = window.fetch(logits_, scratch[0]);
    Vec highest{}, negated_lowest{};
    window.each([&](auto at) {
      highest = max(at(x), highest), negated_lowest = max(-at(x), negated_lowest);
    });
    check_probability(max_lanes(highest)[0]);
    check_probability(-max_lanes(negated_lowest)[0]);
    with_dense_weights(
        window, scratch[1],
        [&] {
          const LabelPlaces places = locate(window, labels, x);
          const PerPosition picked = pick(x, places, window.block.size);
          for (Index p = 0; p < window.block.size; p += kLanes) {
            sum.set(p, weigh(places.weight.from(p), log(clip(picked.from(p)))));
          }
        },
        [&](const auto& q) { window.sum(sum, [&](auto at) { return q(at) * log(clip(at(x))); }); });
  }

  // Both keep NaN.
  TORCHNN_INLINE Vec clip(Vec p) const { return p > high_ ? splat(high_) : max(splat(low_), p); }
  TORCHNN_INLINE Vec slope(Vec p) const { return ((p < low_) | (p > high_)) ? Vec{} : 1 / p; }

  const Real low_, high_;
};

// No label is ignored. The ignore_index of -1 only pads the last vector of a block.
inline LossOperands categorical_operands(const View& p, const View& target,
                                         std::string_view reduction) {
  return {p, target, {}, {-1, reduction, 0, 1, 0, 0}, {}};
}

inline Tensor categorical_cross_entropy(Tensor p, Tensor target, std::string_view reduction,
                                        double eps) {
  LossOperands operands = categorical_operands(p, target, reduction);
  if (target.dtype == Dtype::int64)
    operands.check_labels(0);  // 0 is a class, so this rejects -1 too
  Tensor losses = operands.allocate_losses(p);
  CategoricalLoss(operands, eps).forward();
  return losses;
}

inline Tensor categorical_cross_entropy_backward(Tensor grad, Tensor p, Tensor target,
                                                 std::string_view reduction, double eps) {
  LossOperands operands = categorical_operands(p, target, reduction);
  operands.set_losses(grad);
  Tensor grad_p = p.empty_like();
  CategoricalLoss(operands, eps).backward(grad_p.stack(1, 2));
  return grad_p;
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(categorical_cross_entropy)
TORCHNN_EXPORT(categorical_cross_entropy_backward)
