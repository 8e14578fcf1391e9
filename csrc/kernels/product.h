// The matrix product, for operands of any dtype and strides, with its epilogue.
//
// A block of `right` is packed into panels that stay in the second-level cache. A few rows of
// `left` then meet each panel in turn, their sums held in registers. Every element is summed in an
// order that depends on the shapes alone, so results do not depend on the number of threads.

// A block of the addend or the gate as a tile. A bias is one row, however many the block has.
TORCHNN_INLINE Tile read_operand(const Matrix& block, Real* scratch) {
  if (block.row_stride != 0) return read(block, scratch);
  return {read(block.block(0, 0, 1, block.cols), scratch).data, 0};
}

// Adds the sum of each of a block's rows to `sums`. Its columns are best contiguous.
inline void add_row_sums(const Matrix& block, Real* sums, Real* scratch) {
  const Tile columns = read(block.transposed(), scratch);
  for (Index row = 0; row < block.rows; row += kLanes) {
    Vec even{}, odd{};
    for (Index k = 0; k < block.cols; k += 2) {
      even += load(columns.at(k, row));
      if (k + 1 < block.cols) odd += load(columns.at(k + 1, row));
    }
    store(sums + row, load(sums + row) + (even + odd));
  }
}

// A few rows would use each packed panel only once. They stream `right` where it lies.
inline bool reads_in_place(const Product& job) {
  return job.out.rows <= kFewRows && job.right.col_stride == 1 && job.right.dtype == kRealDtype &&
         job.right.rows > kBlockDepth / kWidening && !job.left_row_sums;
}

// One block of the output, of at most kBlockRows x kBlockCols, or wider if taken in shallow steps.
class BlockProduct {
 public:
  BlockProduct(const Product& job, Index row, Index col, Index rows, Index cols, Workspace& space)
      : job_(job),
        space_(space),
        row_(row),
        col_(col),
        rows_(rows),
        cols_(cols),
        is_paired_(goes_in_pairs(job)),
        is_in_place_(reads_in_place(job)),
        step_(even_part(job.left.cols, most_depth(), kLanes)) {}

  void run() {
    const Index depth = job_.left.cols;
    const bool sums_rows = job_.left_row_sums && col_ == 0;
    if (sums_rows) std::fill_n(space_.row_sums, padded(rows_), 0);
    for (Index k = 0; k < depth; k += step_) {
      const Index count = std::min(step_, depth - k);
      right_ = job_.right.block(k, col_, count, cols_);
      // In place, a ragged last vector takes in what follows the row, so something must follow.
      is_packed_ =
          !is_in_place_ || right_.end - reinterpret_cast<char*>(right_.at<Real>(count - 1, 0)) <
                               Index(padded(cols_) * sizeof(Real));
      if (is_packed_) (is_paired_ ? pack_pairs : pack)(right_, space_.panels);
      for (Index strip = 0; strip < rows_; strip += kStripRows) {
        const Matrix left =
            job_.left.block(row_ + strip, k, std::min(kStripRows, rows_ - strip), count);
        if (sums_rows) add_row_sums(left, space_.row_sums + strip, space_.strip);
        multiply_strip(left, strip, k == 0, k + count == depth);
      }
    }
    if (sums_rows) scatter({space_.row_sums, 0}, job_.left_row_sums.block(0, row_, 1, rows_));
  }

 private:
  Index most_depth() const {
    if (is_in_place_) return std::clamp(kTileSize / job_.right.cols & -16, Index(16), kBlockDepth);
    return kBlockDepth << is_paired_;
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
    const bool narrows = is_paired_ && job_.out.dtype == Dtype::bfloat16 &&
                         job_.out.col_stride == 1 && job_.activation != Activation::sigmoid;
    // Floats are written in place only in whole panels, so a ragged last one goes by itself.
    const Index whole = cols_ % kLanes && !narrows ? cols_ / kPanelCols * kPanelCols : cols_;
    for (Index first = 0, cols; first < cols_; first += cols) {
      cols = first < whole ? whole : cols_ - whole;
      const auto part_of = [&](const Matrix& matrix) {
        return matrix.block(row_ + strip, col_ + first, left.rows, cols);
      };
      // Sums wait here for the next block of depth. With none, the same rows serve every strip.
      const Index pitch = round_up(cols_, kPanelCols);
      const Tile sums{space_.sums + (is_first && is_last ? 0 : strip * pitch) + first, pitch};
      Epilogue epilogue{sums, is_first ? Tile{} : sums, {}, false};
      if (is_first && job_.addend)
        epilogue.addend = read_operand(part_of(job_.addend), space_.operand);
      if (!is_last) {
        multiply_panels(factors, epilogue, left.rows, first, cols);
        continue;
      }

      const Matrix target = part_of(job_.out);
      if (const Tile direct = tile_for(target, nullptr); direct.data) epilogue.out = direct;
      const Tile gate = job_.gate ? read_operand(part_of(job_.gate), space_.operand) : Tile{};
      if (job_.activation == Activation::relu)
        epilogue.gate = gate, epilogue.rectifies = !gate.data;
      if (narrows) epilogue.narrow_out = target;
      multiply_panels(factors, epilogue, left.rows, first, cols);
      if (narrows) continue;
      if (job_.activation == Activation::sigmoid) {
        activate(job_.activation, epilogue.out, gate, left.rows, cols);
      }
      write(epilogue.out, target);
    }
  }

  void multiply_panels(Factors factors, const Epilogue& epilogue, Index rows, Index first,
                       Index cols) {
    if (job_.left.cols == 1 && !is_paired_ && !epilogue.addend.data && !epilogue.gate.data &&
        !epilogue.rectifies) {
      return multiply_outer(factors, space_.panels + first, epilogue.out, rows, cols);
    }
    for (Index top = 0; top < rows; top += kPanelRows) {
      const auto* kernels =
          &kPanelKernels[is_paired_][(std::min(kPanelRows, rows - top) - 1) * kPanelVectors];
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
        kernels[std::min(kPanelCols - 1, cols - col - 1) / kLanes](factors, epilogue, top, col);
      }
      factors.left += kPanelRows * factors.row_stride;
    }
  }

  const Product& job_;
  Workspace& space_;
  const Index row_, col_, rows_, cols_;
  const bool is_paired_, is_in_place_;
  const Index step_;
  bool is_packed_ = false;
  Matrix right_;
};

inline void multiply_by_blocks(const Product& job) {
  const Index rows = job.out.rows, cols = job.out.cols, depth = job.left.cols;
  // Threads that share out the rows each pack the whole of `right`, so wide outputs go by columns,
  // unless there is little to pack.
  const bool is_shallow = depth <= kBlockDepth / kWidening;
  const bool split_cols =
      is_shallow ? rows < 2 * kStripRows && cols > rows : cols > rows || cols >= 2 * kBlockCols;
  const bool is_wide = is_shallow || reads_in_place(job);
  const Index unit = split_cols ? kPanelCols : kPanelRows, extent = split_cols ? cols : rows;
  const Index unit_work = unit * (split_cols ? rows + 4 : padded(cols)) * (depth + 8);

  parallel_for(
      ceil_div(extent, unit), ceil_div(kProductGrain, unit_work), [&](Index begin, Index end) {
        Workspace& space = Workspace::of_this_thread();
        begin *= unit, end = std::min(end * unit, extent);
        const Index top = split_cols ? 0 : begin, bottom = split_cols ? rows : end;
        const Index first = split_cols ? begin : 0, last = split_cols ? end : cols;
        const Index height = even_part(bottom - top, kBlockRows, kStripRows);
        const Index width =
            even_part(last - first, kBlockCols * (is_wide ? kWidening : 1), kPanelCols);
        for (Index row = top; row < bottom; row += height) {
          for (Index col = first; col < last; col += width) {
            const Index count = std::min(width, last - col);
            BlockProduct(job, row, col, std::min(height, bottom - row), count, space).run();
          }
        }
      });
}

// A tall output of a few columns, whose `left` can be streamed as the right of the transpose.
inline bool is_thin(const Product& job) {
  return job.out.cols <= kLanes / 2 && job.out.rows >= kBlockCols && job.left.row_stride == 1;
}

inline void multiply(const Product& job) {
  const Product transposed{job.out.transposed(),    job.right.transposed(), job.left.transposed(),
                           job.addend.transposed(), job.activation,         job.gate.transposed()};
  // Fewer columns than lanes would leave most of a panel empty.
  const bool is_narrow = is_thin(job) || (job.out.cols < kLanes && suits_dots(transposed));
  const bool runs_down = job.out.col_stride > 1 && job.out.row_stride == 1 && !is_thin(transposed);
  const bool flips = (is_narrow || runs_down) && !job.left_row_sums && !suits_dots(job);
  const Product& chosen = flips ? transposed : job;
  (suits_dots(chosen) ? multiply_by_dots : multiply_by_blocks)(chosen);
}
