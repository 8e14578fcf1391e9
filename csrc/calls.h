// The calls that Python makes: each allocates its results, describes its job and runs the kernel.
#pragma once

#include "dispatch.h"
#include "jobs.h"
#include "outputs.h"

namespace torchnn::calls {

using Tensors = std::vector<OptionalTensor>;
using Names = std::vector<std::string_view>;

template <class Job>
void run(void (*Kernels::*kernel)(const Job&), Dtype dtype, const Job& job) {
  const pybind11::gil_scoped_release release;
  (kernels_for(dtype).*kernel)(job);
}

inline Index check_labels(const Tensor& labels, Index classes, Index ignore_index) {
  require(labels.dtype == Dtype::int64, "labels must be int64");
  return torchnn::check_labels(labels.matrix(), classes, ignore_index);
}

inline Output allocate_losses(const Loss& job, const Tensor& scores) {
  const Dtype wide = scores.dtype == Dtype::float64 ? Dtype::float64 : Dtype::float32;
  if (job.reduction != Reduction::none) return Output::sized(wide);
  return scores.ndim == 2 ? Output::sized(wide, scores.shape[0])
                          : Output::sized(wide, scores.shape[0], scores.shape[2]);
}

inline std::pair<Output, Output> loss(const Tensor& logits, const Tensor& target,
                                      const OptionalTensor& weight, const LossOptions& options,
                                      bool keep, const Shard& shard) {
  Loss job = loss_job(logits, target, weight, options, shard);
  Output losses = allocate_losses(job, logits);
  Output statistics = keep ? Output::sized((*losses).dtype, statistics_size(job)) : Output();
  add_losses(job, *losses, statistics);
  run(&Kernels::loss_forward, logits.dtype, job);
  return {std::move(losses), std::move(statistics)};
}

inline pybind11::object loss_backward(const Tensor& grad, const Tensor& logits,
                                      const Tensor& target, const OptionalTensor& weight,
                                      const LossOptions& options, const Tensor& statistics,
                                      bool in_place, const Shard& shard) {
  Loss job = loss_job(logits, target, weight, options, shard);
  add_losses(job, grad, statistics);
  const Output fresh = in_place ? Output() : Output::like(logits);
  const Tensor& grad_logits = in_place ? logits : *fresh;
  job.grad_logits = grad_logits.stack(1, 2);
  run(&Kernels::loss_backward, logits.dtype, job);
  return pybind11::reinterpret_borrow<pybind11::object>(grad_logits.object);
}

inline Output categorical(const Tensor& p, const Tensor& target, std::string_view reduction,
                          double eps) {
  Loss job = categorical_job(p, target, reduction, eps);
  // 0 is a class anyway, so nothing else is let by.
  if (target.dtype == Dtype::int64) check_labels(target, job.total_classes, 0);
  Output losses = allocate_losses(job, p);
  add_losses(job, *losses, {});
  run(&Kernels::categorical_forward, p.dtype, job);
  return losses;
}

inline Output categorical_backward(const Tensor& grad, const Tensor& p, const Tensor& target,
                                   std::string_view reduction, double eps) {
  Loss job = categorical_job(p, target, reduction, eps);
  add_losses(job, grad, {});
  Output grad_p = Output::like(p);
  job.grad_logits = (*grad_p).stack(1, 2);
  run(&Kernels::categorical_backward, p.dtype, job);
  return grad_p;
}

// Forward without `grad`. With it, backward from the probabilities.
inline Output softmax(const Tensor& input, const OptionalTensor& grad, int dim) {
  require(input.is_float(), "an operand has the wrong dtype");
  Output output = Output::shaped(input.dtype, input.shape, input.ndim);
  run(grad ? &Kernels::softmax_backward : &Kernels::softmax_forward, input.dtype,
      softmax_job(*output, input, grad, dim));
  return output;
}

// The result is laid out like the last input.
inline Output map(std::string_view formula, const std::vector<Tensor>& inputs, double scale,
                  bool sums) {
  require(!inputs.empty(), "no operands");
  const Tensor& model = inputs.back();
  require(model.is_float(), "an operand has the wrong dtype");
  Output output = sums ? Output::sized(model.dtype) : Output::like(model);
  run(&Kernels::map, model.dtype, map_job(formula, *output, inputs, scale, sums));
  return output;
}

inline void multiply(const Tensor& out, const Tensor& left, const Tensor& right,
                     const OptionalTensor& addend) {
  prefer_huge_pages(out.data, out.end);
  run(&Kernels::multiply, out.dtype, product_job(out, left, right, addend));
}

// A network beyond these sizes is left to Python: `most_work` multiply-adds in one layer, or
// `most_hidden` elements in the outputs of all hidden layers.
using Limits = std::pair<Index, Index>;
using Outputs = std::optional<std::vector<Output>>;

inline bool is_within(const Network& job, const Limits& limits) {
  const auto [most_work, most_hidden] = limits;
  double hidden = 0;
  for (const Layer& layer : job.layers) {
    if (double(job.input.rows) * layer.weight.rows * layer.weight.cols > most_work) return false;
    if (&layer != &job.layers.back()) hidden += double(job.input.rows) * layer.weight.rows;
  }
  return hidden <= most_hidden;
}

inline Outputs chain(const Tensor& input, const Tensors& parameters, const Names& activations,
                     bool keep, const Limits& limits) {
  Network job = network_job(input, parameters, activations);
  if (!is_within(job, limits)) return {};
  std::vector<Output> outputs(job.layers.size());
  for (std::size_t i = keep ? 0 : outputs.size() - 1; i < outputs.size(); ++i) {
    Layer& layer = job.layers[i];
    outputs[i] = Output::shaped(input.dtype, input.shape, input.ndim - 1, layer.weight.rows);
    layer.output = (*outputs[i]).matrix();
  }
  run(&Kernels::dense_forward, input.dtype, job);
  return outputs;
}

inline Outputs chain_backward(const Tensor& grad, const std::vector<Tensor>& inputs,
                              const Tensors& parameters, const Names& activations,
                              std::string_view input_activation, const std::vector<bool>& needs,
                              const Limits& limits) {
  require(!inputs.empty() && needs.size() == 1 + parameters.size(), "bad network");
  const Tensor& input = inputs[0];
  Network job = network_job(input, parameters, activations);
  if (!is_within(job, limits)) return {};
  add_saved(job, grad, inputs, input_activation);

  std::vector<Output> grads(needs.size());
  const auto wanted = [&](std::size_t i, auto... sizes) {
    if (!needs[i]) return Matrix{};
    grads[i] = Output::sized(input.dtype, sizes...);
    return (*grads[i]).matrix();
  };
  if (needs[0]) job.grad_input = (*(grads[0] = Output::like(input))).matrix();
  for (std::size_t i = 0; i < job.layers.size(); ++i) {
    Layer& layer = job.layers[i];
    layer.grad_weight = wanted(2 * i + 1, layer.weight.rows, layer.weight.cols);
    layer.grad_bias = wanted(2 * i + 2, layer.weight.rows);
  }
  run(&Kernels::dense_backward, input.dtype, job);
  return grads;
}

}  // namespace torchnn::calls
