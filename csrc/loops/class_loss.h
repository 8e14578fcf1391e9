// What the losses on classes share: their targets, and the reduction over positions.
// Every kind of target comes down to a target weight q[c] on each class of a position:
//
//   q[c] = w[c] ((1 - smoothing) t[c] + smoothing / C)      t is one-hot for a label
//
// It has a *label weight*, at the label alone, and a *dense* part, which is there with smoothing or
// with probability targets.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

#include "../runtime/labels.h"
#include "../simd/math.h"
#include "../simd/sum.h"
#include "reduction.h"
#include "rows.h"

TORCHNN_BEGIN_KERNELS

// torchnn.core.options.LossOptions: ignore_index, reduction, label_smoothing, logit_scale, softcap
// (0 is off) and z_loss.
using LossOptions = std::tuple<Index, std::string_view, double, double, double, double>;
// For logits that are one shard of the classes: their first class, and the number of classes in
// all.
using Shard = std::optional<std::tuple<Index, Index>>;

struct LossOperands {
  Stack logits;
  Stack target;         // int64 labels, or probabilities in the shape of the logits
  Matrix class_weight;  // 1 x total_classes; optional
  Index ignore_index;
  Reduction reduction;
  double label_smoothing, logit_scale, softcap, z_loss;
  Index first_class, total_classes;
  Stack losses;  // written by forward; backward reads their gradient here. Repeated if reduced.

  LossOperands(const View& given_logits, const View& given_target, const View& weight,
               const LossOptions& options, const Shard& shard) {
    require(given_logits.ndim == 2 || given_logits.ndim == 3,
            "logits must have shape (N, C) or (N, C, D)");
    logits = given_logits.stack(1, 2);
    const Index classes = checked(logits.first).cols;

    std::string_view reduction_name;
    std::tie(ignore_index, reduction_name, label_smoothing, logit_scale, softcap, z_loss) = options;
    reduction = reduction_named(reduction_name);
    std::tie(first_class, total_classes) = shard.value_or(std::tuple{Index(0), classes});
    require(0 <= first_class && classes <= total_classes && first_class <= total_classes - classes,
            "the shard lies outside the classes");
    require(total_classes <= INT32_MAX, "there must be fewer than 2^31 classes");
    class_weight = checked(weight.matrix(), 1, total_classes);

    if (given_target.dtype == Dtype::int64) {
      target = given_target.stack(1, 1);
      require(target.count == logits.count && target.first.rows == logits.first.rows,
              "there must be one label for each position");
    } else {
      target = checked(given_target.stack(1, 2), logits, classes);
    }
  }

  Index positions() const { return logits.count * logits.first.rows; }
  bool transforms_logits() const { return logit_scale != 1 || softcap != 0; }

  void set_losses(const View& view) {
    losses = reduction == Reduction::none
                 ? checked(view.stack(1, 1), logits, 1)
                 : Stack{checked(view.matrix(), 1, 1).repeated(logits.first.rows), logits.count};
  }

  Tensor allocate_losses(const View& given_logits) {
    Tensor result = reduction != Reduction::none ? Tensor::empty(kRealDtype, {})
                    : given_logits.ndim == 2
                        ? Tensor::empty(kRealDtype, {logits.count})
                        : Tensor::empty(kRealDtype, {logits.count, logits.first.rows});
    set_losses(result);
    return result;
  }

  // Throws for the first label that is neither a class nor `ignored`.
  void check_labels(Index ignored) const {
    torchnn::check_labels(
        Stack{target.first.transposed(), target.count, target.stride}.regrouped().first,
        total_classes, ignored);
  }
};

// A block's labels. Probability targets have none, and every position is kept.
struct Labels {
  Ints klass[kBlock / kLanes];  // among all classes; 0 if ignored
  PerPosition weight;           // the label weight
  PerPosition kept;             // 1, or 0 if ignored
  Index kept_count;
  double divisor;  // what the block adds to the mean's divisor
  bool in_range;
};

// Prefetches kLanes elements, one block ahead of `at`. With few classes, most memory traffic is for
// labels and statistics, in bursts too short for the hardware prefetcher.
template <class T>
TORCHNN_INLINE void prefetch_next_block(const T* at, Index block_size) {
  for (Index byte = 0; byte < Index(kLanes * sizeof(T)); byte += 64) {
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(at) + block_size * sizeof(T);
    __builtin_prefetch(reinterpret_cast<const void*>(address + byte));
  }
}

class ClassLoss {
 public:
  TORCHNN_NOINLINE ClassLoss(const LossOperands& operands, Denormals denormals)
      : operands_(operands),
        denormals_(denormals),
        walk_(operands.logits),
        logits_(walk_.arrange(operands.logits)),
        target_(walk_.arrange(operands.target)),
        losses_(walk_.arrange(operands.losses)),
        has_labels_(operands.target.first.dtype == Dtype::int64) {
    const Index total = operands.total_classes, classes = walk_.classes;
    if (operands.class_weight) {
      weights_.resize(padded(total));
      gather(operands.class_weight, {weights_.data(), 0});
    }
    if (has_labels_ && operands.label_smoothing == 0) return;
    smoothing_.resize(padded(classes));
    target_scale_.resize(has_labels_ ? 0 : padded(classes));
    const Real uniform = Real(operands.label_smoothing / total),
               scale = Real(1 - operands.label_smoothing);
    const Real* weights = weights_.empty() ? nullptr : weights_.data() + operands.first_class;
    for (Index c = 0; c < classes; ++c) smoothing_[c] = weights ? uniform * weights[c] : uniform;
    for (Index c = 0; !has_labels_ && c < classes; ++c)
      target_scale_[c] = weights ? scale * weights[c] : scale;
  }

  // What `reduce` will return, from the labels alone.
  double find_divisor() const {
    if (operands_.reduction != Reduction::mean) return 1;
    if (!has_labels_) return double(operands_.positions());
    std::vector<Subtotal> subtotals(walk_.blocks());
    walk_.each_block(1, denormals_, [&](const Block& block) {
      Labels labels;
      read_labels(block, labels);
      subtotals[block.number] = {0, labels.divisor, labels.in_range};
    });
    return add_up(subtotals).divisor;
  }

 protected:
  // Reduces what compute(span, labels, losses) gives for each block. Returns the divisor.
  template <class Compute>
  double reduce(const Compute& compute) const {
    std::vector<Subtotal> subtotals(walk_.blocks());
    walk_.run(denormals_, [&](const auto span) {
      const Block& block = span.block;
      Labels labels;
      PerPosition losses;
      read_labels(block, labels);
      compute(span, labels, losses);
      Vec sum{};
      for (Index p = 0; p < block.size; p += kLanes) {
        losses.set(p, labels.kept.from(p) != 0 ? losses.from(p) : Vec{});
        sum += losses.from(p);
      }
      if (operands_.reduction == Reduction::none) scatter(losses.tile(), block.line_of(losses_));
      subtotals[block.number] = {sum_lanes(sum)[0], labels.divisor, labels.in_range};
    });

    const Subtotal total = add_up(subtotals);
    if (operands_.reduction != Reduction::none)
      write_scalar(total.loss / total.divisor, losses_.first);
    return total.divisor;
  }

  // The backward pass of `reduce`: calls compute(span, labels, upstream) for each block.
  template <class Compute>
  void distribute(Real divisor, const Compute& compute) const {
    const bool is_reduced = operands_.reduction != Reduction::none;
    const Vec shared_upstream = splat(is_reduced ? read_scalar(losses_.first) / divisor : 0);
    walk_.run(denormals_, [&](const auto span) {
      PerPosition upstream;
      if (is_reduced) {
        for (Index p = 0; p < span.block.size; p += kLanes) upstream.set(p, shared_upstream);
      } else {
        gather(span.block.line_of(losses_), upstream.tile());
      }
      Labels labels;
      read_labels(span.block, labels);
      compute(span, labels, upstream);
    });
  }

  // Where the labels lie in a window's tile. A label outside the window has a weight of 0.
  struct LabelPlaces {
    Int offset[kBlock];
    PerPosition weight;
  };

  template <class Part>
  TORCHNN_INLINE LabelPlaces locate(const Part& window, const Labels& labels, Tile tile) const {
    LabelPlaces places;
    for (Index p = 0; p < window.block.size; p += kLanes) {
      const Ints klass = labels.klass[p / kLanes] - Int(operands_.first_class + window.first_class);
      const Ints inside = (klass >= 0) & (klass < Int(window.classes));
      const Ints offsets = window.offsets(tile, p, klass & inside);
      std::memcpy(places.offset + p, &offsets, sizeof offsets);
      places.weight.set(p, inside ? labels.weight.from(p) : Vec{});
    }
    return places;
  }

  // What the tile holds at each label.
  TORCHNN_INLINE static PerPosition pick(Tile tile, const LabelPlaces& places, Index size) {
    PerPosition picked;
    picked.set((size - 1) & -kLanes, Vec{});
    for (Index p = 0; p < size; ++p) picked[p] = unaligned(tile.data + places.offset[p]);
    return picked;
  }

  // Subtracts label weight x amount from a tile at each label.
  template <class Part>
  TORCHNN_INLINE void subtract_at_labels(const Part& window, const Labels& labels, Tile tile,
                                         const PerPosition& amount) const {
    LabelPlaces places = locate(window, labels, tile);
    for (Index p = 0; p < window.block.size; p += kLanes) {
      places.weight.set(p, weigh(places.weight.from(p), amount.from(p)));
    }
    for (Index p = 0; p < window.block.size; ++p) tile.data[places.offset[p]] -= places.weight[p];
  }

  // Calls with(q), where q(cursor) is the dense part of the target weights, or without() if there
  // is none.
  template <class Part, class Without, class With>
  TORCHNN_INLINE void with_dense_weights(const Part& window, Real* scratch, const Without& without,
                                         const With& with) const {
    if (smoothing_.empty()) return without();
    const Real* smoothing = smoothing_.data() + window.first_class;
    if (has_labels_) return with([smoothing](auto at) { return at.per_class(smoothing); });
    const Real* target_scale = target_scale_.data() + window.first_class;
    const Tile t = window.fetch(target_, scratch);
    with([=](auto at) { return at.per_class(target_scale) * at(t) + at.per_class(smoothing); });
  }

  // Ignored positions get exact zeros, whatever the tile holds for them.
  template <class Part>
  static void put_gradient(const Part window, const Labels& labels, const Tile out,
                           const Stack& grad_logits) {
    if (labels.kept_count < window.block.size) {
      window.each([&](auto at) { at.set(out, at(labels.kept) != 0 ? at(out) : Vec{}); });
    }
    window.put(out, grad_logits);
  }

  // ---- logit_scale and softcap: z = softcap tanh(logit_scale x / softcap).

  template <class Part>
  Tile fetch_logits(const Part window, Real* scratch) const {
    const Tile x = window.fetch(logits_, scratch);
    if (!transforms_logits_) return x;
    const Tile z = window.tile_in(scratch);
    const Real cap = Real(operands_.softcap);
    const Real scale = Real(operands_.logit_scale / (cap ? operands_.softcap : 1));
    window.each([=](auto at) { at.set(z, cap ? cap * fast_tanh(scale * at(x)) : scale * at(x)); });
    return z;
  }

  // Multiplies the gradient by dz/dx.
  template <class Part>
  void apply_slope(const Part window, Tile z, Tile grad) const {
    const Real scale = Real(operands_.logit_scale);
    const Real inverse_cap = Real(operands_.softcap ? 1 / operands_.softcap : 0);
    window.each([=](auto at) {
      const Vec t = inverse_cap ? at(z) * inverse_cap : Vec{};
      at.set(grad, at(grad) * scale * (1 - t * t));
    });
  }

  const LossOperands& operands_;
  const Denormals denormals_;
  const Walk walk_;
  const Stack logits_, target_, losses_;
  const bool has_labels_;
  const bool transforms_logits_ = operands_.transforms_logits();

 private:
  struct Subtotal {
    double loss, divisor;
    bool in_range;
  };

  // In the order of the blocks, so the total does not depend on the number of threads.
  Subtotal add_up(const std::vector<Subtotal>& subtotals) const {
    CompensatedSum<double> loss, divisor;
    for (const Subtotal& part : subtotals) {
      if (!part.in_range) operands_.check_labels(operands_.ignore_index);
      loss.add(part.loss), divisor.add(part.divisor);
    }
    return {loss.total, operands_.reduction == Reduction::mean ? divisor.total : 1, true};
  }

  void read_labels(const Block& block, Labels& labels) const {
    const Index size = block.size;
    if (!has_labels_) {
      for (Index p = 0; p < size; p += kLanes) {
        labels.kept.set(p, first_lanes(size - p) ? splat(1) : Vec{});
      }
      labels.kept_count = size, labels.divisor = double(size), labels.in_range = true;
      return;
    }

    const Matrix source = block.of(target_);
    const Index* given = source.at<Index>(0, 0);
    Index copy[kBlock];
    if (source.row_stride != 1 || size % kLanes) {
      for (Index p = 0; p < size; ++p) copy[p] = unaligned(source.at<Index>(p, 0));
      std::fill(copy + size, copy + padded(size), operands_.ignore_index);
      given = copy;
    }
    Vec kept_count{}, total_weight{};
    Ints out_of_range{};
    for (Index p = 0; p < size; p += kLanes) {
      prefetch_next_block(source.at<Index>(p, 0), size);
      const WideInts label = WideInts::at(given + p);
      const Ints is_counted = ~label.equals(operands_.ignore_index);
      const Ints kept = is_counted & label.is_below(operands_.total_classes),
                 klass = label.low & kept;
      Vec weight = kept ? splat(1) : Vec{};
      labels.klass[p / kLanes] = klass;
      labels.kept.set(p, weight);
      kept_count += weight;
      out_of_range |= is_counted ^ kept;
      if (!weights_.empty()) weight = kept ? look_up(weights_.data(), klass, Lanes{}) : Vec{};
      total_weight += weight;
      labels.weight.set(p, Real(1 - operands_.label_smoothing) * weight);
    }
    labels.kept_count = Index(sum_lanes(kept_count)[0]);
    labels.divisor = sum_lanes(total_weight)[0];
    labels.in_range = !any_lane(out_of_range);
  }

  // By class, and empty if unused. The dense part of q is target_scale_ t + smoothing_.
  std::vector<Real> weights_, target_scale_, smoothing_;
};

TORCHNN_END_KERNELS
