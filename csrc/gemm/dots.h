// A few rows of `left` times contiguous columns of `right`: dot products, with the lanes along the
// depth. `right` is read once, where it lies.
#pragma once

#include <algorithm>
#include <cstring>

#include "split.h"

TORCHNN_BEGIN_KERNELS

// Beyond this many rows it pays to pack `right`.
constexpr Index kMostDotRows = std::max(kFewRows, kLanes);
// The dot products held in registers. More columns would be more streams than the prefetcher
// tracks.
constexpr Index kDotRows = kPanelVectors, kDotCols = std::min<Index>(4, kLanes);
constexpr Index kDotRun = 256;  // vectors summed in a row, which bounds the rounding error
static_assert(kMostDotRows * kDotRun * kLanes * sizeof(Real) <= sizeof(Workspace::panels));

inline bool suits_dots(const Product& product) {
  // Each dot product ends in a sum across lanes. More rows need more depth to make up for that.
  const Index rows = product.out.rows;
  return rows <= kMostDotRows && product.right.row_stride == 1 && !product.left_row_sums &&
         product.left.cols >= std::max<Index>(2, rows * rows / 16) * kLanes;
}

// Lane i of the result is the sum of the lanes of vector i.
template <int kDistance = kDotCols / 2>
TORCHNN_INLINE Vec sum_each(Vec (&vectors)[kDotCols]) {
  TORCHNN_UNROLL
  for (int i = 0; i < kDistance; ++i) {
    const Vec a = vectors[i], b = vectors[i + kDistance];
    vectors[i] = shuffle<Exchange<kDistance, 0>>(a, b, Lanes{}) +
                 shuffle<Exchange<kDistance, 1>>(a, b, Lanes{});
  }
  if constexpr (kDistance > 1) return sum_each<kDistance / 2>(vectors);
  return sum_lanes<kDotCols>(vectors[0]);
}

// One run of the depth, for `right` held as T.
template <class T, bool kPaired>
class DotRun {
 public:
  static constexpr Index kStep = kLanes << kPaired;  // the depth of a vector
  using Columns = const T* [kDotCols];               // where the run starts in each

  DotRun(const Matrix& left, Real* scratch)
      : whole_(left.cols & -kStep),
        tail_(left.cols - kStep),
        left_{scratch, (whole_ >> kPaired) + kLanes} {
    const auto copy = kPaired ? gather_row_pairs : gather;
    copy(left.block(0, 0, left.rows, whole_), left_);
    // The last, partial vector is loaded so that it ends with the run. `tail_mask_` masks off the
    // elements that the whole vectors already cover, in halves of a lane for the sake of pairs.
    copy(left.block(0, tail_, left.rows, kStep), {left_.at(0, whole_ >> kPaired), left_.pitch});
    const Bits low = Bits(~first_lanes((whole_ - tail_ + kPaired) >> kPaired));
    const Bits high = Bits(~first_lanes((whole_ - tail_) >> kPaired));
    tail_mask_ = (low & 0xffff) | (high >> 16 << 16);
  }

  // Adds the products with `columns` to `sums`, for the rows from `top` to `bottom`.
  template <Index kRows = kDotRows>
  TORCHNN_INLINE void add(const Columns& columns, Index top, Index bottom, Tile sums) const {
    for (; top + kRows <= bottom; top += kRows) add_rows<kRows>(columns, top, sums);
    if constexpr (kRows > 1) add<kRows - 1>(columns, top, bottom, sums);
  }

 private:
  template <Index kRows>
  TORCHNN_INLINE void add_rows(const Columns& columns, Index top, Tile sums) const {
    Vec dots[kRows][kDotCols] = {};
    const Real* left = left_.at(top, 0);
    const auto add_vector = [&](Index k, Bits mask) __attribute__((always_inline)) {
      Vec x[kRows];
      TORCHNN_UNROLL
      for (Index r = 0; r < kRows; ++r) x[r] = Vec(Bits(load(left + r * left_.pitch)) & mask);
      TORCHNN_UNROLL
      for (Index c = 0; c < kDotCols; ++c) {
        const T* from = columns[c] + k;
        const Vec w = kPaired ? load(reinterpret_cast<const Real*>(from)) : load(from);
        TORCHNN_UNROLL
        for (Index r = 0; r < kRows; ++r)
          add_product<kPaired>(dots[r][c], x[r], Vec(Bits(w) & mask));
      }
      left += kLanes;
    };
    for (Index k = 0; k < whole_; k += kStep) add_vector(k, ~Bits{});
    if (tail_ + kStep > whole_) add_vector(tail_, tail_mask_);
    TORCHNN_UNROLL
    for (Index r = 0; r < kRows; ++r) {
      Real* line = sums.at(top + r, 0);
      const Vec sum = load(line) + sum_each(dots[r]);
      std::memcpy(line, &sum, kDotCols * sizeof(Real));
    }
  }

  const Index whole_, tail_;
  const Tile left_;
  Bits tail_mask_;
};

template <class T, bool kPaired>
void add_dots(const Product& product, const Matrix right, const Tile sums, Workspace& space) {
  using Run = DotRun<T, kPaired>;
  const Matrix left = product.left;
  const Index vectors = product.is_plain_sum() ? kSumRun : kDotRun - 1;
  const Index most = even_part(left.cols, vectors * Run::kStep, Run::kStep);
  DeepSums deep(space, left.rows, right.cols, sums.pitch);
  for (Index k = 0; k < left.cols; k += most) {
    const Run run(left.block(0, k, left.rows, std::min(most, left.cols - k)), space.panels);
    for (Index col = 0; col < right.cols; col += kDotCols) {
      typename Run::Columns columns;
      TORCHNN_UNROLL
      for (Index c = 0; c < kDotCols; ++c)
        columns[c] = right.at<T>(k, std::min(col + c, right.cols - 1));
      run.add(columns, 0, left.rows, {sums.at(0, col), sums.pitch});
    }
    deep.after_step();
  }
  deep.finish();
}

// Cells have all the rows, so that `right` is still read only once.
inline Grid grid_for_dots(const Product& product, Index most) {
  return {product.out, product.out.rows, 16, most, [](Index, Index cols) { return cols; }};
}

inline void multiply_by_dots(const Product& product, const Cell& cell) {
  constexpr Index kWidth = kBlockCols * kWidening;
  Workspace& space = Workspace::of_this_thread();
  for (Index done = 0; done < cell.cols; done += kWidth) {
    const Cell part{0, cell.col + done, cell.rows, std::min(kWidth, cell.cols - done)};
    const Matrix right = product.right.block(0, part.col, product.right.rows, part.cols);
    const Tile sums = start_sums(product, part, space);
    if (uses_pairs(product)) {
      add_dots<Bfloat16, kMayPair>(product, right, sums, space);
    } else {
      with_storage(right.dtype, [&](auto element) {
        add_dots<decltype(element), false>(product, right, sums, space);
      });
    }
    finish_sums(product, part, sums, space);
  }
}

TORCHNN_END_KERNELS
