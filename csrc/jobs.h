// Tensors become the kernels' jobs here. Python has already checked what users passed; these checks
// see to it that no mistake, of anyone's, lets a kernel touch memory outside a tensor.
#pragma once

#include <initializer_list>
#include <string_view>
#include <tuple>

#include "kernels.h"
#include "tensor.h"

namespace torchnn {

using OptionalTensor = std::optional<Tensor>;

// The value of an enum whose names are listed in order.
template <class Enum>
Enum named(std::string_view name, std::initializer_list<std::string_view> names) {
  const auto found = std::find(names.begin(), names.end(), name);
  require(found != names.end(), "unknown name of a reduction, activation or formula");
  return Enum(found - names.begin());
}

inline Activation activation_named(std::string_view name) {
  return named<Activation>(name, {"none", "relu", "sigmoid"});
}

// Checks the operands of one call against the dtype that chooses its kernels.
struct Operands {
  Dtype dtype;

  Matrix typed(const Matrix& matrix) const {
    require(matrix.dtype < Dtype::int64 &&
                (matrix.dtype == Dtype::float64) == (dtype == Dtype::float64),
            "an operand has the wrong dtype");
    return matrix;
  }
  Matrix shaped(const Matrix& matrix, Index rows, Index cols) const {
    require(matrix.rows == rows && matrix.cols == cols, "an operand has the wrong shape");
    return typed(matrix);
  }
  Matrix shaped(const OptionalTensor& tensor, Index rows, Index cols) const {
    return tensor ? shaped(tensor->matrix(), rows, cols) : Matrix{};
  }
  Stack like(const Stack& model, const Stack& stack, Index cols) const {
    require(stack.count == model.count, "an operand has the wrong shape");
    return {shaped(stack.first, model.first.rows, cols), stack.count, stack.stride};
  }
  Stack like(const Stack& model, const Stack& stack) const {
    return like(model, stack, model.first.cols);
  }
};

// ---- The losses on classes.

// torchnn.options.LossOptions.
using LossOptions = std::tuple<Index, std::string_view, double, double, double, double>;
// The first class of a shard of the logits, and the number of classes in all.
using Shard = std::optional<std::pair<Index, Index>>;

inline Loss loss_job(const Tensor& logits, const Tensor& target, const OptionalTensor& class_weight,
                     const LossOptions& options, const Shard& shard) {
  const Operands operands{logits.dtype};
  require(logits.ndim == 2 || logits.ndim == 3, "logits must have shape (N, C) or (N, C, D)");
  Loss job{};
  job.logits = logits.stack(1, 2);
  const Index classes = operands.typed(job.logits.first).cols;

  std::string_view reduction;
  std::tie(job.ignore_index, reduction, job.label_smoothing, job.logit_scale, job.softcap,
           job.z_loss) = options;
  job.reduction = named<Reduction>(reduction, {"none", "mean", "sum"});
  std::tie(job.first_class, job.total_classes) = shard.value_or(std::pair{0, classes});
  require(0 <= job.first_class && classes <= job.total_classes &&
              job.first_class <= job.total_classes - classes,
          "the shard lies outside the classes");
  require(job.total_classes <= INT32_MAX, "there must be fewer than 2^31 classes");
  job.class_weight = operands.shaped(class_weight, 1, job.total_classes);

  if (target.dtype == Dtype::int64) {
    job.target = target.stack(1, 1);
    require(job.target.count == job.logits.count && job.target.first.rows == job.logits.first.rows,
            "there must be one label for each position");
  } else {
    job.target = operands.like(job.logits, target.stack(1, 2));
  }
  return job;
}

// It ignores no label, so the caller checks them: -1 serves only to pad a block.
inline Loss categorical_job(const Tensor& p, const Tensor& target, std::string_view reduction,
                            double eps) {
  Loss job = loss_job(p, target, {}, {-1, reduction, 0, 1, 0, 0}, {});
  job.eps = eps;
  return job;
}

inline Index statistics_size(const Loss& job) {
  return kStatistics * job.logits.count * job.logits.first.rows + 1;
}

inline void add_losses(Loss& job, const Tensor& losses, const OptionalTensor& statistics) {
  const Operands operands{job.logits.first.dtype};
  if (job.reduction == Reduction::none) {
    job.losses = operands.like(job.logits, losses.stack(1, 1), 1);
  } else {
    job.losses = {operands.shaped(losses, 1, 1).repeated(job.logits.first.rows), job.logits.count};
  }
  job.statistics = operands.shaped(statistics, 1, statistics_size(job));
  require(!statistics || (job.statistics.col_stride == 1 && itemsize(statistics->dtype) > 2),
          "the statistics are not the forward pass's");
}

// ---- Softmax.

inline Softmax softmax_job(const Tensor& output, const Tensor& input, const OptionalTensor& grad,
                           int dim) {
  const Operands operands{input.dtype};
  require(0 <= dim && dim < input.ndim, "no such dimension");
  const Stack model = input.stack(dim, dim + 1);
  return {model, grad ? operands.like(model, grad->stack(dim, dim + 1)) : Stack{},
          operands.like(model, output.stack(dim, dim + 1))};
}

// ---- Elementwise maps.

// A 0-d input is repeated. With `sums`, the output is one number.
inline Map map_job(std::string_view formula, const Tensor& output,
                   const std::vector<Tensor>& inputs, double scale, bool sums) {
  Map job{};
  job.formula = named<Formula>(formula, {"relu", "relu_backward", "sigmoid", "sigmoid_backward",
                                         "step", "squared_error", "squared_error_backward"});
  constexpr std::size_t kInputs[] = {1, 2, 1, 2, 1, 2, 3};
  require(inputs.size() == kInputs[int(job.formula)], "wrong number of operands");
  job.scale = scale;
  if (sums) job.total = output.matrix();

  const Tensor& model = sums ? inputs.back() : output;
  const auto operand = [&](std::size_t i) -> const Tensor& {
    return i > 0 ? inputs[i - 1] : model;
  };
  std::vector<Map::Axis> axes;
  axes.reserve(model.ndim + 2);
  for (int dim = model.ndim; dim-- > 0;) {
    Map::Axis axis{model.shape[dim], {}};
    for (std::size_t i = 0; i <= inputs.size(); ++i) {
      if (operand(i).ndim == 0) continue;
      require(operand(i).ndim == model.ndim && operand(i).shape[dim] == axis.size,
              "an operand has the wrong shape");
      axis.strides[i] = operand(i).strides[dim];
    }
    if (axis.size == 1) continue;
    // Innermost first, in the order of the output's memory.
    const auto is_outer = [&](const Map::Axis& other) {
      return other.strides[0] > axis.strides[0];
    };
    axes.insert(std::find_if(axes.begin(), axes.end(), is_outer), axis);
  }

  // Axes merge wherever every operand allows it.
  for (std::size_t outer = axes.size(); outer-- > 1;) {
    Map::Axis& inner = axes[outer - 1];
    if (std::equal(inner.strides.begin(), inner.strides.end(), axes[outer].strides.begin(),
                   [&](Index a, Index b) { return a * inner.size == b; })) {
      inner.size *= axes[outer].size;
      axes.erase(axes.begin() + outer);
    }
  }
  axes.resize(std::max<std::size_t>(axes.size(), 2), {1, {}});
  // A very short axis would leave most lanes empty.
  if (axes[0].size < 8 && axes[1].size > 8) std::swap(axes[0], axes[1]);
  for (std::size_t i = 0; i <= inputs.size(); ++i) {
    job.operands[i] = Operands{output.dtype}.typed(
        operand(i).matrix({axes[1].size, axes[1].strides[i]}, {axes[0].size, axes[0].strides[i]}));
  }
  job.outer_axes.assign(axes.begin() + 2, axes.end());
  return job;
}

// ---- Products.

// The addend is one row, or has the output's shape.
inline Product product_job(const Tensor& out, const Tensor& left, const Tensor& right,
                           const OptionalTensor& addend) {
  const Operands operands{out.dtype};
  const Matrix a = operands.typed(left.matrix());
  const Index cols = right.matrix().cols;
  return {operands.shaped(out, a.rows, cols), a, operands.shaped(right, a.cols, cols),
          addend && addend->ndim == 1 ? operands.shaped(addend, 1, cols).repeated(a.rows)
                                      : operands.shaped(addend, a.rows, cols)};
}

// `parameters` holds a weight and a bias for each layer.
inline Network network_job(const Tensor& input, const std::vector<OptionalTensor>& parameters,
                           const std::vector<std::string_view>& activations) {
  const Operands operands{input.dtype};
  const std::size_t depth = activations.size();
  require(input.ndim > 0 && depth > 0 && parameters.size() == 2 * depth, "bad network");
  Network job{};
  job.input = operands.typed(input.matrix());
  job.layers.resize(depth);
  Index width = job.input.cols;
  for (std::size_t i = 0; i < depth; ++i) {
    const OptionalTensor& weight = parameters[2 * i];
    require(weight && weight->ndim == 2, "a weight must have two dimensions");
    Layer& layer = job.layers[i];
    layer.weight = operands.shaped(weight, weight->shape[0], width);
    width = layer.weight.rows;
    layer.bias = operands.shaped(parameters[2 * i + 1], 1, width);
    layer.activation = activation_named(activations[i]);
  }
  return job;
}

// What backward needs: the upstream gradient, each layer's input, and what made the first.
inline void add_saved(Network& job, const Tensor& grad, const std::vector<Tensor>& inputs,
                      std::string_view input_activation) {
  const Operands operands{job.input.dtype};
  require(inputs.size() == job.layers.size(), "there must be one input for each layer");
  job.grad = operands.shaped(grad, job.input.rows, job.layers.back().weight.rows);
  job.input_activation = activation_named(input_activation);
  for (std::size_t i = 1; i < inputs.size(); ++i) {
    job.layers[i - 1].output =
        operands.shaped(inputs[i], job.input.rows, job.layers[i].weight.cols);
  }
}

}  // namespace torchnn
