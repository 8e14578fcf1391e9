// The matrix product, for operands of any dtype and strides, with its epilogue.
//
// A block of `right` is packed into panels that stay in the second-level cache. A few rows of
// `left` then meet each panel in turn, their sums held in registers. Every element is summed in an
// order that depends on the shapes alone, so results do not depend on the number of threads.

// The sums in registers: 12 of 16, or 24 of 32 where the target has as many.
constexpr Index kPanelRows = 6;
#if TORCHNN_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr Index kPanelVectors = 4;
#else
constexpr Index kPanelVectors = 2;
#endif
constexpr Index kPanelCols = kPanelVectors * kLanes;

constexpr Index kBlockDepth = 256;
constexpr Index kBlockCols = 1024 / sizeof(Real);  // a packed block is 256 KB
constexpr Index kBlockRows = 1056;                 // over which packing is amortised
constexpr Index kStripRows = 48;                   // of `left` that are copied at a time
// Up to this many rows, packing `right` would take longer than multiplying by it.
constexpr Index kFewRows = 8;
// Below this many multiply-adds a second thread costs more than it saves.
constexpr Index kProductGrain = 1 << 17;

struct alignas(64) Workspace {
  Real panels[kBlockDepth * kBlockCols];
  Real strip[kStripRows * kBlockDepth];
  Real operand[kFewRows * kBlockCols];
  Real row_sums[kBlockRows + kLanes];
  Real sums[kBlockRows * kBlockCols];

  // Pages that small products never touch take no memory.
  static Workspace& of_this_thread() {
    static thread_local std::unique_ptr<Workspace> workspace(new Workspace);
    return *workspace;
  }
};

// The size of the equal parts, none above `most`, in whole `unit`s, that cover `total`.
constexpr Index even_part(Index total, Index most, Index unit) {
  return total <= most ? most : round_up(ceil_div(total, ceil_div(total, most)), unit);
}

// Asks for a block's cache lines a few at a time, between the panels of the work before it.
class Prefetcher {
 public:
  Prefetcher() = default;
  Prefetcher(const Matrix& block, Index instalments) {
    const Matrix lines = block.col_stride == 1 ? block : block.transposed();
    if (lines.col_stride != 1 || lines.cols <= 0) return;
    row_ = reinterpret_cast<std::uintptr_t>(lines.data);
    pitch_ = lines.row_stride * itemsize(lines.dtype);
    bytes_ = lines.cols * itemsize(lines.dtype) + row_ % 64;
    rows_ = lines.rows;
    pace_ = ceil_div(rows_ * ceil_div(bytes_, 64), instalments);
  }

  TORCHNN_INLINE void advance() {
    for (Index i = 0; i < pace_ && rows_ > 0; ++i) {
      __builtin_prefetch(reinterpret_cast<const void*>(row_ + offset_), 0, 2);
      if ((offset_ += 64) >= bytes_) offset_ = 0, row_ += pitch_, --rows_;
    }
  }

 private:
  std::uintptr_t row_ = 0;
  Index pitch_ = 0, bytes_ = 0, rows_ = 0, offset_ = 0, pace_ = 0;
};

// sums (+)= left . panel, for kRows rows and kVectors vectors of columns.
template <Index kRows, Index kVectors>
void multiply_panel(const Tile left, const Real* panel, Index depth, const Tile sums, bool add) {
  Vec sum[kRows][kVectors] = {};
  TORCHNN_PRAGMA(GCC unroll 4)
  for (Index k = 0; k < depth; ++k) {
    Vec right[kVectors];
    TORCHNN_UNROLL
    for (Index v = 0; v < kVectors; ++v) right[v] = load(panel + k * kPanelCols + v * kLanes);
    TORCHNN_UNROLL
    for (Index row = 0; row < kRows; ++row) {
      const Vec x = splat(*left.at(row, k));
      TORCHNN_UNROLL
      for (Index v = 0; v < kVectors; ++v) sum[row][v] += x * right[v];
    }
  }
  TORCHNN_UNROLL
  for (Index row = 0; row < kRows; ++row) {
    TORCHNN_UNROLL
    for (Index v = 0; v < kVectors; ++v) {
      Real* to = sums.at(row, v * kLanes);
      store(to, add ? load(to) + sum[row][v] : sum[row][v]);
    }
  }
}

template <std::size_t... kShape>
constexpr auto panel_kernels(std::index_sequence<kShape...>) {
  return std::array{&multiply_panel<kShape / kPanelVectors + 1, kShape % kPanelVectors + 1>...};
}
constexpr auto kPanelKernels =
    panel_kernels(std::make_index_sequence<kPanelRows * kPanelVectors>{});

// Applies the epilogue to finished sums, and writes them to their block of the output.
inline void finish(const Product& job, const Tile sums, Index row, Index col, Index rows,
                   Index cols, Workspace& space) {
  const Matrix target = job.out.block(row, col, rows, cols);
  const Tile out = tile_for(target, sums.data).data == sums.data ? sums : tile_for(target, nullptr);
  const Matrix& second = job.gate ? job.gate : job.addend;
  Tile operand{space.operand, 0};
  if (second) {
    operand = read(second.block(row, col, second.row_stride ? rows : 1, cols), space.operand);
    if (!second.row_stride) operand.pitch = 0;
  }
  const auto apply = [&](const auto& function) {
    for (Index r = 0; r < rows; ++r) {
      for (Index c = 0; c < cols; c += kLanes) {
        store(out.at(r, c), function(load(sums.at(r, c)), second ? load(operand.at(r, c)) : Vec{}));
      }
    }
  };
  if (job.activation == Activation::none) {
    apply([&](Vec sum, Vec addend) { return sum + addend; });
  } else if (job.activation == Activation::relu) {
    job.gate ? apply([&](Vec sum, Vec y) { return relu_backward(sum, y); })
             : apply([&](Vec sum, Vec addend) { return relu(sum + addend); });
  } else {
    job.gate ? apply([&](Vec sum, Vec y) { return sigmoid_backward(sum, y); })
             : apply([&](Vec sum, Vec addend) { return sigmoid(sum + addend); });
  }
  write(out, target);
}

inline void pack(const Matrix& block, Real* panels) {
  // Contiguous rows are read a few at a time from end to end, as the memory system likes them.
  const Index step = block.col_stride == 1 ? 16 : kBlockDepth;
  for (Index k = 0; k < block.rows; k += step) {
    for (Index col = 0; col < block.cols; col += kPanelCols) {
      gather(block.block(k, col, std::min(step, block.rows - k),
                         std::min(kPanelCols, block.cols - col)),
             {panels + col * block.rows + k * kPanelCols, kPanelCols});
    }
  }
}

// Adds the sum of each vector's lanes to one of `sums`.
TORCHNN_INLINE void add_lane_sums(Vec (&vectors)[kLanes], Real* sums) {
  transpose(vectors);
  TORCHNN_UNROLL
  for (Index i = kLanes - 1; i > 0; --i) vectors[i & (i - 1)] += vectors[i];
  store(sums, load(sums) + vectors[0]);
}

// Adds the sum of each row of a tile to `sums`, kLanes rows at a time.
inline void add_row_sums(const Tile tile, Index rows, Index cols, Real* sums) {
  for (Index row = 0; row < rows; row += kLanes) {
    Vec partial[kLanes] = {};
    for (Index col = 0; col < cols; col += kLanes) {
      TORCHNN_UNROLL
      for (Index i = 0; i < kLanes; ++i)
        partial[i] += load(tile.at(std::min(row + i, rows - 1), col));
    }
    add_lane_sums(partial, sums + row);
  }
}

// Computes one block of the output, of at most kBlockRows x kBlockCols.
inline void multiply_block(const Product& job, Index row, Index col, Index rows, Index cols,
                           const Matrix& next_right, Workspace& space) {
  const Index depth = job.left.cols, step = even_part(depth, kBlockDepth, kLanes);
  const Index panels = ceil_div(cols, kPanelCols), pitch = panels * kPanelCols;
  const bool sums_rows = job.left_row_sums && col == 0;
  const bool left_is_tile = job.left.dtype == kRealDtype && job.left.col_stride == 1 && !sums_rows;
  const bool prefetches =
      depth * (job.out.rows + job.out.cols) + job.out.rows * job.out.cols > 1 << 18;
  if (sums_rows) std::fill_n(space.row_sums, padded(rows), 0);

  for (Index k = 0; k < depth; k += step) {
    const Index count = std::min(step, depth - k);
    const bool is_last = k + step >= depth;
    pack(job.right.block(k, col, count, cols), space.panels);
    Prefetcher right_ahead, left_ahead, out_ahead;
    if (prefetches) {
      right_ahead = {is_last
                         ? next_right
                         : job.right.block(k + step, col, std::min(step, depth - k - step), cols),
                     ceil_div(rows, kPanelRows) * panels};
    }

    for (Index strip = 0; strip < rows; strip += kStripRows) {
      const Index height = std::min(kStripRows, rows - strip);
      const Matrix source = job.left.block(row + strip, k, height, count);
      Tile left{source.at<Real>(0, 0), source.row_stride};
      if (!left_is_tile) gather(source, left = {space.strip, padded(count)});
      if (sums_rows) add_row_sums(left, height, count, space.row_sums + strip);
      if (prefetches) {
        const Index below = std::min(kStripRows, rows - strip - height);
        const Index calls = ceil_div(height, kPanelRows) * panels;
        left_ahead = {below
                          ? job.left.block(row + strip + height, k, below, count)
                          : job.left.block(row, is_last ? 0 : k + step, std::min(kStripRows, rows),
                                           is_last ? 0 : std::min(step, depth - k - step)),
                      calls};
      }

      for (Index r = 0; r < height; r += kPanelRows) {
        const Index few = std::min(kPanelRows, height - r), top = row + strip + r;
        // Sums wait in the workspace for the next block of depth. With no such block, the same
        // few rows of it serve throughout and stay in cache.
        const Tile sums{space.sums + (depth > step ? (strip + r) * pitch : 0), pitch};
        if (prefetches && is_last) {
          out_ahead = {(job.gate ? job.gate : job.out).block(top, col, few, cols), panels};
        }
        for (Index c = 0; c < cols; c += kPanelCols) {
          right_ahead.advance(), left_ahead.advance(), out_ahead.advance();
          const Index vectors = std::min(kPanelVectors, ceil_div(cols - c, kLanes));
          kPanelKernels[(few - 1) * kPanelVectors + vectors - 1]({left.at(r, 0), left.pitch},
                                                                 space.panels + c * count, count,
                                                                 {sums.at(0, c), pitch}, k > 0);
        }
        if (is_last) finish(job, sums, top, col, few, cols, space);
      }
    }
  }
  if (sums_rows) scatter({space.row_sums, 0}, job.left_row_sums.block(0, row, 1, rows));
}

// The same for a few rows of `left` and contiguous columns of `right`: plain dot products, kLanes
// columns at a time, straight from the operands.
inline void dot_block(const Product& job, Index col, Index cols, Workspace& space) {
  const Index rows = job.left.rows, depth = job.left.cols, whole = depth & -kLanes;
  const Index step = kStripRows * kBlockDepth / std::max(kFewRows, kLanes) & -kLanes;
  const Tile sums{space.sums, padded(cols)};
  std::fill_n(sums.data, rows * sums.pitch, 0);
  for (Index k = 0, count; k < depth; k += count) {
    count = k < whole ? std::min(step, whole - k) : depth - whole;
    const Tile left = read(job.left.block(0, k, rows, count), space.strip);
    for (Index c = 0; c < cols; c += kLanes) {
      const Index width = std::min(kLanes, cols - c);
      const Tile right = read(job.right.block(k, col + c, count, width).transposed(), space.panels);
      const Real* columns[kLanes];
      TORCHNN_UNROLL
      for (Index i = 0; i < kLanes; ++i) columns[i] = right.at(std::min(i, width - 1), 0);
      for (Index r = 0; r < rows; ++r) {
        Vec dots[kLanes] = {};
        for (Index j = 0; j < count; j += kLanes) {
          const Vec x = load(left.at(r, j));
          TORCHNN_UNROLL
          for (Index i = 0; i < kLanes; ++i) dots[i] += x * load(columns[i] + j);
        }
        add_lane_sums(dots, sums.at(r, c));
      }
    }
  }
  finish(job, sums, 0, col, rows, cols, space);
}

inline void multiply(const Product& job) {
  const Index rows = job.out.rows, cols = job.out.cols, depth = job.left.cols;
  const bool by_dots =
      rows <= kFewRows && job.right.row_stride == 1 && depth >= 4 * kLanes && !job.left_row_sums;
  // Threads that share out the rows each pack the whole of `right`, so wide outputs go by columns.
  const bool split_cols = by_dots || cols > rows || cols >= 2 * kBlockCols;
  const Index unit = split_cols ? kPanelCols : kPanelRows, extent = split_cols ? cols : rows;
  const Index unit_work = unit * (split_cols ? rows + 4 : padded(cols)) * (depth + 8);

  parallel_for(
      ceil_div(extent, unit), ceil_div(kProductGrain, unit_work), [&](Index begin, Index end) {
        Workspace& space = Workspace::of_this_thread();
        begin *= unit, end = std::min(end * unit, extent);
        const Index top = split_cols ? 0 : begin, bottom = split_cols ? rows : end;
        const Index first = split_cols ? begin : 0, last = split_cols ? end : cols;
        const Index height = even_part(bottom - top, kBlockRows, kStripRows);
        const Index width = even_part(last - first, kBlockCols, kPanelCols);
        for (Index row = top; row < bottom; row += height) {
          for (Index col = first; col < last; col += width) {
            const Index count = std::min(width, last - col);
            if (by_dots) {
              dot_block(job, col, count, space);
              continue;
            }
            const Index next = col + count < last ? col + count : first;
            const Matrix next_right = job.right.block(0, next, std::min(depth, kBlockDepth),
                                                      std::min(width, last - next));
            multiply_block(job, row, col, std::min(height, bottom - row), count, next_right, space);
          }
        }
      });
}
