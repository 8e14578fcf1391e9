// The kernels against scalar formulas, without Python or torch, for emulated processors.
#include <cstdio>
#include <random>

#include "../csrc/dispatch.h"

using namespace torchnn;

namespace {

std::mt19937 generator;
int checks = 0, failures = 0;

// A matrix with memory of its own, holding random values from 1/8 to 2 in size.
struct Owned : Matrix {
  std::vector<char> bytes;

  Owned(Dtype type, Index height, Index width, bool by_columns = false)
      : bytes(height * width * itemsize(type)) {
    static_cast<Matrix&>(*this) = {
        bytes.data(),           bytes.data() + bytes.size(), height, width,
        by_columns ? 1 : width, by_columns ? height : 1,     type};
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

  Stack stack() const { return Stack{*this, 1, 0}; }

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
    std::printf("%s, %s, dtype %d, %d x %d: off by %g\n", active_target->name, what, int(dtype),
                int(rows), int(cols), worst);
  }
};

void check_rows(Dtype dtype, Index rows, Index classes, bool by_columns) {
  const Kernels& kernels = kernels_for(dtype);
  const Dtype wide = dtype == Dtype::float64 ? dtype : Dtype::float32;
  const Owned x(dtype, rows, classes, by_columns), g(dtype, rows, classes), p(dtype, rows, classes),
      dx(dtype, rows, classes, by_columns), labels(Dtype::int64, rows, 1), losses(wide, rows, 1),
      weight(wide, 1, classes), statistics(wide, 1, kStatistics * rows + 1);
  const auto sums = [&](const auto& term) {
    std::vector<double> totals(rows);
    for (Index i = 0; i < rows * classes; ++i)
      totals[i / classes] += term(i / classes, i % classes);
    return totals;
  };

  kernels.softmax_forward({x.stack(), {}, p.stack()});
  const auto plain = sums([&](Index r, Index c) { return std::exp(x(r, c)); });
  p.expect("softmax", [&](Index r, Index c) { return std::exp(x(r, c)) / plain[r]; });
  kernels.softmax_backward({p.stack(), g.stack(), dx.stack()});
  const auto dots = sums([&](Index r, Index c) { return g(r, c) * p(r, c); });
  dx.expect("softmax backward", [&](Index r, Index c) { return p(r, c) * (g(r, c) - dots[r]); });

  const auto label = [&](Index r) -> Index& { return *labels.at<Index>(r, 0); };
  for (Index r = 0; r < rows; ++r) label(r) = r % 5 == 1 ? -100 : generator() % classes;
  Loss job{x.stack(), labels.stack(), weight,     -100,           Reduction::none, 0.1, 1, 3, 0,
           0,         classes,        statistics, losses.stack(), dx.stack()};
  const auto z = [&](Index r, Index c) { return 3 * std::tanh(x(r, c) / 3); };
  const auto q = [&](Index r, Index c) {
    return label(r) < 0 ? 0 : weight(0, c) * (0.9 * (c == label(r)) + 0.1 / classes);
  };
  const auto total = sums([&](Index r, Index c) { return std::exp(z(r, c)); }), mass = sums(q);
  const auto loss =
      sums([&](Index r, Index c) { return q(r, c) * (std::log(total[r]) - z(r, c)); });
  kernels.loss_forward(job);
  losses.expect("loss", [&](Index r, Index) { return loss[r]; });
  kernels.loss_backward(job);  // the losses serve as their own upstream gradient
  dx.expect("loss backward", [&](Index r, Index c) {
    const double slope = 1 - z(r, c) * z(r, c) / 9;
    return losses(r, 0) * (mass[r] * std::exp(z(r, c)) / total[r] - q(r, c)) * slope;
  });

  job.logits = p.stack(), job.label_smoothing = 0, job.eps = 1e-30;  // `p` still holds the softmax
  const auto gain = [&](Index r, Index c) { return c == label(r) ? weight(0, c) : 0; };
  const auto cost = sums([&](Index r, Index c) { return -gain(r, c) * std::log(p(r, c)); });
  kernels.categorical_forward(job);
  losses.expect("categorical", [&](Index r, Index) { return cost[r]; });

  kernels.map({Formula::sigmoid, {p, x}, {}, 1, {}});
  p.expect("sigmoid", [&](Index r, Index c) { return 1 / (1 + std::exp(-x(r, c))); });
  kernels.map({Formula::relu_backward, {p, g, x}, {}, 1, {}});
  p.expect("relu backward", [&](Index r, Index c) { return x(r, c) > 0 ? g(r, c) : 0; });
}

void check_product(Dtype dtype, Index rows, Index depth, Index cols, int layout) {
  const Owned a(dtype, rows, depth, layout & 1), b(dtype, depth, cols, layout & 2);
  const Owned bias(dtype, 1, cols), out(dtype, rows, cols), gate(dtype, rows, cols);
  const Owned row_sums(dtype, 1, rows);
  const auto product = [&](Index r, Index c) {
    double sum = 0;
    for (Index k = 0; k < depth; ++k) sum += a(r, k) * (c < 0 ? 1 : b(k, c));
    return sum;
  };
  kernels_for(dtype).multiply({out, a, b, bias.repeated(rows), Activation::relu});
  out.expect("dense", [&](Index r, Index c) { return std::max(0., product(r, c) + bias(0, c)); });
  kernels_for(dtype).multiply({out, a, b, {}, Activation::relu, gate, row_sums});
  out.expect("gated", [&](Index r, Index c) { return gate(r, c) > 0 ? product(r, c) : 0; });
  row_sums.expect("row sums", [&](Index, Index r) { return product(r, -1); });
}

}  // namespace

int main() {
  for (const Target* target : supported_targets()) {
    active_target = target;
    for (const Dtype dtype : {Dtype::float32, Dtype::float64, Dtype::bfloat16, Dtype::float16}) {
      for (const auto& [rows, classes] : {std::pair{70, 3}, {37, 21}, {19, 137}, {2, 4500}}) {
        for (const bool by_columns : {false, true}) check_rows(dtype, rows, classes, by_columns);
      }
      for (int layout = 0; layout < 4; ++layout) {
        check_product(dtype, 2, 70, 270, layout);
        check_product(dtype, 53, 5, 83, layout);
        check_product(dtype, 13, 270, 19, layout);
        check_product(dtype, 270, 71, 2, layout);
      }
    }
    std::printf("checked %s\n", target->name);
  }
  std::printf("%d checks, %d failures\n", checks, failures);
  return failures != 0;
}
