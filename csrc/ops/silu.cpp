// y = x s with s = sigmoid(x), and dy/dx = s (1 + x (1 - s)).
#include "../loops/activation.h"

TORCHNN_BEGIN_KERNELS

// In terms of e^-|x|, which cannot overflow. Its scale is divided out last, so that the negative
// tail keeps its digits down into the denormals.
struct Silu : ActivationDefaults {
  static constexpr BackwardReads kReads = BackwardReads::input;

  TORCHNN_INLINE static Vec forward(Vec x) {
    const Vec e = scaled_exp<true>(minus_abs(x)), sum = kExpScale + e;
    return (x >= 0 ? x : x * e) / (x >= 0 ? sum * (1 / kExpScale) : sum);
  }
  TORCHNN_INLINE static Vec backward(Vec grad, Vec x) {
    const Vec e = scaled_exp<true>(minus_abs(x)), one = splat(kExpScale), inverse = 1 / (one + e);
    const Vec complement = (x >= 0 ? e : one) * inverse;  // 1 - s, without cancellation
    return grad * ((x >= 0 ? one : e) * (1 + x * complement) * inverse);
  }
};

TORCHNN_END_KERNELS

TORCHNN_EXPORT_ACTIVATION(silu, Silu)
