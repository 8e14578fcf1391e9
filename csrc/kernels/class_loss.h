// What the losses on classes share: their targets, and the reduction over positions.
// Every kind of target comes down to a weight q[c] on each class of a position:
//
//   q[c] = w[c] ((1 - smoothing) t[c] + smoothing / C)      t one-hot for a label
//        = gain[c] t[c] + spread[c]

// A block's labels. Probability targets have none, and every position is kept.
struct Labels {
  Ints klass[kBlock / kLanes];  // among all classes; 0 if ignored
  PerPosition gain;             // q at the label, less the spread
  PerPosition kept;             // 1, or 0 if ignored
  Index kept_count;
  double weight;  // what the block adds to the mean's divisor
  bool in_range;
};

// With few classes most of the memory traffic is what comes once a position, in too many short
// bursts for the processor to foresee. This asks for kLanes elements, a block ahead of `at`.
template <class T>
TORCHNN_INLINE void prefetch_next_block(const T* at, Index block_size) {
  for (Index byte = 0; byte < Index(kLanes * sizeof(T)); byte += 64) {
    const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(at) + block_size * sizeof(T);
    __builtin_prefetch(reinterpret_cast<const void*>(address + byte));
  }
}

class ClassLoss {
 public:
  explicit ClassLoss(const Loss& job)
      : job_(job),
        walk_(job.logits),
        logits_(walk_.arrange(job.logits)),
        target_(walk_.arrange(job.target)),
        losses_(walk_.arrange(job.losses)),
        has_labels_(job.target.first.dtype == Dtype::int64) {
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

 protected:
  // Reduces what compute(span, labels, losses) gives for each block. Returns the divisor.
  template <class Compute>
  double reduce(const Compute& compute) const {
    struct Subtotal {
      double loss, weight;
      bool in_range;
    };
    std::vector<Subtotal> subtotals(walk_.blocks());
    walk_.run([&](auto span) {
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
      if (job_.reduction == Reduction::none) scatter(losses.tile(), block.line_of(losses_));
      subtotals[block.number] = {sum_lanes(sum)[0], labels.weight, labels.in_range};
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
    return divisor;
  }

  // The backward pass of `reduce`: calls compute(span, labels, upstream) for each block.
  template <class Compute>
  void spread(Real divisor, const Compute& compute) const {
    const bool is_reduced = job_.reduction != Reduction::none;
    const Vec shared_upstream = splat(is_reduced ? read_scalar(losses_.first) / divisor : 0);
    walk_.run([&](auto span) {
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

  // What the tile holds at each label.
  TORCHNN_INLINE static PerPosition pick(Tile tile, const Spots& spots, Index size) {
    PerPosition picked;
    picked.set((size - 1) & -kLanes, Vec{});
    for (Index p = 0; p < size; ++p) picked[p] = unaligned(tile.data + spots.offset[p]);
    return picked;
  }

  // Takes gain x amount off a tile at each label.
  template <class Part>
  TORCHNN_INLINE void subtract_at_labels(const Part& window, const Labels& labels, Tile tile,
                                         const PerPosition& amount) const {
    Spots spots = locate(window, labels, tile);
    for (Index p = 0; p < window.block.size; p += kLanes) {
      spots.gain.set(p, weigh(spots.gain.from(p), amount.from(p)));
    }
    for (Index p = 0; p < window.block.size; ++p) tile.data[spots.offset[p]] -= spots.gain[p];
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
    const Tile t = window.fetch(target_, scratch);
    with([=](auto at) { return at.per_class(gain) * at(t) + at.per_class(spread); });
  }

  const Loss& job_;
  const Walk walk_;
  const Stack logits_, target_, losses_;
  const bool has_labels_;

 private:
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
      prefetch_next_block(source.at<Index>(p, 0), size);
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

  std::vector<Real> weights_, gain_, spread_;  // by class; each is empty where it plays no part
};
