// The matrix product, for operands of any dtype and strides, with its epilogue.
//
// A block of `right` is packed into panels that stay in the second-level cache. A few rows of
// `left` then meet each panel in turn, their sums held in registers. Every element is summed in an
// order that depends on the shapes alone, so results do not depend on the number of threads.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>

#include "../runtime/parallel.h"
#include "../simd/table.h"
#include "dots.h"
#include "prefetcher.h"
#include "split.h"

TORCHNN_BEGIN_KERNELS

// A block of the addend or the gate as a tile. A bias is one row, however many the block has.
TORCHNN_INLINE Tile read_operand(const Matrix& block, Real* scratch) {
  if (block.row_stride != 0) return read(block, scratch);
  return {read(block.block(0, 0, 1, block.cols), scratch).data, 0};
}

// Adds the sum of each of a block's rows to the compensated `sums`. Fastest if it is column-major.
inline void add_row_sums(const Matrix& block, Real* sums, Real* errors, Real* scratch) {
  const Tile columns = read(block.transposed(), scratch);
  for (Index row = 0; row < block.rows; row += kLanes) {
    CompensatedSum<Vec> sum{load(sums + row), load(errors + row)};
    for (Index k = 0; k < block.cols;) {
      Vec even{}, odd{};
      for (const Index stop = std::min(k + kSumRun, block.cols); k < stop; k += 2) {
        even += load(columns.at(k, row));
        if (k + 1 < stop) odd += load(columns.at(k + 1, row));
      }
      sum.add(even + odd);
    }
    store(sums + row, sum.total), store(errors + row, sum.recent);
  }
}

inline bool is_shallow(const Product& product) {
  return product.left.cols <= kBlockDepth / kWidening;
}

// With only a few rows each packed panel would be used once, so `right` is read without packing.
inline bool reads_in_place(const Product& product) {
  return product.out.rows <= kFewRows && product.right.col_stride == 1 &&
         product.right.dtype == kRealDtype && !is_shallow(product) && !product.left_row_sums;
}

// One block of the output, of at most kBlockRows x kBlockCols, or wider if taken in shallow steps.
class BlockProduct {
 public:
  BlockProduct(const Product& product, Index row, Index col, Index rows, Index cols,
               Workspace& space)
      : product_(product),
        space_(space),
        row_(row),
        col_(col),
        rows_(rows),
        cols_(cols),
        is_paired_(uses_pairs(product)),
        is_in_place_(reads_in_place(product)),
        step_(even_part(product.left.cols, most_depth(), kLanes)) {}

  void run() {
    const Index depth = product_.left.cols;
    const bool sums_rows = product_.left_row_sums && col_ == 0;
    if (sums_rows) {
      std::fill_n(space_.row_sums, padded(rows_), 0);
      std::fill_n(space_.row_sum_errors, padded(rows_), 0);
    }
    DeepSums deep(space_, rows_, cols_, round_up(cols_, kPanelCols));
    for (Index k = 0; k < depth; k += step_) {
      const Index count = std::min(step_, depth - k);
      const bool is_last = k + count == depth;
      if (is_last) deep.finish();
      right_ = product_.right.block(k, col_, count, cols_);
      // Unpacked, a row's last vector reads past the row, which must not pass the tensor's end.
      is_packed_ =
          !is_in_place_ || right_.end - reinterpret_cast<char*>(right_.at<Real>(count - 1, 0)) <
                               Index(padded(cols_) * sizeof(Real));
      if (is_packed_) (is_paired_ ? pack_pairs : pack)(right_, space_.panels);
      for (Index strip = 0; strip < rows_; strip += kStripRows) {
        const Matrix left =
            product_.left.block(row_ + strip, k, std::min(kStripRows, rows_ - strip), count);
        if (sums_rows) {
          add_row_sums(left, space_.row_sums + strip, space_.row_sum_errors + strip, space_.strip);
        }
        prefetcher_ = prefetcher_for(strip + kStripRows, k, count);
        multiply_strip(left, strip, k == 0, is_last);
      }
      if (!is_last) deep.after_step();
    }
    if (sums_rows) scatter({space_.row_sums, 0}, product_.left_row_sums.block(0, row_, 1, rows_));
  }

 private:
  Index most_depth() const {
    const Index most = product_.is_plain_sum() ? kSumRun : kBlockDepth;
    if (is_in_place_) return std::clamp(kTileSize / product_.right.cols & -16, Index(16), most);
    return most << is_paired_;
  }

  Prefetcher prefetcher_for(Index strip, Index k, Index depth) const {
    const Matrix& left = product_.left;
    if (strip >= rows_ || left.row_stride != 1 || left.col_stride <= kNearStride) return {};
    const Index panels = kStripRows / kPanelRows * ceil_div(cols_, kPanelCols);
    return {left.block(row_ + strip, k, std::min(kStripRows, rows_ - strip), depth), panels};
  }

  // `left` is read where it lies, unless it must be converted or its elements are far apart.
  Factors factors_of(const Matrix& left) {
    if (is_paired_) {
      if (has_pairs(left.transposed()))
        return {left.at<Real>(0, 0), left.row_stride / 2, 1, {}, left.cols / 2};
      const Index depth = ceil_div(left.cols, 2);
      if (left.col_stride == 1) {
        gather_row_pairs(left, {space_.strip, padded(depth)});
        return {space_.strip, padded(depth), 1, {}, depth};
      }
      gather_pairs(left.transposed(), {space_.strip, kStripRows});
      return {space_.strip, 1, kStripRows, {}, depth};
    }
    if (left.dtype == kRealDtype && left.col_stride <= kNearStride)
      return {left.at<Real>(0, 0), left.row_stride, left.col_stride, {}, left.cols};
    gather(left, {space_.strip, padded(left.cols)});
    return {space_.strip, padded(left.cols), 1, {}, left.cols};
  }

  void multiply_strip(const Matrix& left, Index strip, bool is_first, bool is_last) {
    const Factors factors = factors_of(left);
    const Activation activation = product_.activation;
    const bool ends_in_registers =
        !activation || (activation.is_rectifier() && !product_.pre_activation);
    const bool narrows = is_paired_ && product_.out.dtype == Dtype::bfloat16 &&
                         product_.out.col_stride == 1 && ends_in_registers;
    // Only whole vectors can be stored straight to `out`, so a partial last panel is done
    // separately.
    const Index whole = cols_ % kLanes && !narrows ? cols_ / kPanelCols * kPanelCols : cols_;
    for (Index first = 0, cols; first < cols_; first += cols) {
      cols = first < whole ? whole : cols_ - whole;
      const auto part_of = [&](const Matrix& matrix) {
        return matrix.block(row_ + strip, col_ + first, left.rows, cols);
      };
      // Holds the sums between steps along the depth. With a single step, all strips reuse its top.
      const Index pitch = round_up(cols_, kPanelCols);
      const Tile sums{space_.sums + (is_first && is_last ? 0 : strip * pitch) + first, pitch};
      Epilogue epilogue{sums, is_first ? Tile{} : sums, {}, false};
      if (is_first && product_.addend)
        epilogue.addend = read_operand(part_of(product_.addend), space_.operand);
      if (!is_last) {
        multiply_panels(factors, epilogue, left.rows, first, cols);
        continue;
      }

      const Matrix target = part_of(product_.out);
      if (const Tile direct = tile_for(target, nullptr); direct.data) epilogue.out = direct;
      const Tile gate =
          product_.gate ? read_operand(part_of(product_.gate), space_.operand) : Tile{};
      if (activation && ends_in_registers) epilogue.gate = gate, epilogue.rectifies = !gate.data;
      if (narrows) epilogue.narrow_out = target;
      multiply_panels(factors, epilogue, left.rows, first, cols);
      if (narrows) continue;
      if (product_.pre_activation) scatter(epilogue.out, part_of(product_.pre_activation));
      if (!ends_in_registers) activation.apply_to_tile(epilogue.out, gate, left.rows, cols);
      write(epilogue.out, target);
    }
  }

  void multiply_panels(Factors factors, const Epilogue& epilogue, Index rows, Index first,
                       Index cols) {
    if (const Index depth = product_.left.cols; !is_paired_ && suits_shallow(depth, epilogue)) {
      factors.panel = {space_.panels + first * depth, kPanelCols};
      return kShallowKernels[depth - 1](factors, epilogue, rows, cols);
    }
    for (Index top = 0; top < rows; top += kPanelRows) {
      Index col = 0;
      // One row has too few sums in a panel to keep the processor busy.
      for (; rows == 1 && !is_packed_ && col + kRowVectors * kLanes <= cols;
           col += kRowVectors * kLanes) {
        factors.panel = {right_.at<Real>(0, first + col), right_.row_stride};
        multiply_panel<1, kRowVectors>(factors, epilogue, top, col);
      }
      for (; col < cols; col += kPanelCols) {
        factors.panel = is_packed_ ? Tile{space_.panels + (first + col) * factors.depth, kPanelCols}
                                   : Tile{right_.at<Real>(0, first + col), right_.row_stride};
        prefetcher_.step();
        panel_kernel(is_paired_, rows - top, cols - col)(factors, epilogue, top, col);
      }
      factors.left += kPanelRows * factors.row_stride;
    }
  }

  const Product& product_;
  Workspace& space_;
  const Index row_, col_, rows_, cols_;
  const bool is_paired_, is_in_place_;
  const Index step_;
  bool is_packed_ = false;
  Matrix right_;
  Prefetcher prefetcher_;
};

// A cell's cost counts multiply-adds for each step of the depth.
inline Grid grid_for_blocks(const Product& product, Index most) {
  // Each block packs its part of `right` and fetches its part of `left`, at this price an element.
  constexpr double kCopyPrice = 16;
  // A shallow product is bound by its stores, and slow where two threads' stores meet in a row.
  const double row_price = is_shallow(product) ? 8192. / (product.left.cols + 8) : 0;
  const auto cost = [&](Index rows, Index cols) {
    const Index packed = cols * ceil_div(rows, kBlockRows);
    const Index fetched = is_shallow(product) ? 0 : rows * ceil_div(cols, kBlockCols);
    return double(rows) * cols + kCopyPrice * (packed + fetched) + row_price * rows;
  };
  return {product.out, kPanelRows, kPanelCols, most, cost};
}

// A product with one row, or a depth of one, only streams a matrix to or from memory. That goes
// fastest in long rows.
inline Index widening(const Product& product) {
  // One row of a block so wide, or a strip's sums, must fit the workspace.
  static_assert(4 * kWidening <= kBlockDepth && 4 * kWidening * kStripRows <= kBlockRows);
  const bool is_outer = product.left.cols == 1 && !product.addend && !product.gate;
  if (is_outer || (reads_in_place(product) && product.out.rows == 1)) return 4 * kWidening;
  return is_shallow(product) || reads_in_place(product) ? kWidening : 1;
}

inline void multiply_by_blocks(const Product& product, const Cell& cell) {
  Workspace& space = Workspace::of_this_thread();
  const Index height = even_part(cell.rows, kBlockRows, kStripRows);
  const Index width = even_part(cell.cols, kBlockCols * widening(product), kPanelCols);
  for (Index row = 0; row < cell.rows; row += height) {
    for (Index col = 0; col < cell.cols; col += width) {
      const Index rows = std::min(height, cell.rows - row), cols = std::min(width, cell.cols - col);
      BlockProduct(product, cell.row + row, cell.col + col, rows, cols, space).run();
    }
  }
}

// A product cut along its depth. Each slice writes a plain product of its own, and `join` adds
// those up in order.
class Slices {
 public:
  Slices(const Product& whole, Index count)
      : whole_(whole),
        count_(count),
        outs_(count * whole.out.rows, whole.out.cols),
        row_sums_(count, whole.out.rows) {}

  Product operator[](Index i) const {
    const Index rows = whole_.out.rows, cols = whole_.out.cols;
    const Index first = start(i), depth = start(i + 1) - first;
    Product slice{matrix_in({outs_[i * rows], outs_.pitch}, rows, cols),
                  whole_.left.block(0, first, rows, depth),
                  whole_.right.block(first, 0, depth, cols)};
    if (whole_.left_row_sums) slice.left_row_sums = matrix_of(row_sums_[i], 1, rows);
    return slice;
  }

  void join() const {
    add_up(outs_, whole_);
    if (whole_.left_row_sums) add_up(row_sums_, {whole_.left_row_sums, {}, {}});
  }

 private:
  Index start(Index i) const {
    const Index depth = whole_.left.cols;
    return i == count_ ? depth : i * depth / count_ & -(2 * kLanes);
  }

  void add_up(const Table& terms, const Product& result) const {
    const Index rows = result.out.rows, cols = result.out.cols;
    parallel_for(rows, ceil_div(kMapGrain, count_ * cols), [&](Index begin, Index end) {
      Workspace& space = Workspace::of_this_thread();
      const Cell cell{begin, 0, end - begin, cols};
      const Tile sums = start_sums(result, cell, space);
      for (Index row = begin; row < end; ++row) {
        for (Index col = 0; col < cols; col += kLanes) {
          CompensatedSum<Vec> sum{load(sums.at(row - begin, col))};
          for (Index i = 0; i < count_; ++i) sum.add(load(terms.at(i * rows + row, col)));
          store(sums.at(row - begin, col), sum.total);
        }
      }
      finish_sums(result, cell, sums, space);
    });
  }

  const Product& whole_;
  const Index count_;
  const Table outs_, row_sums_;
};

inline void multiply_on_threads(const Product& product) {
  const bool by_dots = suits_dots(product);
  const auto multiply_cell = by_dots ? multiply_by_dots : multiply_by_blocks;
  const double shares = std::ceil(work_of(product) / kProductGrain);
  if (shares <= 1) return multiply_cell(product, {0, 0, product.out.rows, product.out.cols});

  const Index threads = Index(std::min<double>(thread_count(), shares));
  const Index count = count_slices(product);
  // With this many cells in each slice, every thread gets equally many.
  const Index cells = threads / std::gcd(threads, count);
  const Grid grid = (by_dots ? grid_for_dots : grid_for_blocks)(product, cells);
  const auto slices = count > 1 ? std::make_optional<Slices>(product, count) : std::nullopt;
  parallel_for(count * grid.size(), 1, [&](Index begin, Index end) {
    for (Index i = begin; i < end; ++i) {
      multiply_cell(slices ? (*slices)[i / grid.size()] : product, grid[i % grid.size()]);
    }
  });
  if (slices) slices->join();
}

// A tall output of a few columns, with a column-major `left`: faster as the transposed product.
inline bool is_thin(const Product& product) {
  return product.out.cols <= kLanes / 2 && product.out.rows >= 8 * kLanes &&
         product.left.row_stride == 1;
}

inline void multiply(const Product& product) {
  const Product transposed = product.transposed();
  // Fewer columns than lanes would leave most of a panel empty.
  const bool is_narrow = is_thin(product) || (product.out.cols < kLanes && suits_dots(transposed));
  const bool is_column_major =
      product.out.col_stride > 1 && product.out.row_stride == 1 && !is_thin(transposed);
  const bool flips =
      (is_narrow || is_column_major) && !product.left_row_sums && !suits_dots(product);
  multiply_on_threads(flips ? transposed : product);
}

TORCHNN_END_KERNELS
