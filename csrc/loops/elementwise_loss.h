// The loops of a loss that has one term for each element.
#pragma once

#include "elementwise.h"
#include "reduction.h"

TORCHNN_BEGIN_KERNELS

// `term` takes a Vec of x and of each other operand. It must give 0 where they are all 0.
template <class Term, class... Others>
Tensor elementwise_loss(const Term& term, std::string_view reduction_name, const Tensor& x,
                        const Others&... others) {
  const Reduction reduction = reduction_named(reduction_name);
  if (reduction == Reduction::none) {
    Tensor result = x.empty_like();
    map(term, outputs(result), x, others...);
    return result;
  }
  const double total = map_sum(term, x, others...);
  return scalar_tensor(reduction == Reduction::mean ? total / x.numel() : total, x.dtype);
}

// `slope` takes the same as `term`, and gives the term's derivative by x.
template <class Slope, class... Others>
Tensor elementwise_loss_backward(const Slope& slope, std::string_view reduction, const Tensor& grad,
                                 const Tensor& x, const Others&... others) {
  const Real scale = Real(reduction_named(reduction) == Reduction::mean ? 1.0 / x.numel() : 1.0);
  Tensor result = x.empty_like();
  map([slope, scale](Vec g, auto... operands) { return scale * slope(operands...) * g; },
      outputs(result), grad, x, others...);
  return result;
}

TORCHNN_END_KERNELS
