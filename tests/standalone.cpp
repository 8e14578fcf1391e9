// One variant of the kernels against scalar formulas, without Python or torch, for emulated
// processors. TORCHNN_REAL and TORCHNN_VECTOR_BYTES choose the variant; see csrc/simd/variant.h.
#define TORCHNN_WITHOUT_PYTHON

#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "../csrc/gemm/multiply.h"
#include "../csrc/ops/categorical_cross_entropy.cpp"
#include "../csrc/ops/relu.cpp"
#include "../csrc/ops/sigmoid.cpp"
#include "../csrc/ops/softmax.cpp"
#include "../csrc/ops/softmax_cross_entropy.cpp"

TORCHNN_BEGIN_KERNELS

std::mt19937 generator;
int checks = 0, failures = 0;

// A matrix with memory of its own, holding random values from 1/8 to 2 in size.
struct Owned : Matrix {
  std::vector<char> bytes;
  Index shape[2], strides[2];

  Owned(Dtype type, Index height, Index width, bool by_columns = false)
      : bytes(height * width * itemsize(type)),
        shape{height, width},
        strides{by_columns ? 1 : width, by_columns ? height : 1} {
    static_cast<Matrix&>(*this) = {
        bytes.data(), bytes.data() + bytes.size(), height, width, strides[0], strides[1], type};
    for (Index i = 0; i < height * width; ++i) {
      const unsigned sign = generator() % 2, exponent = generator() % 4, bits = generator();
      const double value = std::ldexp(1 + bits / 0x1p32, -int(exponent)) * (sign ? -1 : 1);
      if (type == Dtype::float32) at<float>(0, 0)[i] = float(value);
      if (type == Dtype::float64) at<double>(0, 0)[i] = value;
      std::uint16_t* words = at<std::uint16_t>(0, 0);
      if (type == Dtype::bfloat16) words[i] = sign << 15 | (127 - exponent) << 7 | bits >> 25;
      if (type == Dtype::float16) words[i] = sign << 15 | (15 - exponent) << 10 | bits >> 22;
    }
  }

  double operator()(Index row, Index col) const {
    if (dtype == Dtype::float32) return *at<float>(row, col);
    if (dtype == Dtype::float64) return *at<double>(row, col);
    const int word = *at<std::uint16_t>(row, col), digits = dtype == Dtype::float16 ? 10 : 7;
    const int exponent = (word & 0x7fff) >> digits, bias = (1 << (14 - digits)) - 1;
    const int mantissa = (word & ((1 << digits) - 1)) + (exponent ? 1 << digits : 0);
    return std::ldexp(word >> 15 ? -mantissa : mantissa, std::max(exponent, 1) - bias - digits);
  }

  Owned(const Owned& other) : Owned(other.dtype, other.rows, other.cols, other.col_stride > 1) {
    std::copy(other.bytes.begin(), other.bytes.end(), bytes.begin());
  }

  View view() const { return {data, end, dtype, 2, shape, strides}; }
  Stack stack() const { return view().stack(1, 2); }

  template <class Formula>
  void expect(const char* what, const Formula& formula) const {
    constexpr double kRelative[] = {1e-6, 1e-14, 0x1p-8, 0x1p-11};
    double worst = 0, largest = 0;
    for (Index i = 0; i < rows * cols; ++i) {
      const double wanted = formula(i / cols, i % cols);
      const double error = std::abs((*this)(i / cols, i % cols) - wanted);
      worst = std::max(error - kRelative[int(dtype)] * std::abs(wanted), worst);
      if (std::isnan(error)) worst = HUGE_VAL;
      largest = std::max(largest, std::abs(wanted));
    }
    ++checks;
    if (worst <= (dtype == Dtype::float64 ? 1e-13 : 4e-6) * (largest + 0.1)) return;
    ++failures;
    std::printf("%s, dtype %d, %d x %d: off by %g\n", what, int(dtype), int(rows), int(cols),
                worst);
  }
};

void check_rows(Dtype dtype, Index rows, Index classes, bool by_columns) {
  const Owned x(dtype, rows, classes, by_columns), g(dtype, rows, classes), p(dtype, rows, classes),
      dx(dtype, rows, classes, by_columns), labels(Dtype::int64, rows, 1),
      losses(kRealDtype, rows, 1), weight(kRealDtype, 1, classes),
      statistics(kRealDtype, 1, kStatistics * rows + 1);
  const auto sums = [&](const auto& term) {
    std::vector<double> totals(rows);
    for (Index i = 0; i < rows * classes; ++i)
      totals[i / classes] += term(i / classes, i % classes);
    return totals;
  };

  compute_softmax(x.stack(), p.stack());
  const auto plain = sums([&](Index r, Index c) { return std::exp(x(r, c)); });
  p.expect("softmax", [&](Index r, Index c) { return std::exp(x(r, c)) / plain[r]; });
  compute_softmax_backward(g.stack(), p.stack(), dx.stack());
  const auto dots = sums([&](Index r, Index c) { return g(r, c) * p(r, c); });
  dx.expect("softmax backward", [&](Index r, Index c) { return p(r, c) * (g(r, c) - dots[r]); });

  const auto label = [&](Index r) -> Index& { return *labels.at<Index>(r, 0); };
  for (Index r = 0; r < rows; ++r) label(r) = r % 5 == 1 ? -100 : generator() % classes;
  LossOperands operands(x.view(), labels.view(), weight.view(), {-100, "none", 0.1, 1, 3, 0}, {});
  operands.set_losses(losses.view());
  const auto z = [&](Index r, Index c) { return 3 * std::tanh(x(r, c) / 3); };
  const auto q = [&](Index r, Index c) {
    return label(r) < 0 ? 0 : weight(0, c) * (0.9 * (c == label(r)) + 0.1 / classes);
  };
  const auto total = sums([&](Index r, Index c) { return std::exp(z(r, c)); }),
             total_weight = sums(q);
  const auto loss =
      sums([&](Index r, Index c) { return q(r, c) * (std::log(total[r]) - z(r, c)); });
  SoftmaxLoss(operands, statistics).forward(dx.stack());
  dx.expect("copy of the logits", x);
  losses.expect("loss", [&](Index r, Index) { return loss[r]; });
  // The losses serve as their own upstream gradient.
  SoftmaxLoss(operands, statistics).backward(dx.stack());
  dx.expect("loss backward", [&](Index r, Index c) {
    const double slope = 1 - z(r, c) * z(r, c) / 9;
    return losses(r, 0) * (total_weight[r] * std::exp(z(r, c)) / total[r] - q(r, c)) * slope;
  });

  operands.softcap = 0;
  SoftmaxLoss(operands).forward_with_gradient(dx.stack());
  dx.expect("loss with gradient", [&](Index r, Index c) {
    return total_weight[r] * std::exp(x(r, c)) / plain[r] - q(r, c);
  });

  operands.logits = p.stack(), operands.label_smoothing = 0;  // `p` still holds the softmax
  const auto expected =
      sums([&](Index r, Index c) { return c == label(r) ? -weight(0, c) * std::log(p(r, c)) : 0; });
  CategoricalLoss(operands, 1e-30).forward();
  losses.expect("categorical", [&](Index r, Index) { return expected[r]; });
}

void check_elementwise(Dtype dtype, Index rows, Index cols, bool by_columns) {
  const Owned x(dtype, rows, cols, by_columns), g(dtype, rows, cols), y(dtype, rows, cols);
  map([&](Vec v) { return Sigmoid::forward(v); }, outputs(y.view()), x.view());
  y.expect("sigmoid", [&](Index r, Index c) { return 1 / (1 + std::exp(-x(r, c))); });
  activation_named("relu").backward(y.view(), g.view(), x.view());
  y.expect("relu backward", [&](Index r, Index c) { return x(r, c) > 0 ? g(r, c) : 0; });

  // A step of SGD with momentum: two outputs, both in place.
  const Owned old_x = x, old_y = y;
  const Real rate = 0.25, momentum = 0.5;
  const auto update = [rate, momentum](Vec value, Vec velocity, Vec grad) {
    velocity = momentum * velocity + grad;
    return std::array{value - rate * velocity, velocity};
  };
  map(update, outputs(x.view(), y.view()), x.view(), y.view(), g.view());
  const auto velocity = [&](Index r, Index c) { return momentum * old_y(r, c) + g(r, c); };
  y.expect("second output", velocity);
  x.expect("first output", [&](Index r, Index c) { return old_x(r, c) - rate * velocity(r, c); });

  const Owned total(kRealDtype, 1, 1);
  write_scalar(map_sum([&](Vec v) { return v * v; }, x.view()), total);
  total.expect("sum", [&](Index, Index) {
    long double sum = 0;
    for (Index i = 0; i < rows * cols; ++i) sum += std::pow(x(i / cols, i % cols), 2);
    return double(sum);
  });
}

void check_product(Dtype dtype, Index rows, Index depth, Index cols, int layout) {
  const Owned a(dtype, rows, depth, layout & 1), b(dtype, depth, cols, layout & 2);
  const Owned bias(dtype, 1, cols), out(dtype, rows, cols), gate(dtype, rows, cols);
  const Owned row_sums(dtype, 1, rows), before(dtype, rows, cols);
  const Activation relu = activation_named("relu");
  const auto product = [&](Index r, Index c) {
    double sum = 0;
    for (Index k = 0; k < depth; ++k) sum += a(r, k) * (c < 0 ? 1 : b(k, c));
    return sum;
  };
  multiply({out, a, b, bias.repeated(rows), relu});
  out.expect("dense", [&](Index r, Index c) { return std::max(0., product(r, c) + bias(0, c)); });
  multiply({out, a, b, {}, relu, gate, {}, row_sums});
  out.expect("gated", [&](Index r, Index c) { return gate(r, c) > 0 ? product(r, c) : 0; });
  row_sums.expect("row sums", [&](Index, Index r) { return product(r, -1); });
  multiply({out, a, b, {}, activation_named("sigmoid"), {}, before});
  before.expect("pre-activation", product);
  if (depth > 1000) return;  // the sums are so large that their rounding would show
  out.expect("sigmoid in the epilogue",
             [&](Index r, Index c) { return 1 / (1 + std::exp(-product(r, c))); });
}

void check_all(Dtype dtype) {
  for (const auto& [rows, cols] : {std::pair{70, 3}, {37, 21}, {19, 137}, {2, 4500}}) {
    for (const bool by_columns : {false, true}) {
      check_rows(dtype, rows, cols, by_columns);
      check_elementwise(dtype, rows, cols, by_columns);
    }
  }
  for (int layout = 0; layout < 4; ++layout) {
    check_product(dtype, 2, 70, 270, layout);
    check_product(dtype, 53, 5, 83, layout);
    check_product(dtype, 13, 270, 19, layout);
    check_product(dtype, 270, 71, 2, layout);
    check_product(dtype, 9, 9000, 3, layout);  // these two are deep enough to carry their sums
    check_product(dtype, 4, 35000, 3, layout);
  }
}

TORCHNN_END_KERNELS

int main() {
  using namespace torchnn;
  export_relu_in_products(), export_sigmoid_in_products();
  check_all(kRealDtype);
  if (!kIsDouble) check_all(Dtype::bfloat16), check_all(Dtype::float16);
  std::printf("%d checks, %d failures\n", checks, failures);
  return failures != 0;
}
