// Attention, a tile of queries and keys at a time, so that no head's scores ever exist whole.
//
//   s = scale q k^T + mask        p = softmax(s)            o  = dropout(p) v
//   dv = dropout(p)^T g           dp = dropout(g v^T)       ds = p (dp - sum of g o)
//   dq = scale ds k               dk = scale ds^T q
//
// A tile is taken in strips of a few queries, and each strip skips the keys that it cannot see.
//
// Forward keeps each query's largest score and the reciprocal of its sum of exponentials. From
// those backward finds p again, in the same tiles. Tensors are (batch, heads, positions, features).
#include "../gemm/strips.h"
#include "../loops/dropout_mask.h"
#include "../loops/zero_rows.h"
#include "../simd/table.h"

TORCHNN_BEGIN_KERNELS

// A tile's sides. Its keys are packed once, so more queries spread that cost. Tiles shrink where
// there would otherwise be too few to share among kMostThreads.
constexpr Index kMostTileKeys = 512 / sizeof(Real), kFewestTileKeys = 64;
constexpr Index kMostTileQueries = 192, kFewestTileQueries = 48;
constexpr Index kMostThreads = 64;

TORCHNN_INLINE Matrix head_of(const View& tensor, Index batch, Index head) {
  const Matrix first =
      tensor.matrix({tensor.shape[2], tensor.strides[2]}, {tensor.shape[3], tensor.strides[3]});
  return first.shifted(batch * tensor.strides[0] + head * tensor.strides[1]);
}

TORCHNN_INLINE Matrix rows_of(const Matrix& matrix, Index first, Index count) {
  return matrix.block(first, 0, count, matrix.cols);
}

// A block of a mask as what it adds to the scores. A boolean one adds 0 or -inf.
inline void gather_mask(const Matrix mask, const Tile to) {
  if (mask.dtype != Dtype::boolean) return gather(mask, to);
  for (Index r = 0; r < mask.rows; ++r) {
    const std::uint8_t* __restrict flags = mask.at<std::uint8_t>(r, 0);
    Real* __restrict line = to.at(r, 0);
    if (mask.col_stride == 1) {
      for (Index c = 0; c < mask.cols; ++c) line[c] = flags[c] ? 0 : -kInfinity;
    } else {
      for (Index c = 0; c < mask.cols; ++c) line[c] = flags[c * mask.col_stride] ? 0 : -kInfinity;
    }
    std::fill(line + mask.cols, line + padded(mask.cols), 0);
  }
}

class Attention {
 public:
  Attention(const View& q, const View& k, const View& v, const View& mask, const View& key,
            double p, bool is_causal, double scale)
      : q_(q), k_(k), v_(v), mask_(mask), is_causal_(is_causal), scale_(Real(scale)) {
    require(q.ndim == 4 && k.ndim == 4 && v.ndim == 4, "operands must have four dimensions");
    batches_ = q.shape[0], heads_ = q.shape[1], queries_ = q.shape[2], keys_ = k.shape[2];
    require(heads_ % k.shape[1] == 0, "the key heads must divide the query heads");
    group_ = heads_ / k.shape[1];
    check(q, {batches_, heads_, queries_, q.shape[3]});
    check(k, {batches_, k.shape[1], keys_, q.shape[3]});
    check(v, {batches_, k.shape[1], keys_, v.shape[3]});
    if (mask) check(mask, {batches_, heads_, queries_, keys_}, true);
    if (key) dropout_.emplace(key, p);
    const Index key_heads = batches_ * k.shape[1];
    width_ = key_heads * keys_ >= kMostThreads * kMostTileKeys ? kMostTileKeys : kFewestTileKeys;
    // The general product has faster ways with very few rows, and with pairs of bfloat16.
    packs_ = queries_ > kFewRows && !uses_pairs({{}, {}, head_of(k, 0, 0)});
    const Index share = key_heads * queries_ / kMostThreads / kPanelRows * kPanelRows;
    const Index most =
        packs_ ? kMostTileQueries : std::clamp(share, kFewestTileQueries, kMostTileQueries);
    height_ = std::min(queries_, even_part(queries_, most, kPanelRows));
    blocks_ = ceil_div(queries_, height_), tiles_ = ceil_div(keys_, width_);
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
  // A block of one head's queries.
  struct Queries {
    Index batch, head, first, count;

    Matrix of(const View& tensor) const {
      return rows_of(head_of(tensor, batch, head), first, count);
    }
    Matrix statistics_in(const View& tensor) const {
      return head_of(tensor, batch, head).block(0, first, 2, count);
    }
  };

  // The part of a head that falls to one thread, in kSlices of the whole.
  struct Share : Interval {
    static constexpr Index kSlices = 1024;

    Interval of(Index count) const { return {first * count / kSlices, last * count / kSlices}; }
  };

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

  // A thread's memory.
  struct Space {
    Table scores, slopes, bias;  // a tile each
    Table sums, q, g;            // a row for each query
    Table q_panels, g_panels, key_panels;
    Table numbers;                                              // three for each query
    std::array<bool, kMostTileQueries / kPanelRows> is_idle{};  // for each strip of queries

    // A tile's rows have a spare vector, or its columns would evict each other from the cache.
    Space(Index height, Index width, Index features)
        : scores(height, width + kLanes),
          slopes(height, width + kLanes),
          bias(height, width),
          sums(height, features),
          q(height, features),
          g(height, features),
          q_panels(height, round_up(features, kPanelCols)),
          g_panels(height, round_up(features, kPanelCols)),
          key_panels(width, round_up(features, kPanelCols)),
          numbers(3, height) {
      bias.fill(0, 0);
    }
  };

  // The scores of some queries and keys: the products, and what finishes them.
  struct Scores {
    Tile products, bias;
    Index first_key, keys, strips;
    Index diagonal;  // query r sees no key beyond column r + diagonal
    Real scale;
    const Interval* seen;  // for each strip of queries, the columns outside which it sees nothing

    // Calls function(c, s) with a row's scores, and fills the rest of it with zeros in `tiles`.
    template <class Function, class... Tiles>
    TORCHNN_INLINE void each(Index r, const Function& function, Tiles... tiles) const {
      const Interval span = seen_by(r);
      const Index last = std::min(span.last, r + diagonal + 1);
      const auto at = [&](Index c) {
        return load(products.at(r, c)) * scale + load(bias.at(r, c));
      };
      Index c = 0;
      for (; c < span.first; c += kLanes) (store(tiles.at(r, c), Vec{}), ...);
      for (; c + kLanes <= last; c += kLanes) function(c, at(c));
      if (c < last) function(c, first_lanes(last - c) ? at(c) : splat(-kInfinity)), c += kLanes;
      for (; c < keys; c += kLanes) (store(tiles.at(r, c), Vec{}), ...);
    }
    TORCHNN_INLINE Interval seen_by(Index r) const { return seen[std::size_t(r) / kPanelRows]; }

    // out = left right, for a column of `right` for each key.
    void find(const Tile out, const Matrix& left, const RightFactor& right) const {
      multiply_parts(out, false, left, right,
                     [&](Index top) { return StripPart{seen_by(top), {0, left.cols}}; });
    }
    // out += weights right, for a tile of weights and a row of `right` for each key.
    void add_to_queries(const Tile out, const Matrix& weights, const RightFactor& right) const {
      multiply_parts(out, true, weights, right,
                     [&](Index top) { return StripPart{{0, right.matrix.cols}, seen_by(top)}; });
    }
    // out += weights^T right, for a row of `right` for each query.
    void add_to_keys(const Tile out, const Matrix& weights, const RightFactor& right) const {
      multiply_parts(out, true, weights.transposed(), right, [&](Index top) {
        const Interval own{top, top + kPanelRows};
        Index first = 0, last = strips;
        while (first < last && !seen[first].meets(own)) ++first;
        while (first < last && !seen[last - 1].meets(own)) --last;
        return StripPart{{0, right.matrix.cols},
                         {first * kPanelRows, std::min(last * kPanelRows, weights.rows)}};
      });
    }
  };

  static void check(const View& tensor, std::array<Index, 4> shape, bool may_be_boolean = false) {
    require(tensor.ndim == 4 && std::equal(shape.begin(), shape.end(), tensor.shape),
            "an operand has the wrong shape");
    if (!may_be_boolean || tensor.dtype != Dtype::boolean) check_dtype(tensor.dtype);
  }

  Queries queries(Index batch, Index head, Index block) const {
    return {batch, head, block * height_, std::min(height_, queries_ - block * height_)};
  }

  // What a share takes of the block that comes at `place` among its head's. Packed products give a
  // strip the same bits in any block. The general product's depend on the block, which stays whole.
  Queries part_of(Queries block, Index place, Share share) const {
    const Index step = packs_ ? kPanelRows : height_, steps = ceil_div(height_, step);
    const Interval own = share.of(blocks_ * steps);
    const auto row_at = [&](Index i) {
      return std::clamp<Index>((i - place * steps) * step, 0, block.count);
    };
    return {block.batch, block.head, block.first + row_at(own.first),
            row_at(own.last) - row_at(own.first)};
  }

  // Calls function(index, share, space) for `count` heads, or groups of `group` heads.
  template <class Function>
  void for_each_share(Index count, Index group, const Function& function) const {
    constexpr Index kSlices = Share::kSlices;
    // As in `work_of`, so that a loop too small for threads holds no product that would start them.
    const Index features = std::max(q_.shape[3], v_.shape[3]);
    const Index work = group * (queries_ + 4) * keys_ * (features + 8);
    const Index grain = ceil_div(kProductGrain / 4 * kSlices, work);
    parallel_for(count * kSlices, grain, [&](Index begin, Index end) {
      const DenormalScope scope(Denormals::flush);
      Space space(height_, width_, features);
      for (Index index = begin / kSlices; index * kSlices < end; ++index) {
        const Index first = std::max<Index>(begin - index * kSlices, 0);
        function(index, Share{{first, std::min(end - index * kSlices, kSlices)}}, space);
      }
    });
  }

  // A left factor, with its rows side by side in `room`.
  Matrix compact(const Matrix& rows, const Tile room) const {
    if (!packs_) return rows;
    gather(rows, room);
    return matrix_in(room, rows.rows, rows.cols);
  }

  RightFactor packed(const Matrix& right, const Tile room) const {
    if (packs_) pack(right, room.data);
    return {right, packs_ ? room.data : nullptr};
  }

  // Narrows an interval to the columns that a mask shows to any of these rows.
  static Interval unmasked(Interval span, const Tile bias, Index rows) {
    const auto is_hidden = [&](Index first, Index last) {
      Ints is_seen{};
      for (Index c = first; c < last; c += kLanes) {
        Ints in_column{};
        for (Index r = 0; r < rows; ++r) in_column |= load(bias.at(r, c)) != -kInfinity;
        is_seen |= in_column & first_lanes(last - c);
      }
      return !any_lane(is_seen);
    };
    auto& [first, last] = span;
    while (last > 0 && is_hidden((last - 1) & -kLanes, last)) last = (last - 1) & -kLanes;
    while (first + kPanelCols < last && is_hidden(first, first + kPanelCols)) first += kPanelCols;
    return span;
  }

  // Calls function(scores, k, v) for each tile of `keys` that any of the queries may see.
  template <class Function>
  void for_each_tile(const Queries& own, const Matrix& q, Interval keys, Space& space,
                     const Function& function) const {
    const Index end = is_causal_ ? std::min(keys.last, own.first + own.count) : keys.last;
    const Index strips = ceil_div(own.count, kPanelRows);
    for (Index start = keys.first; start < end; start += width_) {
      const Index width = std::min(width_, end - start);
      const Index diagonal = is_causal_ ? own.first - start : width;
      Tile bias{space.bias.data, 0};
      if (mask_) {
        Matrix block = own.of(mask_).block(0, start, own.count, width);
        block.rows = block.row_stride ? block.rows : 1;
        bias.pitch = block.row_stride ? space.bias.pitch : 0;
        gather_mask(block, bias);
      }
      Interval seen[kMostTileQueries / kPanelRows], all{width, 0};
      for (Index strip = 0; strip < strips; ++strip) {
        const Index top = strip * kPanelRows, rows = std::min(kPanelRows, own.count - top);
        Interval span{
            0, space.is_idle[strip] ? 0 : std::clamp<Index>(top + rows + diagonal, 0, width)};
        if (mask_) span = unmasked(span, {bias.at(top, 0), bias.pitch}, bias.pitch ? rows : 1);
        if (span.last) all = {std::min(all.first, span.first), std::max(all.last, span.last)};
        seen[strip] = span;
      }
      if (all.last == 0) continue;
      for (Interval& span : seen) {
        if (span.last) span.first -= all.first, span.last -= all.first;
      }
      bias.data += all.first;
      const Scores scores{space.scores, bias,   start + all.first,
                          all.size(),   strips, diagonal - all.first,
                          scale_,       seen};
      const auto of_keys = [&](const View& tensor) {
        return rows_of(head_of(tensor, own.batch, own.head / group_), scores.first_key,
                       scores.keys);
      };
      const Matrix k = of_keys(k_);
      scores.find(space.scores, q, packed(k.transposed(), space.key_panels));
      function(scores, k, of_keys(v_));
    }
  }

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

  const View &q_, &k_, &v_, &mask_;
  const bool is_causal_;
  const Real scale_;
  std::optional<DropoutMask> dropout_;
  Index batches_, heads_, queries_, keys_, group_;
  Index height_, width_;  // of a tile
  Index blocks_, tiles_;  // along a head's queries, and along its keys
  bool packs_;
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
