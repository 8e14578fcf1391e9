// One tile of attention's scores. It is taken in strips of a few queries, and each strip skips the
// keys that it cannot see.
#pragma once

#include "../gemm/strips.h"

TORCHNN_BEGIN_KERNELS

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

// Narrows an interval to the columns that a mask shows to any of these rows.
inline Interval unmasked(Interval span, const Tile bias, Index rows) {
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
    const auto at = [&](Index c) { return load(products.at(r, c)) * scale + load(bias.at(r, c)); };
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

TORCHNN_END_KERNELS
