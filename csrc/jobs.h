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
  require(found != names.end(), "unknown name");
  return Enum(found - names.begin());
}

inline Activation activation_named(std::string_view name) {
  return named<Activation>(name, {"none", "relu", "sigmoid"});
}

// Checks the operands of one call against the dtype that chooses its kernels.
struct Operands {
  Dtype dtype;

  Matrix shaped(const Matrix& matrix, Index rows, Index cols) const {
    require(matrix.rows == rows && matrix.cols == cols, "operand of the wrong shape");
    require(matrix.dtype < Dtype::int64 &&
                (matrix.dtype == Dtype::float64) == (dtype == Dtype::float64),
            "operand of the wrong dtype");
    return matrix;
  }
  Matrix input(const OptionalTensor& tensor, Index rows, Index cols) const {
    return tensor ? shaped(tensor->matrix(), rows, cols) : Matrix{};
  }
  Matrix output(const OptionalTensor& tensor, Index rows, Index cols) const {
    if (tensor) prefer_huge_pages(tensor->data, tensor->end);
    return input(tensor, rows, cols);
  }
  Stack like(const Stack& model, const Stack& stack, Index cols) const {
    require(stack.count == model.count, "operand of the wrong shape");
    return {shaped(stack.first, model.first.rows, cols), stack.count, stack.stride};
  }
  Stack like(const Stack& model, const Stack& stack) const {
    return like(model, stack, model.first.cols);
  }
};

// ---- The softmax loss.

// torchnn.options.LossOptions.
using LossOptions = std::tuple<Index, std::string_view, double, double, double, double>;
// The first class of a shard of the logits, and the number of classes in all.
using Shard = std::optional<std::pair<Index, Index>>;

inline Loss loss_job(const Tensor& logits, const Tensor& target, const OptionalTensor& class_weight,
                     const LossOptions& options, const Shard& shard, const Tensor& losses,
                     const OptionalTensor& statistics, const OptionalTensor& grad_logits) {
  const Operands operands{logits.dtype};
  const auto& [ignore_index, reduction, smoothing, scale, softcap, z_loss] = options;
  Loss job{};
  job.logits = logits.stack(1, 2);
  operands.like(job.logits, job.logits);
  const Index groups = job.logits.count, positions = job.logits.first.rows;
  const Index classes = job.logits.first.cols;

  job.ignore_index = ignore_index, job.label_smoothing = smoothing;
  job.logit_scale = scale, job.softcap = softcap, job.z_loss = z_loss;
  job.reduction = named<Reduction>(reduction, {"none", "mean", "sum"});
  std::tie(job.first_class, job.total_classes) = shard.value_or(std::pair{0, classes});
  require(0 <= job.first_class && job.first_class <= job.total_classes - classes, "bad shard");
  job.class_weight = operands.input(class_weight, 1, job.total_classes);

  if (target.dtype == Dtype::int64) {
    job.target = target.stack(1, 1);
    require(job.target.count == groups && job.target.first.rows == positions, "wrong label count");
  } else {
    job.target = operands.like(job.logits, target.stack(1, 2));
  }
  if (job.reduction == Reduction::none) {
    job.losses = operands.like(job.logits, losses.stack(1, 1), 1);
  } else {
    job.losses = {operands.input(losses, 1, 1).repeated(positions), groups, 0};
  }
  if (statistics) {
    job.statistics = operands.output(statistics, 1, kStatistics * groups * positions + 1);
    require(job.statistics.col_stride == 1 && itemsize(statistics->dtype) > 2, "bad statistics");
  }
  if (grad_logits) {
    job.grad_logits = operands.like(job.logits, grad_logits->stack(1, 2));
    prefer_huge_pages(grad_logits->data, grad_logits->end);
  }
  return job;
}

// ---- Softmax.

inline Softmax softmax_job(const Tensor& output, const Tensor& input, const OptionalTensor& grad,
                           int dim) {
  const Operands operands{input.dtype};
  require(0 <= dim && dim < input.ndim, "no such dimension");
  const Stack model = input.stack(dim, dim + 1);
  prefer_huge_pages(output.data, output.end);
  return {operands.like(model, model),
          grad ? operands.like(model, grad->stack(dim, dim + 1)) : Stack{},
          operands.like(model, output.stack(dim, dim + 1))};
}

// ---- Elementwise maps.

// A 0-d input is repeated. A 0-d output of larger inputs receives their sum.
inline Map map_job(std::string_view formula, const Tensor& output,
                   const std::vector<Tensor>& inputs, double scale) {
  Map job{};
  job.formula = named<Formula>(formula, {"relu", "relu_backward", "sigmoid", "sigmoid_backward",
                                         "step", "squared_error", "squared_error_backward"});
  constexpr std::size_t kInputs[] = {1, 2, 1, 2, 1, 2, 3};
  require(inputs.size() == kInputs[int(job.formula)], "wrong number of operands");
  job.scale = scale;
  const Tensor& model = inputs.back();
  const Operands operands{output.dtype};
  const bool sums = job.formula == Formula::squared_error && output.ndim == 0;
  if (sums) job.total = operands.input(output, 1, 1);
  require(sums || output.ndim == model.ndim, "operand of the wrong shape");
  prefer_huge_pages(output.data, output.end);

  const auto operand = [&](std::size_t i) -> const Tensor& {
    return i > 0 ? inputs[i - 1] : sums ? model : output;
  };
  std::vector<Map::Axis> axes;
  axes.reserve(model.ndim + 2);
  for (int dim = model.ndim; dim-- > 0;) {
    Map::Axis axis{model.shape[dim], {}};
    for (std::size_t i = 0; i <= inputs.size(); ++i) {
      if (operand(i).ndim == 0) continue;
      require(operand(i).ndim == model.ndim && operand(i).shape[dim] == axis.size,
              "operand of the wrong shape");
      axis.strides[i] = operand(i).strides[dim];
    }
    if (axis.size > 1) axes.push_back(axis);
  }

  // Innermost first in the output's order, and merged wherever every operand allows it.
  std::sort(axes.begin(), axes.end(), [](auto& a, auto& b) { return a.strides[0] < b.strides[0]; });
  for (std::size_t outer = axes.size(); outer-- > 1;) {
    Map::Axis& inner = axes[outer - 1];
    if (std::equal(inner.strides.begin(), inner.strides.end(), axes[outer].strides.begin(),
                   [&](Index a, Index b) { return a * inner.size == b; })) {
      inner.size *= axes[outer].size;
      axes.erase(axes.begin() + outer);
    }
  }
  axes.resize(std::max<std::size_t>(axes.size(), 2), {1, {}});
  for (std::size_t i = 0; i <= inputs.size(); ++i) {
    const Matrix plane =
        operand(i).matrix({axes[1].size, axes[1].strides[i]}, {axes[0].size, axes[0].strides[i]});
    job.operands[i] = operands.shaped(plane, plane.rows, plane.cols);
  }
  job.outer_axes.assign(axes.begin() + 2, axes.end());
  return job;
}

// ---- Products.

// The addend is one row, or has the output's shape.
inline Product product_job(const Tensor& out, const Tensor& left, const Tensor& right,
                           const OptionalTensor& addend) {
  const Operands operands{out.dtype};
  const Matrix a = left.matrix();
  const Index cols = right.matrix().cols;
  return {operands.output(out, a.rows, cols), operands.shaped(a, a.rows, a.cols),
          operands.input(right, a.cols, cols),
          addend && addend->ndim == 1 ? operands.input(addend, 1, cols).repeated(a.rows)
                                      : operands.input(addend, a.rows, cols)};
}

// `parameters` and `parameter_grads` hold a weight and a bias for each layer.
inline Network network_job(const Tensor& input, const std::vector<OptionalTensor>& parameters,
                           const std::vector<std::string_view>& activations,
                           const std::vector<OptionalTensor>& outputs) {
  const Operands operands{input.dtype};
  const std::size_t depth = activations.size();
  require(depth > 0 && parameters.size() == 2 * depth && outputs.size() == depth, "bad network");
  Network job{};
  job.input = input.matrix();
  Index width = job.input.cols;
  operands.shaped(job.input, job.input.rows, width);
  job.layers.reserve(depth);
  for (std::size_t i = 0; i < depth; ++i) {
    const OptionalTensor& weight = parameters[2 * i];
    require(weight && weight->ndim == 2, "bad weight");
    const Index units = weight->shape[0];
    job.layers.push_back({operands.input(weight, units, width),
                          operands.input(parameters[2 * i + 1], 1, units),
                          activation_named(activations[i]),
                          operands.output(outputs[i], job.input.rows, units),
                          {},
                          {}});
    width = units;
  }
  return job;
}

// `grads` holds the input's gradient and then the parameters', each only if it is wanted.
inline void add_gradients(Network& job, const Tensor& grad,
                          const std::vector<OptionalTensor>& grads) {
  const Operands operands{job.input.dtype};
  require(grads.size() == 1 + 2 * job.layers.size(), "bad network");
  job.grad = operands.input(grad, job.input.rows, job.layers.back().weight.rows);
  job.grad_input = operands.output(grads[0], job.input.rows, job.input.cols);
  for (std::size_t i = 0; i < job.layers.size(); ++i) {
    Layer& layer = job.layers[i];
    require(layer.output || i + 1 == job.layers.size(), "a hidden output is missing");
    layer.grad_weight = operands.output(grads[1 + 2 * i], layer.weight.rows, layer.weight.cols);
    layer.grad_bias = operands.output(grads[2 + 2 * i], 1, layer.weight.rows);
  }
}

}  // namespace torchnn
