// Attention, a tile of queries and keys at a time, so that no head's scores ever exist whole.
//
//   s = scale q k^T + mask        p = softmax(s)            o  = dropout(p) v
//   dv = dropout(p)^T g           dp = dropout(g v^T)       ds = p (dp - sum of g o)
//   dq = scale ds k               dk = scale ds^T q
//
// Forward keeps each query's largest score and the reciprocal of its sum of exponentials. From
// those backward finds p again, in the same tiles. Tensors are (batch, heads, positions, features).
#include "../gemm/multiply.h"
#include "../loops/dropout_mask.h"
#include "../loops/zero_rows.h"
#include "../simd/table.h"

TORCHNN_BEGIN_KERNELS

// A tile's keys. Its columns are then near enough for a product to read it transposed, in place.
constexpr Index kTileKeys = kNearStride;
// A tile's queries. Each tile packs its keys again, which many queries make up for. But a causal
// mask wastes half of each square on the diagonal, so then a tile takes a small share of them all.
constexpr Index kMostTileQueries = 192, kFewestTileQueries = 36, kTilesUnderMask = 10;
// Backward cuts each head of keys into as many tasks as it takes to have this many.
constexpr Index kFewestTasks = 16;

TORCHNN_INLINE Matrix head_of(const View& tensor, Index batch, Index head) {
  const Matrix first =
      tensor.matrix({tensor.shape[2], tensor.strides[2]}, {tensor.shape[3], tensor.strides[3]});
  return first.shifted(batch * tensor.strides[0] + head * tensor.strides[1]);
}

TORCHNN_INLINE Matrix rows_of(const Matrix& matrix, Index first, Index count) {
  return matrix.block(first, 0, count, matrix.cols);
}

TORCHNN_INLINE Matrix matrix_in(const Tile tile, Index rows, Index cols) {
  return matrix_of(tile.data, rows, tile.pitch).block(0, 0, rows, cols);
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
    const Index share = is_causal || mask ? queries_ / kTilesUnderMask : queries_;
    const Index most =
        std::clamp(round_up(share, kPanelRows), kFewestTileQueries, kMostTileQueries);
    height_ = even_part(queries_, most, kPanelRows);
    blocks_ = ceil_div(queries_, height_);
  }

  void forward(const View& out, const View& statistics) const {
    for_each_task(batches_ * heads_ * blocks_, height_, [&](Index task, Space& space) {
      // Early and late blocks take turns, as under a causal mask the late ones have more to do.
      const Index turn = task % blocks_, block = turn % 2 ? blocks_ - 1 - turn / 2 : turn / 2;
      forward_block(queries(task / blocks_ / heads_, task / blocks_ % heads_, block), space, out,
                    statistics);
    });
  }

  // A gradient that is not wanted may be missing.
  void backward(const View& grad, const View& out, const View& statistics, const View& grad_q,
                const View& grad_k, const View& grad_v) const {
    for (const View* each : {&grad, &out}) check(*each, {batches_, heads_, queries_, v_.shape[3]});
    check(statistics, {batches_, heads_, 2, queries_});
    const Index key_heads = batches_ * k_.shape[1], items = group_ * blocks_;
    const Index parts = std::min(items, ceil_div(kFewestTasks, key_heads));
    const Index k_width = padded(k_.shape[3]), width = k_width + padded(v_.shape[3]);
    const auto put = [&](Index key_head, const Tile sums) {
      const Index batch = key_head / k_.shape[1], head = key_head % k_.shape[1];
      if (grad_k) scatter(sums, head_of(grad_k, batch, head));
      if (grad_v) scatter({sums.at(0, k_width), sums.pitch}, head_of(grad_v, batch, head));
    };
    // Each part of a head sums dk and dv for its own queries. The parts are then added in order.
    const Table parts_sums(parts > 1 ? key_heads * parts * keys_ : 0, width);
    for_each_task(key_heads * parts, items / parts * height_, [&](Index task, Space& space) {
      if (parts == 1 && !space.key_sums) space.key_sums.emplace(keys_, width);
      const Tile sums =
          parts > 1 ? Tile{parts_sums[task * keys_], parts_sums.pitch} : *space.key_sums;
      std::fill_n(sums.data, keys_ * sums.pitch, 0);
      const Matrix dk = grad_k ? matrix_in(sums, keys_, k_.shape[3]) : Matrix{};
      const Matrix dv =
          grad_v ? matrix_in(sums, keys_, width).block(0, k_width, keys_, v_.shape[3]) : Matrix{};
      const Index first_head = task / parts % k_.shape[1] * group_;
      for (Index item = task % parts; item < items; item += parts) {
        const Queries own =
            queries(task / parts / k_.shape[1], first_head + item / blocks_, item % blocks_);
        backward_block(own, space, own.of(grad), own.of(out), statistics,
                       grad_q ? own.of(grad_q) : Matrix{}, dk, dv);
      }
      if (parts == 1) put(task, sums);
    });
    if (parts == 1) return;
    parallel_for(key_heads, 1, [&](Index begin, Index end) {
      for (Index head = begin; head < end; ++head) {
        Real* const sums = parts_sums[head * parts * keys_];
        for (Index part = 1; part < parts; ++part) {
          const Real* const terms = parts_sums[(head * parts + part) * keys_];
          for (Index i = 0; i < keys_ * parts_sums.pitch; ++i) sums[i] += terms[i];
        }
        put(head, {sums, parts_sums.pitch});
      }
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

  // A thread's memory.
  struct Space {
    Table scores, slopes, bias, sums, numbers;
    std::optional<Table> key_sums{};
  };

  // The scores of some queries and keys: the products, and what finishes them.
  struct Scores {
    Tile products, bias;
    Index first_key, keys;
    Index diagonal;  // query r sees no key beyond column r + diagonal
    Real scale;

    // Calls function(c, s) with a row's scores, and fills the rest of it with zeros in `tiles`.
    template <class Function, class... Tiles>
    TORCHNN_INLINE void each(Index r, const Function& function, Tiles... tiles) const {
      const Index seen = visible(r);
      const auto at = [&](Index c) {
        return load(products.at(r, c)) * scale + load(bias.at(r, c));
      };
      Index c = 0;
      for (; c + kLanes <= seen; c += kLanes) function(c, at(c));
      if (c < seen) function(c, first_lanes(seen - c) ? at(c) : splat(-kInfinity)), c += kLanes;
      for (; c < keys; c += kLanes) (store(tiles.at(r, c), Vec{}), ...);
    }
    TORCHNN_INLINE Index visible(Index r) const {
      return std::clamp<Index>(r + diagonal + 1, 0, keys);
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

  template <class Function>
  void for_each_task(Index count, Index queries_each, const Function& function) const {
    const Index work = queries_each * keys_ * (q_.shape[3] + 8),
                features = std::max(q_.shape[3], v_.shape[3]);
    parallel_for(count, ceil_div(kProductGrain / 4, work), [&](Index begin, Index end) {
      const DenormalScope scope(Denormals::flush);
      Space space{{height_, kTileKeys},
                  {height_, kTileKeys},
                  {height_, kTileKeys},
                  {height_, features},
                  {3, height_}};
      space.bias.fill(0, 0);
      for (Index task = begin; task < end; ++task) function(task, space);
    });
  }

  // Calls function(scores, k, v) for each tile of keys that any of the queries may see.
  template <class Function>
  void for_each_tile(const Queries& own, Space& space, const Function& function) const {
    const Index end = is_causal_ ? std::min(keys_, own.first + own.count) : keys_;
    for (Index start = 0; start < end; start += kTileKeys) {
      Index first = 0, last = std::min(kTileKeys, end - start);
      Tile bias{space.bias.data, 0};
      if (mask_) {
        Matrix block = own.of(mask_).block(0, start, own.count, last);
        block.rows = block.row_stride ? block.rows : 1;
        bias.pitch = block.row_stride ? space.bias.pitch : 0;
        gather_mask(block, bias);
        const auto is_hidden = [&](Index col) {
          Ints is_seen{};
          for (Index r = block.rows; r-- > 0;) is_seen |= load(bias.at(r, col)) != -kInfinity;
          return sum_lanes(is_seen & first_lanes(last - col) ? splat(1) : Vec{})[0] == 0;
        };
        while (last > 0 && is_hidden((last - 1) & -kLanes)) last = (last - 1) & -kLanes;
        if (last == 0) continue;
        while (is_hidden(first)) first += kLanes;
        bias.data += first;
      }
      const Index first_key = start + first, keys = last - first;
      const Matrix k = rows_of(head_of(k_, own.batch, own.head / group_), first_key, keys);
      const Matrix v = rows_of(head_of(v_, own.batch, own.head / group_), first_key, keys);
      multiply({matrix_in(space.scores, own.count, keys), own.of(q_), k.transposed()});
      function(Scores{space.scores, bias, first_key, keys,
                      is_causal_ ? own.first - first_key : keys, scale_},
               k, v);
    }
  }

  // Where a query's row starts among all the probabilities, by which dropout knows them.
  Index row_start(const Queries& own, Index r) const {
    return ((own.batch * heads_ + own.head) * queries_ + own.first + r) * keys_;
  }

  TORCHNN_NOINLINE void forward_block(const Queries own, Space& space, const View& out,
                                      const View& statistics) const {
    const Index width = v_.shape[3];
    const Tile sums = space.sums, p = space.scores;
    Real *const peaks = space.numbers[0], *const totals = space.numbers[1],
                *const decays = space.numbers[2];
    // The lowest finite number, so that a masked score less the peak is -inf and not NaN.
    space.numbers.fill(0, kLowest), space.numbers.fill(1, 0), space.numbers.fill(2, 0);
    const Matrix result = matrix_in(sums, own.count, width);
    const std::optional<DropoutMask> dropout = dropout_;
    bool is_first = true;
    for_each_tile(own, space, [&](const Scores scores, const Matrix&, const Matrix& v) {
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
        totals[r] = totals[r] * decays[r] + sum_lanes(total)[0];
        if (!is_first && decays[r] != 1) scale_row(sums.at(r, 0), width, decays[r]);
      }
      multiply({result, matrix_in(p, own.count, scores.keys), v, is_first ? Matrix{} : result});
      is_first = false;
    });
    if (is_first) std::fill_n(sums.data, own.count * sums.pitch, 0);
    for (Index r = 0; r < own.count; ++r) {
      totals[r] = totals[r] == 0 ? 0 : 1 / totals[r];  // a query that sees no key gives zeros
      scale_row(sums.at(r, 0), width, totals[r]);
    }
    scatter(sums, own.of(out));
    scatter(space.numbers, own.statistics_in(statistics));
  }

  TORCHNN_INLINE static void scale_row(Real* row, Index count, Real factor) {
    for (Index c = 0; c < count; c += kLanes) store(row + c, load(row + c) * factor);
  }

  TORCHNN_NOINLINE void backward_block(const Queries own, Space& space, const Matrix& g,
                                       const Matrix& out, const View& statistics,
                                       const Matrix& grad_q, const Matrix& dk,
                                       const Matrix& dv) const {
    const Tile p = space.scores, ds = space.slopes;
    const Matrix dq = matrix_in(space.sums, own.count, q_.shape[3]);
    const std::optional<DropoutMask> dropout = dropout_;
    const Real *const peaks = space.numbers[0], *const inverses = space.numbers[1];
    Real* const dots = space.numbers[2];
    bool is_first = true;
    if (!is_zero(g)) {
      gather(own.statistics_in(statistics), space.numbers);
      find_dots(g, out, space, dots);
      for_each_tile(own, space, [&](const Scores scores, const Matrix& k, const Matrix& v) {
        const Matrix probabilities = matrix_in(p, own.count, scores.keys),
                     slopes = matrix_in(ds, own.count, scores.keys);
        multiply({slopes, g, v.transposed()});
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
        const auto add_to_keys = [&](const Matrix& sums, const Matrix& left, const Matrix& right) {
          const Matrix part = rows_of(sums, scores.first_key, scores.keys);
          multiply({part, left.transposed(), right, part});
        };
        if (dv) add_to_keys(dv, probabilities, g);
        if (dk) add_to_keys(dk, slopes, own.of(q_));
        if (grad_q) multiply({dq, slopes, k, is_first ? Matrix{} : dq});
        is_first = false;
      });
    }
    if (is_first) std::fill_n(space.sums.data, own.count * space.sums.pitch, 0);
    if (grad_q) scatter(space.sums, grad_q);
  }

  // The sum of g o for each query, which equals that of p dp.
  static void find_dots(const Matrix& g, const Matrix& out, const Space& space, Real* dots) {
    std::fill_n(dots, g.rows, 0);
    for (Index first = 0; first < g.cols; first += kTileKeys) {
      const Index cols = std::min(kTileKeys, g.cols - first);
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
  Index batches_, heads_, queries_, keys_, group_, height_, blocks_;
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
