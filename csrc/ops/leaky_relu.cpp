// y = x and dy/dx = 1 where x > 0. Elsewhere both are multiplied by the parameter, the slope.
#include "../loops/activation.h"

TORCHNN_BEGIN_KERNELS

struct LeakyRelu : ActivationDefaults {
  static constexpr BackwardReads kReads = BackwardReads::input;

  TORCHNN_INLINE Vec forward(Vec x) const { return x > 0 ? x : parameter * x; }
  TORCHNN_INLINE Vec backward(Vec grad, Vec x) const { return x > 0 ? grad : parameter * grad; }
};

TORCHNN_END_KERNELS

TORCHNN_EXPORT_ACTIVATION(leaky_relu, LeakyRelu)
