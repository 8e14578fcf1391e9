// Elementwise loops over tensors of one shape, of any float dtypes and strides.
//
//   map([&](Vec x, Vec y) { return a * x + y; }, outputs(y), x, y);
//
// The function takes a Vec of each input, and returns a Vec, or a std::array of them for several
// outputs. It captures its scalars. A 0-d input is repeated, and an output may also be an input.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "../runtime/parallel.h"
#include "../simd/sum.h"
#include "../simd/tile.h"

TORCHNN_BEGIN_KERNELS

// Below this many elements a second thread costs more than it saves.
constexpr Index kMapGrain = 16384;

template <std::size_t kCount>
using Views = std::array<const View*, kCount>;

// The operands' axes, sorted and merged: a matrix of the two innermost, repeated over the others.
template <std::size_t kOperands>
struct MapLayout {
  struct Axis {
    Index size;
    std::array<Index, kOperands> strides;
  };

  std::array<Matrix, kOperands> matrices;
  Axis axes[64];  // innermost first; each is longer than 1, so no tensor has more
  int axis_count = 0;

  // The first operand sets the shape and the order of the loops.
  explicit MapLayout(const Views<kOperands>& operands) {
    const View& first = *operands[0];
    for (const View* operand : operands) {
      check_dtype(operand->dtype);
      require(operand->ndim == 0 || operand->has_shape_of(first), "an operand has the wrong shape");
    }
    for (int dim = first.ndim; dim-- > 0;) {
      if (first.shape[dim] == 1) continue;
      int at = axis_count++;
      for (; at > 0 && axes[at - 1].strides[0] > first.strides[dim]; --at) axes[at] = axes[at - 1];
      axes[at].size = first.shape[dim];
      for (std::size_t i = 0; i < kOperands; ++i) {
        axes[at].strides[i] = operands[i]->ndim ? operands[i]->strides[dim] : 0;
      }
    }
    merge_axes();
    while (axis_count < 2) axes[axis_count++] = {1, {}};
    // A very short innermost axis would leave most lanes empty.
    if (axes[0].size < 8 && axes[1].size > 8) std::swap(axes[0], axes[1]);
    for (std::size_t i = 0; i < kOperands; ++i) {
      matrices[i] = operands[i]->matrix({axes[1].size, axes[1].strides[i]},
                                        {axes[0].size, axes[0].strides[i]});
    }
  }

 private:
  void merge_axes() {
    int last = 0;
    for (int next = 1; next < axis_count; ++next) {
      bool merges = true;
      for (std::size_t i = 0; i < kOperands; ++i) {
        merges &= axes[last].strides[i] * axes[last].size == axes[next].strides[i];
      }
      if (merges) {
        axes[last].size *= axes[next].size;
      } else {
        axes[++last] = axes[next];
      }
    }
    axis_count = std::min(axis_count, last + 1);
  }
};

// Cuts a layout into numbered blocks of about `elements` elements, at most `widest` across.
template <std::size_t kOperands>
struct MapGrid {
  const MapLayout<kOperands>& layout;
  Index rows, cols, height, width, down, across, count;

  // With `joins_remainder`, a row's last block is widened instead of being followed by a narrow
  // one.
  MapGrid(const MapLayout<kOperands>& layout, Index widest, Index elements, bool joins_remainder)
      : layout(layout),
        rows(layout.matrices[0].rows),
        cols(layout.matrices[0].cols),
        height(std::min(rows, elements / padded(std::min(cols, widest)))),
        width(std::min(cols, widest)),
        down(ceil_div(rows, height)),
        across(joins_remainder ? cols / width : ceil_div(cols, width)),
        count(across * down) {
    for (int axis = 2; axis < layout.axis_count; ++axis) count *= layout.axes[axis].size;
  }

  Index grain() const { return ceil_div(kMapGrain, height * width); }

  // One block of each operand.
  std::array<Matrix, kOperands> blocks(Index number) const {
    const Index col = number % across * width, row = number / across % down * height;
    const Index block_cols = number % across == across - 1 ? cols - col : width;
    std::array<Matrix, kOperands> parts;
    for (std::size_t i = 0; i < kOperands; ++i) {
      parts[i] = layout.matrices[i].block(row, col, std::min(height, rows - row), block_cols);
    }
    Index plane = number / across / down;
    for (int outer = 2; outer < layout.axis_count; ++outer) {
      const auto& axis = layout.axes[outer];
      for (std::size_t i = 0; i < kOperands; ++i) {
        parts[i] = parts[i].shifted(plane % axis.size * axis.strides[i]);
      }
      plane /= axis.size;
    }
    return parts;
  }
};

// Blocks that fit a tile.
template <std::size_t kOperands>
MapGrid<kOperands> tile_grid(const MapLayout<kOperands>& layout) {
  constexpr Index kElements = kTileSize / 2;
  // A column-major operand is read in squares, so that each of its cache lines is used in full.
  for (const Matrix& m : layout.matrices) {
    if (m.rows == 1 || m.row_stride == 0 || m.row_stride >= m.col_stride) continue;
    return {layout, std::max<Index>(64, kElements / m.rows & -64), kElements, false};
  }
  return {layout, kElements, kElements, false};
}

// The inner loops take their function with its type erased, so that everything around them is
// compiled once for all functions. The outputs come first among their operands.
using TileLoop = void (*)(const void* function, const Tile* operands, Index rows, Index cols,
                          Index block);
using RowLoop = void (*)(const void* function, const Matrix* operands);

template <std::size_t kOutputs, std::size_t kOperands>
TORCHNN_NOINLINE void for_each_tile(const MapGrid<kOperands>& grid, const void* function,
                                    TileLoop over_tiles) {
  parallel_for(grid.count, grid.grain(), [&](Index begin, Index end) {
    Scratch scratch[kOperands];
    Tile tiles[kOperands];
    // One number repeated, as the gradient of a mean is, needs its tile filled only once.
    const auto is_constant = [&](std::size_t i) {
      const Matrix& m = grid.layout.matrices[i];
      return kOutputs > 0 && grid.layout.axis_count == 2 && !m.row_stride && !m.col_stride;
    };
    for (std::size_t i = kOutputs; i < kOperands; ++i) {
      tiles[i] = {scratch[i], 0};
      if (is_constant(i)) gather(grid.layout.matrices[i].block(0, 0, 1, grid.width), tiles[i]);
    }
    for (Index number = begin; number < end; ++number) {
      const auto parts = grid.blocks(number);
      for (std::size_t i = 0; i != kOutputs; ++i) tiles[i] = tile_for(parts[i], scratch[i]);
      for (std::size_t i = kOutputs; i < kOperands; ++i) {
        if (!is_constant(i)) tiles[i] = read(parts[i], scratch[i]);
      }
      over_tiles(function, tiles, parts[0].rows, parts[0].cols, number);
      for (std::size_t i = 0; i != kOutputs; ++i) write(tiles[i], parts[i]);
    }
  });
}

template <std::size_t kOutputs, std::size_t kOperands>
TORCHNN_NOINLINE void run_map(const Views<kOperands>& operands, const void* function,
                              RowLoop over_rows, TileLoop over_tiles) {
  const MapLayout<kOperands> layout(operands);
  const Matrix& first = layout.matrices[0];
  bool has_rows = first.cols >= kLanes;
  for (const Matrix& m : layout.matrices) has_rows &= m.col_stride == 1 && m.dtype == first.dtype;
  if (!has_rows) return for_each_tile<kOutputs>(tile_grid(layout), function, over_tiles);

  const MapGrid<kOperands> grid(layout, kMapGrain / 2, kMapGrain / 2, true);
  parallel_for(grid.count, grid.grain(), [&](Index begin, Index end) {
    for (Index number = begin; number < end; ++number)
      over_rows(function, grid.blocks(number).data());
  });
}

template <class Function, class OutputNumbers, class InputNumbers>
struct MapLoops;

template <class Function, std::size_t... kOutput, std::size_t... kInput>
struct MapLoops<Function, std::index_sequence<kOutput...>, std::index_sequence<kInput...>> {
  static constexpr std::size_t kOutputs = sizeof...(kOutput);
  using Results = std::array<Vec, kOutputs>;

  // Over tiles. Every operand can be made into one, whatever its dtype and strides.
  static void over_tiles(const void* erased, const Tile* given, Index rows, Index cols, Index) {
    const Function function = *static_cast<const Function*>(erased);
    const Tile out[] = {given[kOutput]...}, in[] = {given[kOutputs + kInput]...};
    for (Index r = 0; r < rows; ++r) {
      for (Index c = 0; c < cols; c += kLanes) {
        const Results results{function(load_streaming(in[kInput].at(r, c))...)};
        (store(out[kOutput].at(r, c), results[kOutput]), ...);
      }
    }
  }

  // Over contiguous rows of one dtype and at least one vector, without a copy.
  static void over_rows(const void* erased, const Matrix* given) {
    with_storage(given[0].dtype, [&](auto zero) {
      over_rows_of<decltype(zero)>(*static_cast<const Function*>(erased), given);
    });
  }

  template <class T>
  static void over_rows_of(const Function function, const Matrix* given) {
    const Matrix parts[] = {given[kOutput]..., given[kOutputs + kInput]...};
    const Index last = parts[0].cols - kLanes;
    const bool is_ragged = last % kLanes != 0;
    for (Index row = 0; row < parts[0].rows; ++row) {
      T* const out[] = {parts[kOutput].template at<T>(row, 0)...};
      const T* const in[] = {parts[kOutputs + kInput].template at<T>(row, 0)...};
      // A ragged row's last vector overlaps the one before it. It is computed before anything is
      // stored, in case an output is also an input.
      Results tail{};
      if (is_ragged) tail = Results{function(load(in[kInput] + last)...)};
      TORCHNN_PRAGMA(GCC unroll 2)
      for (Index col = 0; col <= last; col += kLanes) {
        const Results results{function(load_streaming(in[kInput] + col)...)};
        (store_streaming(out[kOutput] + col, results[kOutput]), ...);
      }
      if (is_ragged) (store(out[kOutput] + last, tail[kOutput]), ...);
    }
  }

  static void run(const Function& function, const Views<kOutputs>& outputs,
                  const Views<sizeof...(kInput)>& inputs) {
    run_map<kOutputs>(std::array{outputs[kOutput]..., inputs[kInput]...}, &function, over_rows,
                      over_tiles);
  }
};

template <class... Outputs>
Views<sizeof...(Outputs)> outputs(const Outputs&... views) {
  return {&views...};
}

template <class Function, std::size_t kOutputs, class... Inputs>
void map(const Function& function, const Views<kOutputs>& outputs, const Inputs&... inputs) {
  MapLoops<Function, std::make_index_sequence<kOutputs>, std::index_sequence_for<Inputs...>>::run(
      function, outputs, {&inputs...});
}

// The result as a new tensor, laid out like the last input.
template <class Function, class... Inputs>
Tensor mapped(const Function& function, const Inputs&... inputs) {
  Tensor result = std::array<const Tensor*, sizeof...(Inputs)>{&inputs...}.back()->empty_like();
  map(function, outputs(result), inputs...);
  return result;
}

template <class Function, class InputNumbers>
struct SumLoop;

template <class Function, std::size_t... kInput>
struct SumLoop<Function, std::index_sequence<kInput...>> {
  Function function;
  double* sums;  // one for each block

  static void over_tiles(const void* erased, const Tile* given, Index rows, Index cols,
                         Index number) {
    const SumLoop loop = *static_cast<const SumLoop*>(erased);
    const Tile in[] = {given[kInput]...};
    const auto term = [&](Index r, Index c) {
      return loop.function(load_streaming(in[kInput].at(r, c))...);
    };
    // Runs of kRun vectors are added plainly: first along the rows, then down the columns left
    // over.
    constexpr Index kRun = 16;
    const Index whole = cols & -(kRun * kLanes);
    CompensatedSum<Vec> sum;
    for (Index r = 0; whole && r < rows; ++r) {
      for (Index c = 0; c < whole; c += kRun * kLanes) {
        Vec partial[4] = {};
        TORCHNN_UNROLL
        for (Index i = 0; i < kRun; ++i) partial[i % 4] += term(r, c + i * kLanes);
        sum.add((partial[0] + partial[1]) + (partial[2] + partial[3]));
      }
    }
    for (Index c = whole; c < cols; c += kLanes) {
      for (Index r = 0; r < rows;) {
        Vec run{};
        for (const Index stop = std::min(r + kRun, rows); r < stop; ++r) run += term(r, c);
        sum.add(run);
      }
    }
    loop.sums[number] = sum_lanes(sum.total)[0];
  }
};

// The sum of the function over all elements. Tiles are padded with zeros, so the function must be
// zero there. Blocks are added in order, so the total does not depend on the number of threads.
template <class Function, class... Inputs>
double map_sum(const Function& function, const Inputs&... inputs) {
  const MapLayout<sizeof...(Inputs)> layout({&inputs...});
  const auto grid = tile_grid(layout);
  std::vector<double> sums(grid.count);
  const SumLoop<Function, std::index_sequence_for<Inputs...>> loop{function, sums.data()};
  for_each_tile<0>(grid, &loop, loop.over_tiles);
  CompensatedSum<double> sum;
  for (const double part : sums) sum.add(part);
  return sum.total;
}

// A new 0-d tensor.
inline Tensor scalar_tensor(double value, Dtype dtype) {
  Tensor result = Tensor::empty(dtype, {});
  write_scalar(value, result.matrix());
  return result;
}

TORCHNN_END_KERNELS
