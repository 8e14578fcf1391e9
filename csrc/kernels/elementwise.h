// Maps over tensors of one shape and any strides.

// Below this many elements a second thread costs more than it saves.
constexpr Index kMapGrain = 16384;

// Cuts a map into blocks of its two innermost axes.
struct MapGrid {
  const Map& job;
  Index rows, cols, height, width, down, across, count;

  // With `stretches`, the last block of a row takes what is left over, and so is never narrow.
  MapGrid(const Map& map, Index widest, Index elements, bool stretches)
      : job(map),
        rows(job.operands[0].rows),
        cols(job.operands[0].cols),
        height(std::min(rows, elements / padded(std::min(cols, widest)))),
        width(std::min(cols, widest)),
        down(ceil_div(rows, height)),
        across(stretches ? cols / width : ceil_div(cols, width)),
        count(across * down) {
    for (const Map::Axis& axis : job.outer_axes) count *= axis.size;
  }

  Index grain() const { return ceil_div(kMapGrain, height * width); }

  // One block, of each of the first kOperands operands.
  template <std::size_t kOperands>
  TORCHNN_INLINE std::array<Matrix, kOperands> blocks(Index number) const {
    const Index col = number % across * width, row = number / across % down * height;
    const Index block_cols = number % across == across - 1 ? cols - col : width;
    std::array<Matrix, kOperands> parts;
    for (std::size_t i = 0; i < kOperands; ++i) {
      parts[i] = job.operands[i].block(row, col, std::min(height, rows - row), block_cols);
    }
    Index plane = number / across / down;
    for (const Map::Axis& axis : job.outer_axes) {
      for (std::size_t i = 0; i < kOperands; ++i) {
        parts[i] = parts[i].shifted(plane % axis.size * axis.strides[i]);
      }
      plane /= axis.size;
    }
    return parts;
  }
};

// Contiguous rows of one dtype need no tiles. A row's last vector overlaps the one before it,
// which is harmless because the output is never an input.
template <std::size_t... kInput, class Function>
void map_rows(const Map& job, std::index_sequence<kInput...>, const Function& function) {
  const MapGrid grid(job, kMapGrain / 2, kMapGrain / 2, true);
  with_storage(job.operands[0].dtype, [&](auto element) {
    using T = decltype(element);
    parallel_for(grid.count, grid.grain(), [&](Index begin, Index end) {
      for (Index number = begin; number < end; ++number) {
        const auto parts = grid.blocks<sizeof...(kInput) + 1>(number);
        const Index last = parts[0].cols - kLanes;
        for (Index row = 0; row < parts[0].rows; ++row) {
          T* const lines[] = {parts[0].template at<T>(row, 0),
                              parts[kInput + 1].template at<T>(row, 0)...};
          TORCHNN_PRAGMA(GCC unroll 4)
          for (Index col = 0; col < last; col += kLanes) {
            store(lines[0] + col, function(load_streaming(lines[kInput + 1] + col)...));
          }
          store(lines[0] + last, function(load(lines[kInput + 1] + last)...));
        }
      }
    });
  });
}

template <std::size_t... kInput, class Function>
void map_tiles(const Map& job, std::index_sequence<kInput...>, const Function& function) {
  // An operand that runs down the columns is read in squares, so that its cache lines are used up.
  const auto runs_down = [](const Matrix& m) {
    return m.rows > 1 && m.row_stride && m.row_stride < m.col_stride;
  };
  constexpr Index kElements = kTileSize / 2;
  const Index square = std::max<Index>(64, kElements / job.operands[0].rows & -64);
  const bool is_crosswise = (runs_down(job.operands[kInput + 1]) || ...);
  const MapGrid grid(job, is_crosswise ? square : kElements, kElements, false);
  // One sum a tile, added in order: the total does not depend on the number of threads.
  std::vector<double> sums(job.total ? grid.count : 0);

  parallel_for(grid.count, grid.grain(), [&](Index begin, Index end) {
    Scratch scratch[sizeof...(kInput) + 1];
    // One number repeated, as the gradient of a mean is, needs its tile filled only once.
    const auto is_constant = [&](int i) {
      return !job.total && job.outer_axes.empty() && !job.operands[i].row_stride &&
             !job.operands[i].col_stride;
    };
    for (const int i : {int(kInput + 1)...}) {
      if (is_constant(i)) gather(job.operands[i].block(0, 0, 1, grid.width), {scratch[i], 0});
    }
    for (Index number = begin; number < end; ++number) {
      const auto parts = grid.blocks<sizeof...(kInput) + 1>(number);
      const Index height = parts[0].rows, width = parts[0].cols;
      const Tile inputs[] = {is_constant(kInput + 1)
                                 ? Tile{scratch[kInput + 1], 0}
                                 : read(parts[kInput + 1], scratch[kInput + 1])...};
      if (job.total) {
        // Padding is zero, and so is every summed formula there.
        Vec sum{}, other{};
        for (Index r = 0; r < height; ++r) {
          TORCHNN_PRAGMA(GCC unroll 2)
          for (Index c = 0; c < width; c += kLanes) {
            const Vec next = other + function(load_streaming(inputs[kInput].at(r, c))...);
            other = sum, sum = next;  // two chains of additions take turns
          }
        }
        sums[number] = sum_lanes(sum + other)[0];
        continue;
      }
      const Tile out = tile_for(parts[0], scratch[0]);
      for (Index r = 0; r < height; ++r) {
        for (Index c = 0; c < width; c += kLanes) {
          store(out.at(r, c), function(load_streaming(inputs[kInput].at(r, c))...));
        }
      }
      write(out, parts[0]);
    }
  });

  if (!job.total) return;
  double total = 0;
  for (const double sum : sums) total += sum;
  write_scalar(total * job.scale, job.total);
}

template <std::size_t... kInput, class Function>
void map_with(const Map& job, std::index_sequence<kInput...> numbers, const Function& function) {
  const Matrix& out = job.operands[0];
  const auto is_plain = [&](const Matrix& m) { return m.col_stride == 1 && m.dtype == out.dtype; };
  if (!job.total && out.cols >= kLanes && is_plain(out) &&
      (is_plain(job.operands[kInput + 1]) && ...)) {
    return map_rows(job, numbers, function);
  }
  map_tiles(job, numbers, function);
}

inline void map(const Map& job) {
  constexpr std::make_index_sequence<1> unary;
  constexpr std::make_index_sequence<2> binary;
  constexpr std::make_index_sequence<3> ternary;
  const Real twice = Real(2 * job.scale);
  switch (job.formula) {
    case Formula::relu:
      return map_with(job, unary, [&](Vec x) { return relu(x); });
    case Formula::relu_backward:
      return map_with(job, binary, [&](Vec grad, Vec y) { return relu_backward(grad, y); });
    case Formula::sigmoid:
      return map_with(job, unary, [&](Vec x) { return sigmoid(x); });
    case Formula::sigmoid_backward:
      return map_with(job, binary, [&](Vec grad, Vec y) { return sigmoid_backward(grad, y); });
    case Formula::step:
      return map_with(job, unary, [&](Vec x) { return step(x); });
    case Formula::squared_error:
      return map_with(job, binary, [&](Vec x, Vec t) { return (x - t) * (x - t); });
    case Formula::squared_error_backward:
      return map_with(job, ternary,
                      [twice](Vec grad, Vec t, Vec x) { return twice * (x - t) * grad; });
  }
}
