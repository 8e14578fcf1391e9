// y = max(x, 0). NaN stays NaN, and backward selects the gradient instead of multiplying it.
#include "../loops/activation.h"

TORCHNN_BEGIN_KERNELS

struct Relu : ActivationDefaults {
  static constexpr BackwardReads kReads = BackwardReads::output;
  static constexpr bool kIsRectifier = true;

  TORCHNN_INLINE static Vec forward(Vec x) { return rectify(x); }
  TORCHNN_INLINE static Vec backward(Vec grad, Vec y) { return rectify_backward(grad, y); }
};

TORCHNN_END_KERNELS

TORCHNN_EXPORT_ACTIVATION(relu, Relu)
