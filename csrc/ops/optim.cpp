// The updates of SGD and Adam, each in one pass over a parameter p, its gradient g and its state.
//
//   SGD    b = momentum b + (1 - dampening) g      p -= lr b, or with Nesterov lr (g + momentum b)
//   Adam   m += (1 - beta1) (g - m)                p -= lr m' / (sqrt(v') + eps)
//          v = beta2 v + (1 - beta2) g^2           m' = m / (1 - beta1^t), and v' likewise
//
// Weight decay adds a multiple of p to g or, decoupled, shrinks p itself.
#pragma once

#include <cmath>

#include "../loops/elementwise.h"

TORCHNN_BEGIN_KERNELS

// momentum, dampening, nesterov
using SgdOptions = std::tuple<double, double, bool>;
// betas, eps, amsgrad, decoupled_weight_decay
using AdamOptions = std::tuple<std::tuple<double, double>, double, bool, bool>;
// lr, weight_decay, maximize, and one of the two above
using GroupOptions =
    std::tuple<double, double, bool, std::optional<SgdOptions>, std::optional<AdamOptions>>;
// A group is nullopt if it has options that these kernels lack.
using Groups = std::vector<std::optional<GroupOptions>>;

// A parameter; the number of its group; whether its state is new; and that state: b or m, v, the
// largest v so far, and t.
using Parameter =
    std::tuple<StateTensor, Index, bool, StateTensor, StateTensor, StateTensor, StateTensor>;

// The averages of an idle unit decay into denormals, which are slow, and then stay there.
TORCHNN_INLINE Vec flushed(Vec v, Real smallest = std::numeric_limits<Real>::min()) {
  return minus_abs(v) > -smallest ? Vec{} : v;
}

class Update {
 public:
  Update(const Parameter& parameter, const GroupOptions& options)
      : p_(std::get<0>(parameter)),
        is_new_(std::get<2>(parameter)),
        average_(std::get<3>(parameter)),
        square_(std::get<4>(parameter)),
        largest_square_(std::get<5>(parameter)),
        step_(std::get<6>(parameter)),
        lr_(std::get<0>(options)),
        decay_(std::get<1>(options)),
        sign_(std::get<2>(options) ? -1 : 1),
        sgd_(std::get<3>(options)),
        adam_(std::get<4>(options)) {}

  // Nothing may be changed until every parameter is known to be fit.
  static bool is_fit(const Parameter& parameter, const Groups& groups) {
    const auto& options = groups.at(std::get<1>(parameter));
    return options && Update(parameter, *options).has_fit_tensors();
  }

  // If the update only adds a multiple of g to p, that multiple.
  std::optional<double> plain_rate() const {
    if (!sgd_ || std::get<0>(*sgd_) != 0 || decay_ != 0) return {};
    return -sign_ * lr_;
  }

  // The gradient is `scale` times `grad`.
  void apply(const View& grad, double scale) const {
    sgd_ ? apply_sgd(grad, Real(sign_ * scale)) : apply_adam(grad, Real(sign_ * scale));
  }

 private:
  bool has_fit_tensors() const {
    const auto is_like_p = [&](const View& tensor) {
      for (int dim = 0; dim < tensor.ndim; ++dim) {
        if (tensor.strides[dim] == 0 && tensor.shape[dim] > 1) return false;
      }
      return tensor.dtype == p_.dtype && tensor.has_shape_of(p_);
    };
    if (!is_float(p_.dtype) || (p_.dtype == Dtype::float64) != kIsDouble || !is_like_p(p_)) {
      return false;
    }
    if (sgd_) return std::get<0>(*sgd_) == 0 || is_like_p(average_);
    return adam_ && is_like_p(average_) && is_like_p(square_) &&
           (!std::get<2>(*adam_) || is_like_p(largest_square_)) && step_.ndim == 0 &&
           (step_.dtype == Dtype::float32 || step_.dtype == Dtype::float64);
  }

  void apply_sgd(const View& grad, Real scale) const {
    const Real lr = Real(lr_), decay = Real(decay_), momentum = Real(std::get<0>(*sgd_));
    const auto decayed = [=](Vec p, Vec g) { return scale * g + weigh(splat(decay), p); };
    if (std::get<0>(*sgd_) == 0) {
      return map([=](Vec p, Vec g) { return p - lr * decayed(p, g); }, outputs(p_), p_, grad);
    }
    const Real share = is_new_ ? 1 : Real(1 - std::get<1>(*sgd_));  // the first b is g itself
    const bool nesterov = std::get<2>(*sgd_);
    const auto step = [=](Vec p, Vec g, Vec b) {
      g = decayed(p, g), b = flushed(momentum * b + share * g);
      return std::array{p - lr * (nesterov ? g + momentum * b : b), b};
    };
    map(step, outputs(p_, average_), p_, grad, average_);
  }

  template <class T>
  double count_step() const {
    const T count = unaligned(reinterpret_cast<T*>(step_.data)) + 1;
    std::memcpy(step_.data, &count, sizeof count);
    return count;
  }

  void apply_adam(const View& grad, Real scale) const {
    const auto [betas, given_eps, amsgrad, is_decoupled] = *adam_;
    const auto [beta1, beta2] = betas;
    const double t = step_.dtype == Dtype::float32 ? count_step<float>() : count_step<double>();
    // v's correction is moved from under the root into the rate and eps, to spare a division.
    const double root = std::sqrt(1 - std::pow(beta2, t));
    const Real rate = Real(lr_ * root / (1 - std::pow(beta1, t))), eps = Real(given_eps * root);
    const Real decay = is_decoupled ? 0 : Real(decay_);
    const Real shrink = is_decoupled ? Real(1 - lr_ * decay_) : 1;
    const Real share1 = Real(1 - beta1), share2 = Real(1 - beta2), keep2 = Real(beta2);
    // A denormal v is negligible only beside an ordinary eps.
    const Real smallest = eps > Real(1e-12) ? std::numeric_limits<Real>::min() : 0;

    const auto averages = [=](Vec p, Vec g, Vec m, Vec v) {
      g = scale * g + weigh(splat(decay), p);
      return std::array{flushed(m + share1 * (g - m), smallest),
                        flushed(keep2 * v + share2 * g * g, smallest)};
    };
    const auto moved = [=](Vec p, Vec m, Vec v) { return shrink * p - rate * m / (sqrt(v) + eps); };
    if (!amsgrad) {
      const auto step = [=](Vec p, Vec g, Vec old_m, Vec old_v) {
        const auto [m, v] = averages(p, g, old_m, old_v);
        return std::array{moved(p, m, v), m, v};
      };
      return map(step, outputs(p_, average_, square_), p_, grad, average_, square_);
    }
    const auto step = [=](Vec p, Vec g, Vec old_m, Vec old_v, Vec largest) {
      const auto [m, v] = averages(p, g, old_m, old_v);
      largest = max(largest, v);
      return std::array{moved(p, m, largest), m, v, largest};
    };
    map(step, outputs(p_, average_, square_, largest_square_), p_, grad, average_, square_,
        largest_square_);
  }

  const View& p_;
  const bool is_new_;
  const View &average_, &square_, &largest_square_, &step_;
  const double lr_, decay_, sign_;
  const std::optional<SgdOptions>& sgd_;
  const std::optional<AdamOptions>& adam_;
};

// The first tensor only chooses the variant. Returns None. If an operand does not fit, it declines
// and has changed nothing.
inline std::optional<Tensor> update_parameters(Tensor, std::vector<Parameter> parameters,
                                               std::vector<Tensor> grads, Groups groups) {
  require(grads.size() == parameters.size(), "each parameter needs a gradient");
  for (std::size_t i = 0; i < grads.size(); ++i) {
    const Tensor& p = std::get<0>(parameters[i]);
    if (grads[i].dtype != p.dtype || !grads[i].has_shape_of(p) || p.is_negated()) return {};
    if (!Update::is_fit(parameters[i], groups)) return {};
  }
  for (std::size_t i = 0; i < grads.size(); ++i) {
    Update(parameters[i], *groups[std::get<1>(parameters[i])]).apply(grads[i], 1);
  }
  return Tensor();
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(update_parameters)
