// How attention's scores are cut into tiles and shared among threads. Tensors are
// (batch, heads, positions, features).
#pragma once

#include "../simd/table.h"
#include "attention_scores.h"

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

class AttentionWalk {
 protected:
  AttentionWalk(const View& q, const View& k, const View& v, const View& mask, bool is_causal,
                double scale)
      : q_(q), k_(k), v_(v), mask_(mask), is_causal_(is_causal), scale_(Real(scale)) {
    require(q.ndim == 4 && k.ndim == 4 && v.ndim == 4, "operands must have four dimensions");
    batches_ = q.shape[0], heads_ = q.shape[1], queries_ = q.shape[2], keys_ = k.shape[2];
    require(heads_ % k.shape[1] == 0, "the key heads must divide the query heads");
    group_ = heads_ / k.shape[1];
    check(q, {batches_, heads_, queries_, q.shape[3]});
    check(k, {batches_, k.shape[1], keys_, q.shape[3]});
    check(v, {batches_, k.shape[1], keys_, v.shape[3]});
    if (mask) check(mask, {batches_, heads_, queries_, keys_}, true);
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

  const View &q_, &k_, &v_, &mask_;
  const bool is_causal_;
  const Real scale_;
  Index batches_, heads_, queries_, keys_, group_;
  Index height_, width_;  // of a tile
  Index blocks_, tiles_;  // along a head's queries, and along its keys
  bool packs_;
};

TORCHNN_END_KERNELS
