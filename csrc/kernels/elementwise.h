// Maps over tensors of one shape and any strides.

// Below this many elements a second thread costs more than it saves.
constexpr Index kMapGrain = 16384;

// Operands that are single runs of one dtype need no tiles. Returns how many elements it did.
template <std::size_t... kInput, class Function>
Index map_runs(const Map& job, std::index_sequence<kInput...>, const Function& function) {
  const Matrix& out = job.operands[0];
  const auto is_run = [&](const Matrix& m) { return m.col_stride == 1 && m.dtype == out.dtype; };
  if (job.total || out.rows > 1 || !is_run(out) || !(is_run(job.operands[kInput + 1]) && ...))
    return 0;
  with_storage(out.dtype, [&](auto element) {
    using T = decltype(element);
    parallel_for(out.cols / kLanes, kMapGrain / kLanes, [&](Index begin, Index end) {
      T* const operands[] = {out.at<T>(0, 0), job.operands[kInput + 1].template at<T>(0, 0)...};
      TORCHNN_PRAGMA(GCC unroll 4)
      for (Index i = begin * kLanes; i < end * kLanes; i += kLanes) {
        store(operands[0] + i, function(load(operands[kInput + 1] + i)...));
      }
    });
  });
  return out.cols & -kLanes;
}

template <std::size_t... kInput, class Function>
void map_with(const Map& job, std::index_sequence<kInput...> numbers, const Function& function) {
  const Index done = map_runs(job, numbers, function);
  if (done == job.operands[0].cols) return;
  const Index rows = job.operands[0].rows, cols = job.operands[0].cols - done;
  // An operand that runs down the columns is read in squares, so that its cache lines are used up.
  const auto runs_down = [](const Matrix& m) {
    return m.row_stride && m.row_stride < m.col_stride;
  };
  const bool crosswise = (runs_down(job.operands[kInput + 1]) || ...) && rows > 1;
  // Whole vectors need no copy, so a long row's ragged end is a tile by itself.
  const Index tile_cols =
      std::min(cols > kTileSize / 8 ? cols & -kLanes : cols, crosswise ? 64 : kTileSize / 2);
  const Index tile_rows = std::min(rows, kTileSize / 2 / padded(tile_cols));
  const Index across = ceil_div(cols, tile_cols), down = ceil_div(rows, tile_rows);
  Index tiles = across * down;
  for (const Map::Axis& axis : job.outer_axes) tiles *= axis.size;
  // One sum a tile, added in order: the total does not depend on the number of threads.
  std::vector<double> sums(job.total ? tiles : 0);

  parallel_for(tiles, ceil_div(kMapGrain, tile_rows * tile_cols), [&](Index begin, Index end) {
    Scratch scratch[sizeof...(kInput) + 1];
    // One number repeated, as the gradient of a mean is, needs its tile filled only once.
    const auto is_constant = [&](int i) {
      return !job.total && job.outer_axes.empty() && !job.operands[i].row_stride &&
             !job.operands[i].col_stride;
    };
    for (const int i : {int(kInput + 1)...}) {
      if (is_constant(i)) gather(job.operands[i].block(0, 0, 1, tile_cols), {scratch[i].data, 0});
    }
    for (Index tile = begin; tile < end; ++tile) {
      const Index col = tile % across * tile_cols, row = tile / across % down * tile_rows;
      const Index height = std::min(tile_rows, rows - row), width = std::min(tile_cols, cols - col);
      std::array<Index, Map::kMaxOperands> offsets{};
      Index plane = tile / across / down;
      for (const Map::Axis& axis : job.outer_axes) {
        for (int i = 0; i < Map::kMaxOperands; ++i)
          offsets[i] += plane % axis.size * axis.strides[i];
        plane /= axis.size;
      }
      const auto block = [&](int i) {
        return job.operands[i].shifted(offsets[i]).block(row, done + col, height, width);
      };

      const Tile inputs[] = {is_constant(kInput + 1)
                                 ? Tile{scratch[kInput + 1].data, 0}
                                 : read(block(kInput + 1), scratch[kInput + 1].data)...};
      if (job.total) {
        // Padding is zero, and so is every summed formula there.
        Vec sum{}, other{};
        for (Index r = 0; r < height; ++r) {
          TORCHNN_PRAGMA(GCC unroll 2)
          for (Index c = 0; c < width; c += kLanes) {
            const Vec next = other + function(load(inputs[kInput].at(r, c))...);
            other = sum, sum = next;  // two chains of additions take turns
          }
        }
        sums[tile] = sum_lanes(sum + other)[0];
        continue;
      }
      const Tile out = tile_for(block(0), scratch[0].data);
      for (Index r = 0; r < height; ++r) {
        for (Index c = 0; c < width; c += kLanes) {
          store(out.at(r, c), function(load(inputs[kInput].at(r, c))...));
        }
      }
      write(out, block(0));
    }
  });

  if (!job.total) return;
  double total = 0;
  for (const double sum : sums) total += sum;
  write_scalar(total * job.scale, job.total);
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
