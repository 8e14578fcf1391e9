// The inner loops of the matrix product: a few rows of `left` times one panel of `right`.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "pairs.h"

TORCHNN_BEGIN_KERNELS

// A panel's sums take 12 of 16 vector registers, or 24 of 32.
constexpr Index kPanelRows = 6;
#if TORCHNN_VECTOR_BYTES == 64 || defined(__aarch64__)
constexpr Index kPanelVectors = 4;
#else
constexpr Index kPanelVectors = 2;
#endif
constexpr Index kPanelCols = kPanelVectors * kLanes;
constexpr Index kRowVectors = 8;  // for a single row

// Applied to a panel's sums in registers: out = gate > 0 ? max(sums + addend, 0) : 0, each part
// optional.
struct Epilogue {
  Tile out, addend, gate;
  bool rectifies;
  Matrix narrow_out{};  // rows of bfloat16 that products of pairs write instead of `out`
};

// The factors of a panel's sums.
struct Factors {
  const Real* left;
  Index row_stride, depth_stride;
  Tile panel;
  Index depth;
};

// Computes kRows rows by kVectors vectors, at (top, col) of the epilogue's tiles.
template <Index kRows, Index kVectors, bool kPaired = false>
void multiply_panel(const Factors& factors, const Epilogue& epilogue, Index top, Index col) {
  // Prefetch for the epilogue, so that its memory arrives while the sums are computed.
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
      for (Index v = 0; v < kVectors; ++v) add_product<kPaired>(sum[row][v], x, column[v]);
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
    each(epilogue.gate, [&](Vec& s, Real* y) { s = rectify_backward(s, load(y)); });
  if (epilogue.rectifies) each(epilogue.out, [&](Vec& s, Real*) { s = rectify(s); });
  if (!kPaired || !epilogue.narrow_out)
    return each(epilogue.out, [&](Vec& s, Real* out) { store(out, s); });
  Bfloat16* const corner = epilogue.narrow_out.at<Bfloat16>(top, col);
  const Index pitch = epilogue.narrow_out.row_stride, cols = epilogue.narrow_out.cols - col;
  TORCHNN_UNROLL
  for (Index row = 0; row < kRows; ++row) {
    TORCHNN_UNROLL
    for (Index v = 0; v < kVectors; v += 2) {
      store_narrow(corner + row * pitch + v * kLanes, sum[row][v],
                   sum[row][std::min(v + 1, kVectors - 1)], cols - v * kLanes);
    }
  }
}

template <bool kPaired, std::size_t... kShape>
constexpr auto panel_kernels(std::index_sequence<kShape...>) {
  return std::array{
      &multiply_panel<kShape / kPanelVectors + 1, kShape % kPanelVectors + 1, kPaired>...};
}
using PanelShapes = std::make_index_sequence<kPanelRows * kPanelVectors>;
// For plain factors, and for pairs.
constexpr std::array kPanelKernels{panel_kernels<false>(PanelShapes{}),
                                   panel_kernels<kMayPair>(PanelShapes{})};

// The kernel for the next panel, when so many rows and columns are left.
TORCHNN_INLINE auto panel_kernel(bool is_paired, Index rows, Index cols) {
  const Index vectors = (std::min(kPanelCols, cols) - 1) / kLanes;
  return kPanelKernels[is_paired][(std::min(kPanelRows, rows) - 1) * kPanelVectors + vectors];
}

// A product of very little depth, such as one sample's weight gradient or a layer with two inputs.
// There are hardly any sums to hold, and the stores go fastest a whole row at a time.
template <Index kDepth>
void multiply_shallow(const Factors factors, const Epilogue epilogue, Index rows, Index cols) {
  const auto each_vector = [&](auto finish) __attribute__((always_inline)) {
    for (Index row = 0; row < rows; ++row) {
      Vec x[kDepth];
      TORCHNN_UNROLL
      for (Index k = 0; k < kDepth; ++k) {
        x[k] = splat(unaligned(factors.left + row * factors.row_stride + k * factors.depth_stride));
      }
      const Real* panel = factors.panel.data;
      for (Index first = 0; first < cols; first += kPanelCols, panel += kDepth * kPanelCols) {
        TORCHNN_UNROLL
        for (Index col = 0; col < kPanelCols; col += kLanes) {
          if (col && first + col >= cols) break;
          Vec sum = x[0] * load(panel + col);
          TORCHNN_UNROLL
          for (Index k = 1; k < kDepth; ++k) sum += x[k] * load(panel + k * kPanelCols + col);
          store(epilogue.out.at(row, first + col), finish(sum, row, first + col));
        }
      }
    }
  };
  const auto added = [&](Vec sum, Index r, Index c) {
    return sum + load(epilogue.addend.at(r, c));
  };
  if (epilogue.gate.data) {
    each_vector(
        [&](Vec s, Index r, Index c) { return rectify_backward(s, load(epilogue.gate.at(r, c))); });
  } else if (epilogue.rectifies) {
    each_vector([&](Vec s, Index r, Index c) { return rectify(added(s, r, c)); });
  } else if (epilogue.addend.data) {
    each_vector(added);
  } else {
    each_vector([&](Vec s, Index, Index) { return s; });
  }
}

constexpr std::array kShallowKernels{multiply_shallow<1>, multiply_shallow<2>, multiply_shallow<3>};

// A rectifier must come with an addend, and a gate without one, as they do in a Dense layer.
inline bool suits_shallow(Index depth, const Epilogue& epilogue) {
  if (depth > Index(kShallowKernels.size())) return false;
  return epilogue.addend.data ? !epilogue.gate.data : !epilogue.rectifies;
}

// Lays a block out as panels, each kPanelCols wide and contiguous.
inline void pack(const Matrix block, Real* panels) {
  Index done = 0;
  if (block.col_stride == 1) {
    done = block.cols / kPanelCols * kPanelCols;
    with_storage(block.dtype, [&](auto element) {
      // A few rows at a time. Panels lie a power of two apart, so writing one row of each would
      // keep hitting the same cache set.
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

// The same, with two rows to each row of a panel.
inline void pack_pairs(const Matrix block, Real* panels) {
  const Index depth = ceil_div(block.rows, 2);
  // Contiguous rows are read from end to end, a few at a time.
  const Index step = block.col_stride == 1 ? kLanes : block.rows;
  for (Index top = 0; top < block.rows; top += step) {
    for (Index col = 0; col < block.cols; col += kPanelCols) {
      gather_pairs(block.block(top, col, std::min(step, block.rows - top),
                               std::min(kPanelCols, block.cols - col)),
                   {panels + col * depth + top / 2 * kPanelCols, kPanelCols});
    }
  }
}

TORCHNN_END_KERNELS
