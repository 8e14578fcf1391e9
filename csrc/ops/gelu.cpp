// y = x P(x), and dy/dx = P(x) + x P'(x). P is the normal distribution function, or a sigmoid that
// is close to it.
#include "../loops/activation.h"

TORCHNN_BEGIN_KERNELS

// Both forms compute the smaller of P and 1 - P, so that the negative tail keeps its digits. There
// the rounding of the exponent sets the error. Beyond kFar that tail is 0, even in double.
constexpr Real kFar = 40;
TORCHNN_INLINE Vec bounded_abs(Vec x) { return -max(splat(-kFar), minus_abs(x)); }

// y is within 4 ulp for x > -1, and 4 + x^2 ulp below.
struct Gelu : ActivationDefaults {
  static constexpr BackwardReads kReads = BackwardReads::input;

  TORCHNN_INLINE static Vec forward(Vec x) {
    const Vec tail = bell(x) * tail_ratio(bounded_abs(x));
    return x * (x < 0 ? tail : 1 - tail);
  }
  TORCHNN_INLINE static Vec backward(Vec grad, Vec x) {
    constexpr Real kDensityRatio = Real(0.7978845608028654);  // sqrt(2 / pi)
    const Vec slope_on_left = bell(x) * (tail_ratio(bounded_abs(x)) + kDensityRatio * minus_abs(x));
    return grad * (x < 0 ? slope_on_left : 1 - slope_on_left);
  }

  // e^(-x^2 / 2) / 2.
  TORCHNN_INLINE static Vec bell(Vec x) { return split_exp<-1>(Real(-0.5) * x * x).value(); }

  // P(-a) / bell(a), as a minimax rational function: relative error 5e-9 for float, and 5e-17 for
  // double. In this form the rounding errors of q cancel near 0.
  TORCHNN_INLINE static Vec tail_ratio(Vec a) {
    const Vec p =
        kIsDouble
            ? polynomial(a, {3.4303371573168323e-6, 8.9687728894534742e-5, 0.0011485198168520578,
                             0.0092984583370636568, 0.051966833443819383, 0.20681723638921581,
                             0.58476729445870203, 1.1333020572339364, 1.3716578783216792,
                             0.79788456080285906})
            : polynomial(a, {0.00999834543, 0.09175879615, 0.383302658, 0.830696695, 0.7978848015});
    const Vec q =
        kIsDouble
            ? polynomial(a, {2.7370130561623142e-6, 7.3744274640522996e-5, 0.00097248863459692607,
                             0.0081212857484477627, 0.046976367622345782, 0.1945242109061216,
                             0.57672569680504633, 1.185388938671171, 1.5478907183153291, 1})
            : polynomial(a, {0.007977642538, 0.07957214821, 0.361477421, 0.8699004023, 1});
    return q / (q + a * p);
  }
};

// (1 + tanh u) / 2 is sigmoid(2u). y is within 4 ulp for x > -1, and 4 + 5 |u| ulp below.
struct GeluTanh : ActivationDefaults {
  static constexpr BackwardReads kReads = BackwardReads::input;
  // 2u = x (kLinear + kCubic x^2)
  static constexpr Real kLinear = Real(1.5957691216057308);
  static constexpr Real kCubic = Real(1.5957691216057308 * 0.044715);

  TORCHNN_INLINE static Vec forward(Vec x) {
    const Vec e = exp(minus_abs(x) * (kLinear + kCubic * (x * x)));
    return x * ((x < 0 ? e : splat(1)) / (1 + e));
  }
  TORCHNN_INLINE static Vec backward(Vec grad, Vec x) {
    const Vec a = bounded_abs(x), square = a * a;
    const Vec e = exp(a * (-kLinear - kCubic * square));
    const Vec larger = 1 / (1 + e), smaller = e * larger;
    return grad *
           ((x < 0 ? smaller : larger) + x * smaller * larger * (kLinear + 3 * kCubic * square));
  }
};

TORCHNN_END_KERNELS

TORCHNN_EXPORT_ACTIVATION(gelu, Gelu)
TORCHNN_EXPORT_ACTIVATION(gelu_tanh, GeluTanh)
