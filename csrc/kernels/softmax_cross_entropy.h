// The softmax loss. Every kind of target comes down to a weight q[c] on each class of a position:
//
//   q[c] = w[c] ((1 - smoothing) t[c] + smoothing / C)      t one-hot for a label
//        = gain[c] t[c] + spread[c]
//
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

// A block's labels. Probability targets have none, and every position is kept.
struct Labels {
  Ints klass[kBlock / kLanes];  // among all classes; 0 if ignored
  PerPosition gain;             // q at the label, less the spread
  PerPosition kept;             // 1, or 0 if ignored
  Index kept_count;
  double weight;  // what the block adds to the mean's divisor
  bool in_range;
};

// What the forward and backward passes share.
class LossPass {
 public:
  explicit LossPass(const Loss& job)
      : job_(job),
        walk_(job.logits),
        logits_(walk_.arrange(job.logits)),
        target_(walk_.arrange(job.target)),
        losses_(walk_.arrange(job.losses)),
        has_labels_(job.target.first.dtype == Dtype::int64),
        is_reshaped_(job.logit_scale != 1 || job.softcap != 0),
        z_loss_(Real(job.z_loss)) {
    const Index total = job.total_classes, classes = walk_.classes;
    if (job.class_weight) {
      weights_.resize(padded(total));
      gather(job.class_weight, {weights_.data(), 0});
    }
    if (has_labels_ && job.label_smoothing == 0) return;
    spread_.resize(padded(classes));
    gain_.resize(has_labels_ ? 0 : padded(classes));
    const Real spread = Real(job.label_smoothing / total), gain = Real(1 - job.label_smoothing);
    const Real* weights = weights_.empty() ? nullptr : weights_.data() + job.first_class;
    for (Index c = 0; c < classes; ++c) spread_[c] = weights ? spread * weights[c] : spread;
    for (Index c = 0; !has_labels_ && c < classes; ++c)
      gain_[c] = weights ? gain * weights[c] : gain;
  }

  void forward() const {
    struct Subtotal {
      double loss, weight;
      bool in_range;
    };
    std::vector<Subtotal> subtotals(walk_.blocks());
    walk_.run([&](auto span) {
      Labels labels;
      read_labels(span.block, labels);
      subtotals[span.block.number] = {forward_block(span, labels), labels.weight, labels.in_range};
    });

    Subtotal total{0, 0, true};
    for (const Subtotal& part : subtotals) {
      total = {total.loss + part.loss, total.weight + part.weight, total.in_range && part.in_range};
    }
    if (!total.in_range) {
      const Stack& labels = job_.target;
      Matrix flat = labels.first;
      flat.cols = flat.rows, flat.col_stride = flat.row_stride;
      flat.rows = labels.count, flat.row_stride = labels.stride;
      check_labels(flat, job_.total_classes, job_.ignore_index);
    }
    const double divisor = job_.reduction == Reduction::mean ? total.weight : 1;
    if (job_.reduction != Reduction::none) write_scalar(total.loss / divisor, losses_.first);
    if (job_.statistics) saved_divisor() = Real(divisor);
  }

  void backward() const {
    const Stack grad_logits = walk_.arrange(job_.grad_logits);
    const Real divisor = saved_divisor();
    const bool is_reduced = job_.reduction != Reduction::none;
    const Vec shared_upstream = splat(is_reduced ? read_scalar(losses_.first) / divisor : 0);
    walk_.run([&](auto span) {
      PerPosition upstream;
      if (is_reduced) {
        for (Index p = 0; p < span.block.size; p += kLanes) upstream.set(p, shared_upstream);
      } else {
        gather(span.block.line_of(losses_), upstream.tile());
      }
      backward_block(span, upstream, grad_logits);
    });
  }

 private:
  // Returns the sum of the block's losses.
  template <class Classes>
  double forward_block(const Classes& span, const Labels& labels) const {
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

    PerPosition losses;
    Vec total{};
    for (Index p = 0; p < block.size; p += kLanes) {
      const Vec log_sum = log(summary.sum.from(p)), lse = summary.max.from(p) + log_sum;
      Vec loss = summary.cost.from(p) + summary.mass.from(p) * log_sum;
      if (z_loss_ != 0) loss += z_loss_ * lse * lse;
      loss = labels.kept.from(p) != 0 ? loss : Vec{};
      losses.set(p, loss);
      total += loss;
    }
    if (job_.reduction == Reduction::none) scatter(losses.tile(), block.line_of(losses_));
    for (Index i = 0; job_.statistics && i < kStatistics; ++i) {
      scatter(summary.fields()[i]->tile(), block.line_of(saved(i)));
    }
    return sum_lanes(total)[0];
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
    PerPosition picked;
    for (Index p = 0; p < window.block.size; ++p) picked[p] = unaligned(z.data + spots.offset[p]);
    for (Index p = 0; p < window.block.size; p += kLanes) {
      const Vec gain = spots.gain.from(p), shortfall = summary.max.from(p) - picked.from(p);
      summary.mass.set(p, summary.mass.from(p) + gain);
      summary.cost.set(p, summary.cost.from(p) + weigh(gain, shortfall));
    }
  }

  template <class Classes>
  void backward_block(const Classes& span, PerPosition& upstream, const Stack& grad_logits) const {
    const Block& block = span.block;
    Labels labels;
    read_labels(block, labels);
    LossSummary summary;
    for (Index i = 0; i < 3; ++i) gather(block.line_of(saved(i)), summary.fields()[i]->tile(), 1);
    PerPosition factor;  // of e^(z - max)
    for (Index p = 0; p < block.size; p += kLanes) {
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
        if (has_labels_) {
          Spots spots = locate(window, labels, out);
          for (Index p = 0; p < block.size; p += kLanes) {
            spots.gain.set(p, weigh(spots.gain.from(p), upstream.from(p)));
          }
          for (Index p = 0; p < block.size; ++p) out.data[spots.offset[p]] -= spots.gain[p];
        }
        if (is_reshaped_) apply_slope(window, z, out);
      }
      if (labels.kept_count < block.size) {
        window.each([&](auto at) { at.set(out, at(labels.kept) != 0 ? at(out) : Vec{}); });
      }
      window.put(out, grad_logits);
    });
  }

  // ---- Targets.

  void read_labels(const Block& block, Labels& labels) const {
    const Index size = block.size;
    if (!has_labels_) {
      for (Index p = 0; p < size; p += kLanes) {
        labels.kept.set(p, first_lanes(size - p) ? splat(1) : Vec{});
      }
      labels.kept_count = size, labels.weight = double(size), labels.in_range = true;
      return;
    }

    const Matrix source = block.of(target_);
    const Index* given = source.at<Index>(0, 0);
    Index copy[kBlock];
    if (source.row_stride != 1 || size % kLanes) {
      for (Index p = 0; p < size; ++p) copy[p] = unaligned(source.at<Index>(p, 0));
      std::fill(copy + size, copy + padded(size), job_.ignore_index);
      given = copy;
    }
    Vec kept_count{}, strays{}, total_weight{};
    for (Index p = 0; p < size; p += kLanes) {
      const WideInts label = WideInts::at(given + p);
      const Ints counts = ~label.equals(job_.ignore_index);
      const Ints kept = counts & label.is_below(job_.total_classes), klass = label.low & kept;
      Vec weight = kept ? splat(1) : Vec{};
      labels.klass[p / kLanes] = klass;
      labels.kept.set(p, weight);
      kept_count += weight;
      strays += counts ^ kept ? splat(1) : Vec{};
      if (!weights_.empty()) weight = kept ? look_up(weights_.data(), klass, Lanes{}) : Vec{};
      total_weight += weight;
      labels.gain.set(p, Real(1 - job_.label_smoothing) * weight);
    }
    labels.kept_count = Index(sum_lanes(kept_count)[0]);
    labels.weight = sum_lanes(total_weight)[0];
    labels.in_range = sum_lanes(strays)[0] == 0;
  }

  // Where the labels lie in a window's tile. One that lies outside has a gain of 0.
  struct Spots {
    Int offset[kBlock];
    PerPosition gain;
  };

  template <class Part>
  TORCHNN_INLINE Spots locate(const Part& window, const Labels& labels, Tile tile) const {
    Spots spots;
    for (Index p = 0; p < window.block.size; p += kLanes) {
      const Ints klass = labels.klass[p / kLanes] - Int(job_.first_class + window.first_class);
      const Ints inside = (klass >= 0) & (klass < Int(window.classes));
      const Ints offsets = window.offsets(tile, p, klass & inside);
      std::memcpy(spots.offset + p, &offsets, sizeof offsets);
      spots.gain.set(p, inside ? labels.gain.from(p) : Vec{});
    }
    return spots;
  }

  // Calls with(q), where q(cursor) is the part of the weights that is not on a label, or without()
  // if there is no such part.
  template <class Part, class Without, class With>
  TORCHNN_INLINE void with_spread_weights(const Part& window, Real* scratch, const Without& without,
                                          const With& with) const {
    if (spread_.empty()) return without();
    const Real* spread = spread_.data() + window.first_class;
    if (has_labels_) return with([spread](auto at) { return at.per_class(spread); });
    const Real* gain = gain_.data() + window.first_class;
    const Tile t = window.fetch(target_, scratch, 0);
    with([=](auto at) { return at.per_class(gain) * at(t) + at.per_class(spread); });
  }

  // ---- logit_scale and softcap: z = softcap tanh(logit_scale x / softcap).

  template <class Part>
  Tile fetch_logits(const Part window, Real* scratch) const {
    const Tile x = window.fetch(logits_, scratch, -kInfinity);
    if (!is_reshaped_) return x;
    const Tile z = window.tile_in(scratch);
    const Real cap = Real(job_.softcap), scale = Real(job_.logit_scale / (cap ? job_.softcap : 1));
    window.each([=](auto at) { at.set(z, cap ? cap * tanh(scale * at(x)) : scale * at(x)); });
    window.pad(z, -kInfinity);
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
  Real& saved_divisor() const { return *job_.statistics.at<Real>(0, job_.statistics.cols - 1); }

  const Loss& job_;
  const Walk walk_;
  const Stack logits_, target_, losses_;
  const bool has_labels_, is_reshaped_;
  const Real z_loss_;
  std::vector<Real> weights_, gain_, spread_;  // by class; each is empty where it plays no part
};

inline void loss_forward(const Loss& job) { LossPass(job).forward(); }
inline void loss_backward(const Loss& job) { LossPass(job).backward(); }
