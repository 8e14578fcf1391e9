// The softmax loss, for the weights q of class_loss.h.
// With z the scaled and capped logits, mass = sum of q and cost = sum of q (max - z):
//
//   loss     = cost + mass ln(sum) + z_loss lse^2           lse = max + ln(sum)
//   dloss/dz = (mass + 2 z_loss lse) e^(z - max) / sum - q
//
// Forward reads the logits once and keeps max, sum, mass and cost. Backward reads them once more.

struct LossSummary : Normalizer {
  PerPosition mass, cost;

  TORCHNN_INLINE void merge(const LossSummary& other, Index p) {
    const Vec mine = max.from(p);
    Normalizer::merge(other, p);
    const Vec both = max.from(p);
    cost.set(p, cost.from(p) + weigh(mass.from(p), both - mine) + other.cost.from(p) +
                    weigh(other.mass.from(p), both - other.max.from(p)));
    mass.set(p, mass.from(p) + other.mass.from(p));
  }

  // In the order in which they are stored.
  TORCHNN_INLINE std::array<PerPosition*, kStatistics> fields() {
    return {&max, &sum, &mass, &cost};
  }
};

class SoftmaxLoss : public ClassLoss {
 public:
  using ClassLoss::ClassLoss;

  void forward() const {
    const double divisor = reduce([&](const auto& span, const Labels& labels, PerPosition& losses) {
      forward_block(span, labels, losses);
    });
    if (job_.statistics) saved_divisor() = Real(divisor);
  }

  void backward() const {
    const Stack grad_logits = walk_.arrange(job_.grad_logits);
    spread(saved_divisor(),
           [&](const auto& span, const Labels& labels, const PerPosition& upstream) {
             backward_block(span, labels, upstream, grad_logits);
           });
  }

 private:
  template <class Classes>
  void forward_block(const Classes& span, const Labels& labels, PerPosition& losses) const {
    const Block& block = span.block;
    LossSummary summary;
    if (labels.kept_count == 0) {
      summary = {};
    } else {
      Scratch scratch[2];
      span.summarize(summary, [&](const auto& window, LossSummary& part) {
        scan(window, labels, scratch, part);
      });
    }

    for (Index p = 0; p < block.size; p += kLanes) {
      if (job_.statistics) prefetch_saved(block, p, kStatistics);
      const Vec log_sum = log(summary.sum.from(p)), lse = summary.max.from(p) + log_sum;
      Vec loss = summary.cost.from(p) + summary.mass.from(p) * log_sum;
      if (z_loss_ != 0) loss += z_loss_ * lse * lse;
      losses.set(p, loss);
    }
    for (Index i = 0; job_.statistics && i < kStatistics; ++i) {
      scatter(summary.fields()[i]->tile(), block.line_of(saved(i)));
    }
  }

  template <class Part>
  void scan(const Part window, const Labels& labels, Scratch* scratch, LossSummary& summary) const {
    const Tile z = fetch_logits(window, scratch[0]);
    summary.scan(window, z, window.lookahead(logits_), [&](auto, Vec) {});
    with_spread_weights(
        window, scratch[1],
        [&] {
          for (Index p = 0; p < window.block.size; p += kLanes) {
            summary.mass.set(p, Vec{});
            summary.cost.set(p, Vec{});
          }
        },
        [&](const auto& q) {
          window.sum(summary.mass, q);
          window.sum(summary.cost, [&](auto at) { return weigh(q(at), at(summary.max) - at(z)); });
        });
    if (!has_labels_) return;
    const Spots spots = locate(window, labels, z);
    const PerPosition picked = pick(z, spots, window.block.size);
    for (Index p = 0; p < window.block.size; p += kLanes) {
      const Vec gain = spots.gain.from(p), shortfall = summary.max.from(p) - picked.from(p);
      summary.mass.set(p, summary.mass.from(p) + gain);
      summary.cost.set(p, summary.cost.from(p) + weigh(gain, shortfall));
    }
  }

  template <class Classes>
  void backward_block(const Classes& span, const Labels& labels, const PerPosition& upstream,
                      const Stack& grad_logits) const {
    const Block& block = span.block;
    LossSummary summary;
    for (Index i = 0; i < 3; ++i) gather(block.line_of(saved(i)), summary.fields()[i]->tile());
    PerPosition factor;  // of e^(z - max)
    for (Index p = 0; p < block.size; p += kLanes) {
      prefetch_saved(block, p, 3);
      Vec mass = summary.mass.from(p);
      if (z_loss_ != 0) mass += 2 * z_loss_ * (summary.max.from(p) + log(summary.sum.from(p)));
      factor.set(p, upstream.from(p) * mass / summary.sum.from(p));
    }

    Scratch scratch[2];
    span.each_window([&](const auto window) {
      const Tile out = window.tile_of(grad_logits, scratch[is_reshaped_]);
      if (labels.kept_count > 0) {
        const Tile z = fetch_logits(window, scratch[0]);
        const Lookahead next = window.lookahead(logits_), result = window.lookahead(grad_logits, 0);
        const auto pull = [&](auto at) {
          next(at), result(at);
          return at(factor) * exp(at(z) - at(summary.max));
        };
        with_spread_weights(
            window, scratch[1], [&] { window.each([&](auto at) { at.set(out, pull(at)); }); },
            [&](const auto& q) {
              window.each([&](auto at) { at.set(out, pull(at) - at(upstream) * q(at)); });
            });
        if (has_labels_) subtract_at_labels(window, labels, out, upstream);
        if (is_reshaped_) apply_slope(window, z, out);
      }
      if (labels.kept_count < block.size) {
        window.each([&](auto at) { at.set(out, at(labels.kept) != 0 ? at(out) : Vec{}); });
      }
      window.put(out, grad_logits);
    });
  }

  // ---- logit_scale and softcap: z = softcap tanh(logit_scale x / softcap).

  template <class Part>
  Tile fetch_logits(const Part window, Real* scratch) const {
    const Tile x = window.fetch(logits_, scratch);
    if (!is_reshaped_) return x;
    const Tile z = window.tile_in(scratch);
    const Real cap = Real(job_.softcap), scale = Real(job_.logit_scale / (cap ? job_.softcap : 1));
    window.each([=](auto at) { at.set(z, cap ? cap * tanh(scale * at(x)) : scale * at(x)); });
    return z;
  }

  // Multiplies the gradient by dz/dx.
  template <class Part>
  void apply_slope(const Part window, Tile z, Tile grad) const {
    const Real scale = Real(job_.logit_scale),
               inverse_cap = Real(job_.softcap ? 1 / job_.softcap : 0);
    window.each([=](auto at) {
      const Vec t = inverse_cap ? at(z) * inverse_cap : Vec{};
      at.set(grad, at(grad) * scale * (1 - t * t));
    });
  }

  // ---- The statistics: kStatistics arrays in the order of the positions, then the divisor.

  Stack saved(Index statistic) const {
    const Index groups = job_.logits.count, positions = job_.logits.first.rows;
    Real* first = job_.statistics.at<Real>(0, statistic * groups * positions);
    Matrix matrix = matrix_of(first, positions, 1);
    matrix.end = job_.statistics.end;
    return walk_.arrange({matrix, groups, positions});
  }
  TORCHNN_INLINE void prefetch_saved(const Block& block, Index position, Index count) const {
    for (Index i = 0; i < count; ++i)
      prefetch_next_block(block.of(saved(i)).at<Real>(position, 0), block.size);
  }
  Real& saved_divisor() const { return *job_.statistics.at<Real>(0, job_.statistics.cols - 1); }

  const bool is_reshaped_ = job_.logit_scale != 1 || job_.softcap != 0;
  const Real z_loss_ = Real(job_.z_loss);
};

inline void loss_forward(const Loss& job) { SoftmaxLoss(job).forward(); }
inline void loss_backward(const Loss& job) { SoftmaxLoss(job).backward(); }
