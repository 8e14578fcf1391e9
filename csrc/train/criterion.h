// Any of our losses as the last part of a training step: its value, and its gradient at once.
#pragma once

#include "../ops/absolute_error.cpp"
#include "../ops/categorical_cross_entropy.cpp"
#include "../ops/huber_error.cpp"
#include "../ops/sigmoid_cross_entropy.cpp"
#include "../ops/softmax_cross_entropy.cpp"
#include "../ops/squared_error.cpp"

TORCHNN_BEGIN_KERNELS

// The op's name, its options, Huber's delta or the clip's eps, its weight, and its pos_weight.
using CriterionSpec =
    std::tuple<std::string_view, LossOptions, double, OptionalTensor, OptionalTensor>;

class Criterion {
 public:
  explicit Criterion(const CriterionSpec& spec)
      : name_(std::get<0>(spec)),
        options_(std::get<1>(spec)),
        number_(std::get<2>(spec)),
        weight_(std::get<3>(spec)),
        pos_weight_(std::get<4>(spec)) {}

  // Whether the op and its twin both take these as they are. Of `scores` only the shape is read.
  bool takes(const View& scores, const View& target) const {
    const bool is_alike = target.dtype == scores.dtype && target.has_shape_of(scores);
    for (const View* weight : {&weight_, &pos_weight_}) {
      if (*weight && weight->dtype != scores.dtype) return false;
    }
    if (!has_classes()) {
      return is_alike && broadcasts(weight_, scores) && broadcasts(pos_weight_, scores);
    }
    if (scores.ndim != 2 && scores.ndim != 3) return false;
    if (weight_ && (weight_.ndim != 1 || weight_.shape[0] != scores.shape[1])) return false;
    if (is_alike) return scores.shape[1] > 1 && std::get<0>(options_) < 0;
    return target.dtype == Dtype::int64 && target.ndim == scores.ndim - 1 &&
           target.shape[0] == scores.shape[0] && target.numel() * scores.shape[1] == scores.numel();
  }

  // What the sum of a batch's losses is divided by, for scores of `width` columns. It is 0 if the
  // batch cannot be taken in parts. Throws for a bad label.
  double divisor(const View& target, Index width) const {
    if (!has_classes()) {
      const bool has_rows = weight_.ndim == 2 || pos_weight_.ndim == 2;
      return has_rows ? 0 : std::get<1>(options_) == "mean" ? double(target.numel()) : 1;
    }
    // The scores do not exist yet, and only their shape is read.
    Real zero = 0;
    const Index shape[] = {target.shape[0], width}, strides[] = {0, 0};
    View scores = view_of(zero);
    scores.ndim = 2, scores.shape = shape, scores.strides = strides;
    const LossOperands operands(scores, target, weight_, options_, {});
    if (target.dtype == Dtype::int64) {
      operands.check_labels(name_ == "softmax_cross_entropy" ? operands.ignore_index : 0);
    }
    return ClassLoss(operands, Denormals::keep).find_divisor();
  }

  Criterion summed() const {
    Criterion other = *this;
    std::get<1>(other.options_) = "sum";
    return other;
  }

  // The loss and its gradient. Throws for a bad label.
  std::array<Tensor, 2> operator()(const Tensor& x, const Tensor& t) const {
    const std::string_view reduction = std::get<1>(options_);
    Real unit = 1;
    const Tensor one(view_of(unit));
    // Calls an op whose two kernels take the same arguments.
    const auto both = [&](auto forward, auto backward, const auto&... more) {
      return std::array{forward(x.alias(), t.alias(), reduction, more...),
                        backward(one.alias(), x.alias(), t.alias(), reduction, more...)};
    };
    if (name_ == "softmax_cross_entropy") return softmax_loss(x, t, one);
    if (name_ == "squared_error") return both(squared_error, squared_error_backward);
    if (name_ == "huber_error") return both(huber_error, huber_error_backward, number_);
    if (name_ == "categorical_cross_entropy") {
      return both(categorical_cross_entropy, categorical_cross_entropy_backward, number_);
    }
    if (name_ == "absolute_error") {
      Tensor difference = mapped([&](Vec target, Vec v) { return v - target; }, t, x);
      return {absolute_error(x.alias(), t.alias(), reduction),
              absolute_error_backward(one.alias(), std::move(difference), reduction)};
    }
    require(name_ == "sigmoid_cross_entropy", "unknown loss");
    Index strides[2][Pool::kMostDims];
    return both(sigmoid_cross_entropy, sigmoid_cross_entropy_backward,
                expanded(weight_, x, strides[0]), expanded(pos_weight_, x, strides[1]));
  }

 private:
  bool has_classes() const {
    return name_ == "softmax_cross_entropy" || name_ == "categorical_cross_entropy";
  }

  std::array<Tensor, 2> softmax_loss(const Tensor& x, const Tensor& t, const Tensor& one) const {
    // In half precision one pass would round the gradient twice.
    if (x.dtype == kRealDtype) {
      auto both = softmax_cross_entropy_with_gradient(x.alias(), t.alias(), weight_, options_);
      if (both) return std::move(*both);
    }
    auto [loss, statistics, _] =
        softmax_cross_entropy(x.alias(), t.alias(), weight_, options_, 1, {});
    return {std::move(loss),
            softmax_cross_entropy_backward(one.alias(), x.alias(), t.alias(), weight_, options_,
                                           std::move(statistics), false, {})};
  }

  static bool broadcasts(const View& weight, const View& to) {
    const int skipped = to.ndim - weight.ndim;
    for (int dim = 0; skipped >= 0 && dim < weight.ndim; ++dim) {
      if (weight.shape[dim] != 1 && weight.shape[dim] != to.shape[skipped + dim]) return false;
    }
    return skipped >= 0;
  }

  static View expanded(const View& weight, const View& to, Index* strides) {
    for (int dim = 0; dim < to.ndim; ++dim) {
      const int own = dim - (to.ndim - weight.ndim);
      strides[dim] = own >= 0 && weight.shape[own] > 1 ? weight.strides[own] : 0;
    }
    return {weight.data, weight.end, weight.dtype, to.ndim, to.shape, strides};
  }

  const std::string_view name_;
  LossOptions options_;
  const double number_;
  const View &weight_, &pos_weight_;
};

TORCHNN_END_KERNELS
