// Attention, a tile of queries and keys at a time, so that no head's scores ever exist whole.
//
//   s = scale q k^T + mask        p = softmax(s)            o  = dropout(p) v
//   dv = dropout(p)^T g           dp = dropout(g v^T)       ds = p (dp - sum of g o)
//   dq = scale ds k               dk = scale ds^T q
//
// Forward keeps each query's largest score and the reciprocal of its sum of exponentials. From
// those backward finds p again, in the same tiles. Tensors are (batch, heads, positions, features).
#include "../loops/attention_walk.h"
#include "../loops/dropout_mask.h"
#include "../loops/zero_rows.h"

TORCHNN_BEGIN_KERNELS

class Attention : AttentionWalk {
 public:
  Attention(const View& q, const View& k, const View& v, const View& mask, const View& key,
            double p, bool is_causal, double scale)
      : AttentionWalk(q, k, v, mask, is_causal, scale) {
    if (key) dropout_.emplace(key, p);
  }

  void forward(const View& out, const View& statistics) const {
    for_each_share(batches_ * heads_, 1, [&](Index head, Share share, Space& space) {
      for (Index turn = 0; turn < blocks_; ++turn) {
        // Early and late blocks take turns, as under a causal mask the late ones have more to do.
        const Index block = turn % 2 ? blocks_ - 1 - turn / 2 : turn / 2;
        const Queries own = part_of(queries(head / heads_, head % heads_, block), turn, share);
        if (own.count) forward_block(own, space, out, statistics);
      }
    });
  }

  // A thread with a whole head of keys visits each tile once. One with a share of it finds dq for
  // that share of the queries, and dk and dv for that share of the keys, so two threads may compute
  // a tile's scores. Either way each sum has one owner, who adds its terms in the same order.
  // A gradient that is not wanted may be missing.
  void backward(const View& grad, const View& out, const View& statistics, const View& grad_q,
                const View& grad_k, const View& grad_v) const {
    for (const View* each : {&grad, &out}) check(*each, {batches_, heads_, queries_, v_.shape[3]});
    check(statistics, {batches_, heads_, 2, queries_});
    for_each_share(batches_ * k_.shape[1], group_, [&](Index index, Share share, Space& space) {
      const Index batch = index / k_.shape[1], key_head = index % k_.shape[1];
      const Interval tiles = grad_k || grad_v ? share.of(tiles_) : Interval{};
      const Interval keys{tiles.first * width_, std::min(tiles.last * width_, keys_)};
      const KeySums dk(grad_k, batch, key_head, keys), dv(grad_v, batch, key_head, keys);
      for (Index head = key_head * group_; head < (key_head + 1) * group_; ++head) {
        for (Index block = 0; block < blocks_; ++block) {
          const auto take = [&](const Queries& own, bool finds_dq, Interval own_keys) {
            backward_block(own, space, own.of(grad), own.of(out), statistics,
                           finds_dq ? own.of(grad_q) : Matrix{}, own_keys, dk, dv);
          };
          const Queries all = queries(batch, head, block);
          const Queries own = part_of(all, block, grad_q ? share : Share{});
          take(all, own.count == all.count, keys);
          if (own.count && own.count < all.count) take(own, true, {});
        }
      }
      dk.put(), dv.put();
    });
  }

 private:
  // The gradient of some keys or values, while it is being summed.
  class KeySums {
   public:
    KeySums(const View& grad, Index batch, Index head, Interval keys)
        : target_(grad && keys.size() > 0
                      ? rows_of(head_of(grad, batch, head), keys.first, keys.size())
                      : Matrix{}),
          sums_(target_.rows, target_.cols),
          first_(keys.first) {
      std::fill_n(sums_.data, target_.rows * sums_.pitch, 0);
    }
    explicit operator bool() const { return bool(target_); }
    Tile from(Index key) const { return {sums_[key - first_], sums_.pitch}; }
    void put() const {
      if (target_) scatter(sums_, target_);
    }

   private:
    const Matrix target_;
    const Table sums_;
    const Index first_;
  };

  // Where a query's row starts among all the probabilities, by which dropout knows them.
  Index row_start(const Queries& own, Index r) const {
    return ((own.batch * heads_ + own.head) * queries_ + own.first + r) * keys_;
  }

  TORCHNN_NOINLINE void forward_block(const Queries own, Space& space, const View& out,
                                      const View& statistics) const {
    const Index features = v_.shape[3];
    const Tile sums = space.sums, p = space.scores;
    Real *const peaks = space.numbers[0], *const totals = space.numbers[1],
                *const decays = space.numbers[2];
    // The lowest finite number, so that a masked score less the peak is -inf and not NaN.
    space.numbers.fill(0, kLowest), space.numbers.fill(1, 0), space.numbers.fill(2, 0);
    std::fill_n(sums.data, own.count * sums.pitch, 0);
    const std::optional<DropoutMask> dropout = dropout_;
    const auto add_tile = [&](const Scores scores, const Matrix&, const Matrix& v) {
      // Each pass takes all the rows, so that the processor overlaps their short dependent chains.
      for (Index r = 0; r < own.count; ++r) {
        Vec peak = splat(peaks[r]), other = peak;  // two in turn, to halve the chain
        scores.each(r, [&](Index, Vec s) {
          const Vec larger = max(s, peak);
          peak = other, other = larger;
        });
        decays[r] = peaks[r], peaks[r] = max_lanes(max(peak, other))[0];
      }
      for (Index r = 0; r < own.count; r += kLanes) {
        store(decays + r, exp(load(decays + r) - load(peaks + r)));
      }
      for (Index r = 0; r < own.count; ++r) {
        const Index start = row_start(own, r) + scores.first_key;
        const Vec peak = splat(peaks[r]);
        Vec total{};
        scores.each(
            r,
            [&](Index c, Vec s) {
              const Vec e = exp(s - peak);
              total += e;
              store(p.at(r, c), dropout ? e * (*dropout)(start + c) : e);
            },
            p);
        if (totals[r] != 0 && decays[r] != 1) scale_row(sums.at(r, 0), features, decays[r]);
        totals[r] = totals[r] * decays[r] + sum_lanes(total)[0];
      }
      scores.add_to_queries(sums, matrix_in(p, own.count, scores.keys),
                            packed(v, space.key_panels));
    };
    for_each_tile(own, compact(own.of(q_), space.q), {0, keys_}, space, add_tile);
    for (Index r = 0; r < own.count; ++r) {
      totals[r] = totals[r] == 0 ? 0 : 1 / totals[r];  // a query that sees no key gives zeros
      scale_row(sums.at(r, 0), features, totals[r]);
    }
    scatter(sums, own.of(out));
    scatter(space.numbers, own.statistics_in(statistics));
  }

  TORCHNN_INLINE static void scale_row(Real* row, Index count, Real factor) {
    for (Index c = 0; c < count; c += kLanes) store(row + c, load(row + c) * factor);
  }

  // Finds `grad_q` if that is given, and adds to the sums of `own_keys`.
  TORCHNN_NOINLINE void backward_block(const Queries own, Space& space, const Matrix& grad,
                                       const Matrix& out, const View& statistics,
                                       const Matrix& grad_q, Interval own_keys, const KeySums& dk,
                                       const KeySums& dv) const {
    const Interval keys = grad_q ? Interval{0, keys_} : own_keys;
    if (!keys.meets({0, is_causal_ ? own.first + own.count : keys_})) return;
    for (Index top = 0; top < own.count; top += kPanelRows) {
      space.is_idle[top / kPanelRows] =
          is_zero(rows_of(grad, top, std::min(kPanelRows, own.count - top)));
    }
    const Tile p = space.scores, ds = space.slopes, dq = space.sums;
    const std::optional<DropoutMask> dropout = dropout_;
    const Real *const peaks = space.numbers[0], *const inverses = space.numbers[1];
    Real* const dots = space.numbers[2];
    const Matrix q = compact(own.of(q_), space.q), g = compact(grad, space.g);
    const RightFactor q_factor = packed(q, space.q_panels), g_factor = packed(g, space.g_panels);
    gather(own.statistics_in(statistics), space.numbers);
    find_dots(g, out, space, dots);
    std::fill_n(dq.data, own.count * dq.pitch, 0);
    for_each_tile(own, q, keys, space, [&](const Scores scores, const Matrix& k, const Matrix& v) {
      scores.find(ds, g, packed(v.transposed(), space.key_panels));
      for (Index r = 0; r < own.count; ++r) {
        const Index start = row_start(own, r) + scores.first_key;
        const Vec peak = splat(peaks[r]), inverse = splat(inverses[r]), dot = splat(dots[r]);
        scores.each(
            r,
            [&](Index c, Vec s) {
              const Vec whole = exp(s - peak) * inverse;
              const Vec kept = dropout ? whole * (*dropout)(start + c) : whole;
              store(p.at(r, c), kept);
              store(ds.at(r, c), (kept * load(ds.at(r, c)) - whole * dot) * scores.scale);
            },
            p, ds);
      }
      const Matrix probabilities = matrix_in(p, own.count, scores.keys),
                   slopes = matrix_in(ds, own.count, scores.keys);
      if (grad_q) scores.add_to_queries(dq, slopes, packed(k, space.key_panels));
      if (!own_keys.holds(scores.first_key)) return;
      if (dk) scores.add_to_keys(dk.from(scores.first_key), slopes, q_factor);
      if (dv) scores.add_to_keys(dv.from(scores.first_key), probabilities, g_factor);
    });
    if (grad_q) scatter(dq, grad_q);
  }

  // The sum of g o for each query, which equals that of p dp.
  void find_dots(const Matrix& g, const Matrix& out, const Space& space, Real* dots) const {
    std::fill_n(dots, g.rows, 0);
    for (Index first = 0; first < g.cols; first += width_) {
      const Index cols = std::min(width_, g.cols - first);
      const Tile a = read(g.block(0, first, g.rows, cols), space.scores.data);
      const Tile b = read(out.block(0, first, g.rows, cols), space.slopes.data);
      for (Index r = 0; r < g.rows; ++r) {
        Vec sum{};
        for (Index c = 0; c < cols; c += kLanes) sum += load(a.at(r, c)) * load(b.at(r, c));
        dots[r] += sum_lanes(sum)[0];
      }
    }
  }

  std::optional<DropoutMask> dropout_;
};

// The output, laid out like q where it has q's shape, and the statistics.
inline std::array<Tensor, 2> attention(Tensor q, Tensor k, Tensor v, OptionalTensor mask,
                                       OptionalTensor key, double p, bool is_causal, double scale) {
  const Attention call(q, k, v, mask, key, p, is_causal, scale);
  Tensor out =
      v.shape[3] == q.shape[3] ? q.empty_like() : Tensor::empty(q.dtype, q.shape, 3, {v.shape[3]});
  Tensor statistics = Tensor::empty(kRealDtype, q.shape, 2, {2, q.shape[2]});
  call.forward(out, statistics);
  return {std::move(out), std::move(statistics)};
}

// `needs` and the result list the gradients of q, k, v and the mask. The last is left to Python.
inline std::optional<std::array<Tensor, 4>> attention_backward(
    Tensor grad, Tensor q, Tensor k, Tensor v, OptionalTensor mask, OptionalTensor key, double p,
    bool is_causal, double scale, Tensor out, Tensor statistics, std::vector<bool> needs) {
  require(needs.size() == 4, "needs must cover q, k, v and the mask");
  if (needs[3]) return {};
  const Attention call(q, k, v, mask, key, p, is_causal, scale);
  std::array<Tensor, 4> grads;
  const Tensor* const operands[] = {&q, &k, &v};
  for (int i = 0; i < 3; ++i) {
    if (needs[i]) grads[i] = operands[i]->empty_like();
  }
  call.backward(grad, out, statistics, grads[0], grads[1], grads[2]);
  return grads;
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(attention)
TORCHNN_EXPORT(attention_backward)
