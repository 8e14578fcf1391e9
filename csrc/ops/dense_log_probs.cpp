// Each row's log-probability of its label, and its entropy. With z the scaled and capped logits:
//
//   log p = z - max - ln(sum)         entropy = ln(sum) + (sum of e^(z - max) (max - z)) / sum
//   dz    = grad_log_prob (t - p) - grad_entropy p (log p + entropy)
//
// No term of that entropy is negative, so nothing cancels. Backward summarises the row again.
#include <array>

#include "../loops/class_loss.h"
#include "../loops/normalizer.h"

TORCHNN_BEGIN_KERNELS

struct EntropySummary : Normalizer {
  PerPosition weighted_gap;  // sum of e^(z - max) (max - z)
  PerPosition at_label;      // z at the label, or 0 if that lies in another window

  TORCHNN_INLINE void merge(const EntropySummary& other, Index p) {
    const Vec both = max.from(p) > other.max.from(p) ? max.from(p) : other.max.from(p);
    weighted_gap.set(p, weighted_gap_below(both, p) + other.weighted_gap_below(both, p));
    at_label.set(p, at_label.from(p) + other.at_label.from(p));
    Normalizer::merge(other, p);
  }

 private:
  TORCHNN_INLINE Vec weighted_gap_below(Vec new_max, Index p) const {
    const Vec rise = new_max - max.from(p);
    return weigh(exp(-rise), weighted_gap.from(p) + rise * sum.from(p));
  }
};

// The log-probabilities and their gradient take the place of ClassLoss's losses.
class LogProbs : public ClassLoss {
 public:
  // Forward writes `entropies`, and backward reads their gradient there.
  LogProbs(const LossOperands& operands, const View& entropies)
      : ClassLoss(operands, Denormals::flush),
        entropies_(walk_.arrange(checked(entropies.stack(1, 1), operands.logits, 1))) {
    require(has_labels_ && operands.reduction == Reduction::none && operands.label_smoothing == 0,
            "log-probabilities take labels, and are neither reduced nor smoothed");
  }

  void forward() const {
    reduce([&](const auto& span, const Labels& labels, PerPosition& log_probs) {
      const Row row = summarize(span, labels);
      log_probs = row.log_prob;
      PerPosition entropy = row.entropy;
      scatter(entropy.tile(), span.block.line_of(entropies_));
    });
  }

  // `result` may be the logits themselves.
  void backward(const Stack& result) const {
    const Stack grad_logits = walk_.arrange(result);
    distribute(1, [&](const auto& span, const Labels& labels, const PerPosition& grad_log_prob) {
      const Row row = summarize(span, labels);
      PerPosition grad_entropy, counts, minus_grad;
      gather(span.block.line_of(entropies_), grad_entropy.tile());
      for (Index p = 0; p < span.block.size; p += kLanes) {
        const Ints has_upstream = (grad_log_prob.from(p) != 0) | (grad_entropy.from(p) != 0);
        counts.set(p, has_upstream ? labels.kept.from(p) : Vec{});
        minus_grad.set(p, -grad_log_prob.from(p));
      }
      Scratch scratch[2];
      span.each_window([&](const auto window) {
        // The slope of the cap needs z, so then the gradient must not overwrite it.
        const Tile out = window.tile_of(grad_logits, scratch[transforms_logits_ ? 1 : 0]);
        const Tile z = fetch_logits(window, scratch[0]);
        window.each([&](auto at) {
          const Vec log_p = at(z) - at(row.max) - at(row.log_sum);
          const Vec factor = at(minus_grad) - at(grad_entropy) * (log_p + at(row.entropy));
          at.set(out, weigh(exp(log_p), factor));
        });
        subtract_at_labels(window, labels, out, minus_grad);
        if (transforms_logits_) apply_slope(window, z, out);
        window.each([&](auto at) { at.set(out, at(counts) != 0 ? at(out) : Vec{}); });
        window.put(out, grad_logits);
      });
    });
  }

 private:
  struct Row {
    PerPosition max, log_sum, log_prob, entropy;
  };

  template <class Classes>
  TORCHNN_NOINLINE Row summarize(const Classes& span, const Labels& labels) const {
    Scratch scratch[2];
    EntropySummary summary;
    span.summarize(summary, [&](const auto window, EntropySummary& part) {
      const Tile z = fetch_logits(window, scratch[0]), terms = window.tile_in(scratch[1]);
      const Lookahead next = window.lookahead(logits_);
      part.find_max(window, z);
      window.sum(part.sum, [&](auto at) {
        next(at);
        const Vec gap = at(part.max) - at(z), e = exp(-gap);
        at.set(terms, weigh(e, gap));
        return e;
      });
      window.sum(part.weighted_gap, [&](auto at) { return at(terms); });
      const LabelPlaces places = locate(window, labels, z);
      const PerPosition picked = pick(z, places, window.block.size);
      for (Index p = 0; p < window.block.size; p += kLanes) {
        part.at_label.set(p, weigh(places.weight.from(p), picked.from(p)));
      }
    });
    Row row;
    for (Index p = 0; p < span.block.size; p += kLanes) {
      const Vec log_sum = log(summary.sum.from(p));
      const Vec entropy = log_sum + summary.weighted_gap.from(p) / summary.sum.from(p);
      row.max.set(p, summary.max.from(p));
      row.log_sum.set(p, log_sum);
      row.log_prob.set(p, summary.at_label.from(p) - summary.max.from(p) - log_sum);
      row.entropy.set(p, labels.kept.from(p) != 0 ? entropy : Vec{});
    }
    return row;
  }

  const Stack entropies_;
};

inline std::array<Tensor, 2> log_probs(Tensor logits, Tensor target, LossOptions options) {
  LossOperands operands(logits, target, {}, options, {});
  Tensor result = operands.allocate_losses(logits), entropies = result.empty_like();
  LogProbs(operands, entropies).forward();
  return {std::move(result), std::move(entropies)};
}

inline Tensor log_probs_backward(Tensor logits, Tensor target, LossOptions options,
                                 Tensor grad_log_probs, Tensor grad_entropy, bool in_place) {
  LossOperands operands(logits, target, {}, options, {});
  operands.set_losses(grad_log_probs);
  Tensor grad_logits = in_place ? std::move(logits) : logits.empty_like();
  LogProbs(operands, grad_entropy).backward(grad_logits.stack(1, 2));
  return grad_logits;
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(log_probs)
TORCHNN_EXPORT(log_probs_backward)
