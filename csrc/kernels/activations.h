// The activations, shared by the elementwise maps and by the products that fuse them.
// Each backward pass reads its slope off the activation's output y.

TORCHNN_INLINE Vec relu(Vec x) { return max(Vec{}, x); }
TORCHNN_INLINE Vec relu_backward(Vec grad, Vec y) { return y <= 0 ? Vec{} : grad; }

// In terms of e^-|x|, which cannot overflow.
TORCHNN_INLINE Vec sigmoid(Vec x) {
  const Vec e = exp(minus_abs(x));
  return (x >= 0 ? splat(1) : e) / (1 + e);
}
TORCHNN_INLINE Vec sigmoid_backward(Vec grad, Vec y) { return grad * (1 - y) * y; }

TORCHNN_INLINE Vec step(Vec x) { return x > 0 ? splat(1) : Vec{}; }
