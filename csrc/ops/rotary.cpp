// The rotary embedding, for the two halves of the features that it turns:
//
//   y1 = x1 c1 - x2 s1        y2 = x2 c2 + x1 s2
//
// Its backward is the transposed map, in which s1 and s2 change places and signs.
#include "../loops/elementwise.h"

TORCHNN_BEGIN_KERNELS

// Tensors are (batch, heads, positions, features). `cos` and `sin` cover the first features of x,
// and the rest are copied. It writes `out`, which may have another dtype and other strides.
inline Tensor rotate(Tensor out, Tensor x, Tensor cos, Tensor sin, bool is_backward) {
  require(x.ndim == 4 && out.has_shape_of(x) && cos.ndim == 4 && sin.has_shape_of(cos) &&
              std::equal(x.shape, x.shape + 3, cos.shape) && cos.shape[3] <= x.shape[3] &&
              cos.shape[3] % 2 == 0,
          "an operand has the wrong shape");
  const Index turned = cos.shape[3];
  Index shape[] = {x.shape[0], x.shape[1], x.shape[2], turned / 2};
  const auto from = [&](View view, Index feature) {
    view.data += feature * view.strides[3] * itemsize(view.dtype), view.shape = shape;
    return view;
  };
  const Index second = shape[3];
  const Real sign = is_backward ? -1 : 1;
  const auto turn = [sign](Vec x1, Vec x2, Vec c1, Vec c2, Vec s1, Vec s2) {
    return std::array{x1 * c1 - x2 * (sign * s1), x2 * c2 + x1 * (sign * s2)};
  };
  map(turn, outputs(from(out, 0), from(out, second)), from(x, 0), from(x, second), from(cos, 0),
      from(cos, second), from(sin, is_backward ? second : 0), from(sin, is_backward ? 0 : second));
  shape[3] = x.shape[3] - turned;
  if (shape[3]) map([&](Vec v) { return v; }, outputs(from(out, turned)), from(x, turned));
  return out;
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(rotate)
