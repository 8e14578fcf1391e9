// A small network's batch, cut into parts that each go forward and backward on one thread.
//
// Its products are too small to share between threads one by one. A part stays in its thread's
// cache from start to end, and only the parameters' gradients are added up across threads.
#pragma once

#include "pass.h"

TORCHNN_BEGIN_KERNELS

// Each part has gradients of its own, and reads all the weights. Both must fit a core's cache.
constexpr Index kMostWeightsForParts = 1 << 16;
// The parts of a larger batch would not stay in cache either.
constexpr Index kMostInputsForParts = 1 << 24;
// Each part packs the weights again and sends its gradients to another core. It takes this many
// rows to make up for that with two parts, and twice as many with more.
constexpr Index kFewestRowsInPart = 64;
// A smaller part does not pay for waking a thread. A larger one has products worth sharing.
constexpr Index kFewestMultiplyAddsInPart = 1 << 18, kMostMultiplyAddsInPart = 1 << 23;

// It depends on shapes alone, so results do not depend on the number of threads.
inline Index count_parts(const std::vector<Layer>& layers, const View& x) {
  if (x.ndim != 2 || x.dtype != kRealDtype || x.shape[0] < 2 * kFewestRowsInPart) return 1;
  Index weights = 0;
  for (const Layer& layer : layers) {
    if (layer.measures_batch()) return 1;
    if (layer.kind == Kind::dense) weights += layer.weight.numel();
  }
  if (weights > kMostWeightsForParts || x.numel() >= kMostInputsForParts) return 1;
  const Index rows = x.shape[0], work = rows * weights;
  if (work < 2 * kFewestMultiplyAddsInPart) return 1;
  Index parts = 2;
  while (parts < StepMemory::kMostParts && rows >= 4 * parts * kFewestRowsInPart &&
         work >= 2 * parts * kFewestMultiplyAddsInPart) {
    parts *= 2;
  }
  return work <= parts * kMostMultiplyAddsInPart ? parts : 1;
}

// Some rows of a tensor.
class Rows {
 public:
  Rows(const View& whole, Index first, Index count) : view_(whole) {
    std::copy_n(whole.shape, whole.ndim, shape_);
    shape_[0] = count, view_.shape = shape_;
    view_.data += first * whole.strides[0] * itemsize(whole.dtype);
  }
  Tensor tensor() const { return Tensor(view_); }

 private:
  View view_;
  Index shape_[2];
};

// The loss and the gradients of a whole batch. Those are `scale` times what the passes hold.
class Batch {
 public:
  double scale = 1;

  // It changes nothing that Python can see, and throws for a bad label.
  Batch(const std::vector<Layer>& layers, const Criterion& criterion, const Tensor& x,
        const Tensor& target, Index width, const std::vector<bool>& wants_factors, Pool* pools) {
    Index parts = count_parts(layers, x);
    const double divisor = parts > 1 ? criterion.divisor(target, width) : 0;
    if (divisor == 0) parts = 1;
    for (Index i = parts; i < StepMemory::kMostParts; ++i) pools[i].clear();
    passes_.reserve(parts);
    for (Index i = 0; i < parts; ++i) passes_.emplace_back(layers, wants_factors);
    if (parts == 1) {
      const Pool::Step scope(*pools);
      passes_[0].run(criterion, x.alias(), target, 0);
      return;
    }
    scale = 1 / divisor;
    parallel_for(parts, 1, [&, summed = criterion.summed()](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        const Index first = i * x.shape[0] / parts, rows = (i + 1) * x.shape[0] / parts - first;
        const Rows own_x(x, first, rows), own_target(target, first, rows);
        const Pool::Step scope(pools[i]);
        passes_[i].run(summed, own_x.tensor(), own_target.tensor(), first);
      }
    });
  }

  const std::vector<Pass>& passes() const { return passes_; }

  double loss() const {
    double total = 0;
    for (const Pass& pass : passes_) total += read_scalar(pass.loss.matrix());
    return scale * total;
  }

  // A parameter's gradient, which is None if it has none or is held as factors.
  const Tensor& gradient(Index number) {
    const Tensor& sum = passes_[0].gradients[number].whole;
    for (std::size_t i = 1; i < passes_.size(); ++i) {
      if (const Tensor term = std::move(passes_[i].gradients[number].whole)) add_into(sum, term);
    }
    return sum;
  }

 private:
  std::vector<Pass> passes_;
};

TORCHNN_END_KERNELS
