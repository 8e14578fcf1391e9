// y = 1 / (1 + e^-x), and dy/dx = y (1 - y).
#include "../loops/activation.h"

TORCHNN_BEGIN_KERNELS

struct Sigmoid : ActivationDefaults {
  static constexpr BackwardReads kReads = BackwardReads::output;

  // In terms of e^-|x|, which cannot overflow. The scale cancels in the division.
  TORCHNN_INLINE static Vec forward(Vec x) {
    const Vec e = scaled_exp<true>(minus_abs(x));
    return (x >= 0 ? splat(kExpScale) : e) / (kExpScale + e);
  }
  TORCHNN_INLINE static Vec backward(Vec grad, Vec y) { return grad * (1 - y) * y; }
};

TORCHNN_END_KERNELS

TORCHNN_EXPORT_ACTIVATION(sigmoid, Sigmoid)
