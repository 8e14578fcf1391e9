// y = tanh x, and dy/dx = 1 - y^2.
#include "../loops/activation.h"

TORCHNN_BEGIN_KERNELS

struct Tanh : ActivationDefaults {
  static constexpr BackwardReads kReads = BackwardReads::output;

  TORCHNN_INLINE static Vec forward(Vec x) {
    const Vec a = -minus_abs(x), magnitude = kIsDouble ? of_doubles(a) : of_floats(a);
    return Vec(Bits(magnitude) | (Bits(x) & kSignBit));
  }
  TORCHNN_INLINE static Vec backward(Vec grad, Vec y) { return grad * (1 - y * y); }

  // Within 0.9 ulp: a minimax rational function, relative error 2e-8, evaluated in double.
  TORCHNN_INLINE static Vec of_floats(Vec a) {
    typedef double Wide __attribute__((vector_size(kLanes * sizeof(double))));
    const Wide w = __builtin_convertvector(a, Wide), s = w * w;
    const Wide p =
        (((1.3384286352e-8 * s + 2.0635819387e-5) * s + 0.0034974575063) * s + 0.13382687128) * s +
        1;
    const Wide q =
        (((7.7902473798e-7 * s + 3.2885170596e-4) * s + 0.025884360301) * s + 0.46716008375) * s +
        1;
    return a > Real(9.01) ? splat(1) : __builtin_convertvector(w * p / q, Vec);
  }

  // Within 1.3 ulp: an exact term less a small quotient, whose rounding errors hardly show. Near 0
  // that comes from Lambert's continued fraction, and elsewhere it is 1 - 2 e / (1 + e).
  TORCHNN_INLINE static Vec of_doubles(Vec a) {
    const Vec s = a * a, e = exp(-2 * a);
    const Vec p = polynomial(s, {1, 1430, 289575, 16081065, 218243025});
    const Vec q = polynomial(s, {1, 1485, 315315, 18918900, 310134825, 654729075});
    const Ints is_small = a < Real(0.875);
    return (is_small ? a : splat(1)) - (is_small ? a * s * p : 2 * e) / (is_small ? q : 1 + e);
  }
};

TORCHNN_END_KERNELS

TORCHNN_EXPORT_ACTIVATION(tanh, Tanh)
