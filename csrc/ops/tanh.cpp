// y = tanh x, and dy/dx = 1 - y^2.
#include "../loops/activation.h"

TORCHNN_BEGIN_KERNELS

struct Tanh : ActivationDefaults {
  static constexpr BackwardReads kReads = BackwardReads::output;

  // Within 1.3 ulp: an exact term less a small quotient, whose rounding errors hardly show. Near 0
  // that comes from Lambert's continued fraction, and elsewhere it is 1 - 2 e / (1 + e).
  TORCHNN_INLINE static Vec forward(Vec x) {
    const Vec a = -minus_abs(x), s = a * a, e = exp(-2 * a);
    const Vec p = kIsDouble ? polynomial(s, {1, 1430, 289575, 16081065, 218243025})
                            : polynomial(s, {1, 189, 3465});
    const Vec q = kIsDouble ? polynomial(s, {1, 1485, 315315, 18918900, 310134825, 654729075})
                            : polynomial(s, {1, 210, 4725, 10395});
    const Ints is_small = a < Real(0.875);
    const Vec quotient = (is_small ? a * s * p : 2 * e) / (is_small ? q : 1 + e);
    return Vec(Bits((is_small ? a : splat(1)) - quotient) | (Bits(x) & kSignBit));
  }
  TORCHNN_INLINE static Vec backward(Vec grad, Vec y) { return grad * (1 - y * y); }
};

TORCHNN_END_KERNELS

TORCHNN_EXPORT_ACTIVATION(tanh, Tanh)
