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
constexpr Index kRowVectors = 8;  // for a single row

constexpr Index kBlockDepth = 256;
constexpr Index kBlockCols = 1024 / sizeof(Real);  // a packed block is 256 KB
constexpr Index kBlockRows = 1056;                 // over which packing is amortised
constexpr Index kStripRows = 48;                   // of `left` that are copied at a time
// A shallow product is bound by its stores, which go faster in long runs: its blocks are wider.
constexpr Index kWidening = 4;
// Read in place, elements of `left` that are farther apart than this would evict each other.
constexpr Index kNearStride = 512 / sizeof(Real);
// Up to this many rows, packing `right` would take longer than multiplying by it.
constexpr Index kFewRows = 8;
// Below this many multiply-adds a second thread costs more than it saves.
constexpr Index kProductGrain = 1 << 18;

struct alignas(64) Workspace {
  Real panels[kBlockDepth * kBlockCols];
  Real strip[kStripRows * kBlockDepth];
  Real operand[kStripRows * kBlockCols * kWidening];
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

// What becomes of a panel's sums: out = gate > 0 ? max(sums + addend, 0) : 0, each part optional.
struct Epilogue {
  Tile out, addend, gate;
  bool rectifies;
};

// The factors of a panel's sums.
struct Factors {
  const Real* left;
  Index row_stride, depth_stride;
  Tile panel;
  Index depth;
};

// Computes kRows rows by kVectors vectors, at (top, col) of the epilogue's tiles.
template <Index kRows, Index kVectors>
void multiply_panel(const Factors& factors, const Epilogue& epilogue, Index top, Index col) {
  // What the epilogue reads arrives while the sums are computed.
  const Tile& awaited = epilogue.addend.pitch ? epilogue.addend : epilogue.out;
  for (Index row = 0; row < kRows; ++row)
    __builtin_prefetch(awaited.at(top + row, col + kVectors * kLanes - 1));

  Vec sum[kRows][kVectors] = {};
  const Real *left = factors.left, *right = factors.panel.data;
  const Index row_stride = factors.row_stride;
  TORCHNN_PRAGMA(GCC unroll 4)
  for (Index k = factors.depth; k > 0; --k) {
    Vec column[kVectors];
    TORCHNN_UNROLL
    for (Index v = 0; v < kVectors; ++v) column[v] = load(right + v * kLanes);
    TORCHNN_UNROLL
    for (Index row = 0; row < kRows; ++row) {
      const Vec x = splat(unaligned(left + row * row_stride));
      TORCHNN_UNROLL
      for (Index v = 0; v < kVectors; ++v) sum[row][v] += x * column[v];
    }
    left += factors.depth_stride, right += factors.panel.pitch;
  }

  const auto each = [&](const Tile tile, const auto& function) __attribute__((always_inline)) {
    Real* line = tile.at(top, col);
    TORCHNN_UNROLL
    for (Index row = 0; row < kRows; ++row) {
      TORCHNN_UNROLL
      for (Index v = 0; v < kVectors; ++v)
        function(sum[row][v], line + row * tile.pitch + v * kLanes);
    }
  };
  if (epilogue.addend.data) each(epilogue.addend, [&](Vec& s, Real* addend) { s += load(addend); });
  if (epilogue.gate.data)
    each(epilogue.gate, [&](Vec& s, Real* y) { s = relu_backward(s, load(y)); });
  if (epilogue.rectifies) each(epilogue.out, [&](Vec& s, Real*) { s = relu(s); });
  each(epilogue.out, [&](Vec& s, Real* out) { store(out, s); });
}

template <std::size_t... kShape>
constexpr auto panel_kernels(std::index_sequence<kShape...>) {
  return std::array{&multiply_panel<kShape / kPanelVectors + 1, kShape % kPanelVectors + 1>...};
}
constexpr auto kPanelKernels =
    panel_kernels(std::make_index_sequence<kPanelRows * kPanelVectors>{});

// A column times a row, as one sample's weight gradient is. There are no sums to hold, and the
// stores go fastest a whole row at a time.
inline void multiply_outer(const Factors& factors, const Real* right, const Tile out, Index rows,
                           Index cols) {
  for (Index row = 0; row < rows; ++row) {
    const Vec x = splat(unaligned(factors.left + row * factors.row_stride));
    Real* line = out.at(row, 0);
    TORCHNN_PRAGMA(GCC unroll 4)
    for (Index col = 0; col < cols; col += kLanes) store(line + col, x * load(right + col));
  }
}

// A block of the addend or the gate as a tile. A bias is one row, however many the block has.
TORCHNN_INLINE Tile read_operand(const Matrix& block, Real* scratch) {
  if (block.row_stride != 0) return read(block, scratch);
  return {read(block.block(0, 0, 1, block.cols), scratch).data, 0};
}

// The activations for products that do not apply them in registers. With a gate, their backward.
inline void activate(Activation activation, const Tile sums, const Tile gate, Index rows,
                     Index cols) {
  for (Index r = 0; r < rows; ++r) {
    for (Index c = 0; c < cols; c += kLanes) {
      const Vec x = load(sums.at(r, c)), y = gate.data ? load(gate.at(r, c)) : Vec{};
      if (activation == Activation::relu) {
        store(sums.at(r, c), gate.data ? relu_backward(x, y) : relu(x));
      } else {
        store(sums.at(r, c), gate.data ? sigmoid_backward(x, y) : sigmoid(x));
      }
    }
  }
}

// Lays a block out as panels, each kPanelCols wide and contiguous.
inline void pack(const Matrix block, Real* panels) {
  Index done = 0;
  if (block.col_stride == 1) {
    done = block.cols / kPanelCols * kPanelCols;
    with_storage(block.dtype, [&](auto element) {
      // A few rows at a time: those written at once must not all fall in one set of the cache.
      for (Index top = 0; top < block.rows; top += 8) {
        for (Index col = 0; col < done; col += kPanelCols) {
          for (Index k = top; k < std::min(top + 8, block.rows); ++k) {
            const auto* from = block.at<decltype(element)>(k, 0) + col;
            Real* to = panels + col * block.rows + k * kPanelCols;
            TORCHNN_UNROLL
            for (Index i = 0; i < kPanelCols; i += kLanes) store(to + i, load(from + i));
          }
        }
      }
    });
  }
  for (Index col = done; col < block.cols; col += kPanelCols) {
    gather(block.block(0, col, block.rows, std::min(kPanelCols, block.cols - col)),
           {panels + col * block.rows, kPanelCols});
  }
}

// Adds the sum of each vector's lanes to one of `sums`.
TORCHNN_INLINE void add_lane_sums(Vec (&vectors)[kLanes], Real* sums) {
  transpose(vectors);
  TORCHNN_UNROLL
  for (Index i = kLanes - 1; i > 0; --i) vectors[i & (i - 1)] += vectors[i];
  store(sums, load(sums) + vectors[0]);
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

// A few rows would use each packed panel only once. They stream 16 rows of `right` at a time.
inline bool reads_in_place(const Product& job) {
  return job.out.rows <= kFewRows && job.right.col_stride == 1 && job.right.dtype == kRealDtype &&
         job.right.cols >= kBlockCols && job.right.rows > kBlockDepth / kWidening &&
         !job.left_row_sums;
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
        unpacked_(reads_in_place(job) ? cols / kPanelCols * kPanelCols : 0),
        step_(even_part(job.left.cols, reads_in_place(job) ? 16 : kBlockDepth, kLanes)) {}

  void run() {
    const Index depth = job_.left.cols;
    const bool sums_rows = job_.left_row_sums && col_ == 0;
    if (sums_rows) std::fill_n(space_.row_sums, padded(rows_), 0);
    for (Index k = 0; k < depth; k += step_) {
      const Index count = std::min(step_, depth - k);
      right_ = job_.right.block(k, col_, count, cols_);
      pack(right_.block(0, unpacked_, count, cols_ - unpacked_), space_.panels);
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
  void multiply_strip(const Matrix& left, Index strip, bool is_first, bool is_last) {
    // `left` is read where it lies, unless it must be widened or its elements are far apart.
    Factors factors{left.at<Real>(0, 0), left.row_stride, left.col_stride, {}, left.cols};
    if (left.dtype != kRealDtype || left.col_stride > kNearStride) {
      gather(left, {space_.strip, padded(left.cols)});
      factors = {space_.strip, padded(left.cols), 1, {}, left.cols};
    }

    // Whole panels can be written in place, so a ragged last one goes by itself.
    const Index whole = cols_ % kLanes ? cols_ / kPanelCols * kPanelCols : cols_;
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
      multiply_panels(factors, epilogue, left.rows, first, cols);
      if (job_.activation == Activation::sigmoid) {
        activate(job_.activation, epilogue.out, gate, left.rows, cols);
      }
      write(epilogue.out, target);
    }
  }

  void multiply_panels(Factors factors, const Epilogue& epilogue, Index rows, Index first,
                       Index cols) {
    if (factors.depth == 1 && !epilogue.addend.data && !epilogue.gate.data && !epilogue.rectifies) {
      return multiply_outer(factors, space_.panels + first, epilogue.out, rows, cols);
    }
    for (Index top = 0; top < rows; top += kPanelRows) {
      const auto* kernels = &kPanelKernels[(std::min(kPanelRows, rows - top) - 1) * kPanelVectors];
      Index col = 0;
      // One row has too few sums in a panel to keep the processor busy.
      for (; rows == 1 && first + col + kRowVectors * kLanes <= unpacked_;
           col += kRowVectors * kLanes) {
        factors.panel = {right_.at<Real>(0, first + col), right_.row_stride};
        multiply_panel<1, kRowVectors>(factors, epilogue, top, col);
      }
      for (; col < cols; col += kPanelCols) {
        factors.panel =
            first + col < unpacked_
                ? Tile{right_.at<Real>(0, first + col), right_.row_stride}
                : Tile{space_.panels + (first + col - unpacked_) * factors.depth, kPanelCols};
        kernels[std::min(kPanelCols - 1, cols - col - 1) / kLanes](factors, epilogue, top, col);
      }
      factors.left += kPanelRows * factors.row_stride;
    }
  }

  const Product& job_;
  Workspace& space_;
  const Index row_, col_, rows_, cols_;
  const Index unpacked_;  // the columns of `right` that are read in place
  const Index step_;
  Matrix right_;
};

// The same for a few rows of `left` and contiguous columns of `right`: plain dot products, kLanes
// columns at a time, straight from the operands.
inline void dot_block(const Product& job, Index col, Index cols, Workspace& space) {
  const Index rows = job.left.rows, depth = job.left.cols, whole = depth & -kLanes;
  const Index step = kStripRows * kBlockDepth / std::max(kFewRows, kLanes) & -kLanes;
  const Tile sums{space.sums, padded(cols)};
  if (job.addend) {
    gather(job.addend.block(0, col, rows, cols), sums);
  } else {
    std::fill_n(sums.data, rows * sums.pitch, 0);
  }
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
  if (job.activation != Activation::none) {
    const Tile gate = job.gate ? read(job.gate.block(0, col, rows, cols), space.operand) : Tile{};
    activate(job.activation, sums, gate, rows, cols);
  }
  scatter(sums, job.out.block(0, col, rows, cols));
}

inline void multiply(const Product& job) {
  if (job.out.col_stride > 1 && job.out.row_stride == 1 && !job.left_row_sums) {
    return multiply({job.out.transposed(), job.right.transposed(), job.left.transposed(),
                     job.addend.transposed(), job.activation, job.gate.transposed()});
  }
  const Index rows = job.out.rows, cols = job.out.cols, depth = job.left.cols;
  const bool by_dots =
      rows <= kFewRows && job.right.row_stride == 1 && depth >= 4 * kLanes && !job.left_row_sums;
  // Threads that share out the rows each pack the whole of `right`, so wide outputs go by columns,
  // unless there is little to pack.
  const bool is_shallow = depth <= kBlockDepth / kWidening && !by_dots;
  const bool split_cols = is_shallow ? rows < 2 * kStripRows && cols > rows
                                     : by_dots || cols > rows || cols >= 2 * kBlockCols;
  const bool is_wide = is_shallow || (reads_in_place(job) && !by_dots);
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
            if (by_dots) {
              dot_block(job, col, count, space);
              continue;
            }
            BlockProduct(job, row, col, std::min(height, bottom - row), count, space).run();
          }
        }
      });
}
