// With target t, weight w, positive weight p, and softplus(x) = ln(1 + e^x):
//
//   loss     = w ((1 - t) softplus(x) + p t softplus(-x))
//   dloss/dx = w ((1 - t) sigmoid(x) - p t sigmoid(-x))
//
// Both go through e^-|x|, which cannot overflow. For t = 0 or 1 nothing cancels, and they are
// within 4 ulp until that falls below the normal numbers, where it counts as 0.
#pragma once

#include "../loops/elementwise_loss.h"
#include "../simd/math.h"

TORCHNN_BEGIN_KERNELS

TORCHNN_INLINE Vec exp_of_minus_abs(Vec x) { return split_exp<0, true>(minus_abs(x)).value(); }

// ln(1 + e) for e in [0, 1]. That is 2 atanh(s) for s = e / (2 + e), and 2s = e - s e.
TORCHNN_INLINE Vec log_of_one_plus(Vec e) {
  const Vec s = e / (2 + e), s2 = s * s;
  const Vec tail =
      kIsDouble
          ? polynomial(s2, {2 / 31., 2 / 29., 2 / 27., 2 / 25., 2 / 23., 2 / 21., 2 / 19., 2 / 17.,
                            2 / 15., 2 / 13., 2 / 11., 2 / 9., 2 / 7., 2 / 5., 2 / 3.})
          : polynomial(s2, {2 / 13., 2 / 11., 2 / 9., 2 / 7., 2 / 5., 2 / 3.});
  return e - s * (e - s2 * tail);
}

// A weight that was not given is a 0-d 1. Weights that were given have x's shape.
inline View weight_or_one(const View& weight) {
  static Real one = 1;
  return weight ? weight : view_of(one);
}

inline Tensor sigmoid_cross_entropy(Tensor x, Tensor target, std::string_view reduction,
                                    OptionalTensor weight, OptionalTensor pos_weight) {
  const auto term = [&](Vec v, Vec t, Vec w, Vec p) {
    const Vec rest = log_of_one_plus(exp_of_minus_abs(v)), below = max(Vec{}, -v);
    return w * ((1 - t) * ((v + below) + rest) + p * t * (below + rest));
  };
  return elementwise_loss(term, reduction, x, target, weight_or_one(weight),
                          weight_or_one(pos_weight));
}

inline Tensor sigmoid_cross_entropy_backward(Tensor grad, Tensor x, Tensor target,
                                             std::string_view reduction, OptionalTensor weight,
                                             OptionalTensor pos_weight) {
  const auto slope = [&](Vec v, Vec t, Vec w, Vec p) {
    const Vec e = exp_of_minus_abs(v), one = splat(1);
    return w * ((1 - t) * (v < 0 ? e : one) - p * t * (v < 0 ? one : e)) / (1 + e);
  };
  return elementwise_loss_backward(slope, reduction, grad, x, target, weight_or_one(weight),
                                   weight_or_one(pos_weight));
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(sigmoid_cross_entropy)
TORCHNN_EXPORT(sigmoid_cross_entropy_backward)
