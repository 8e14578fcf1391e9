// How a product is shared between threads.
//
// The output is cut into a grid of cells. No element's sum crosses a cell, so the grid can follow
// the number of threads without changing a bit. A small output has too few cells for a large
// machine, so its depth is also cut into slices. Those do change the sums, and follow the shape
// alone.
#pragma once

#include <algorithm>
#include <limits>

#include "panel.h"

TORCHNN_BEGIN_KERNELS

// In multiply-adds, with an allowance for the loads and stores.
inline double work_of(const Product& product) {
  return double(product.out.rows + 4) * padded(product.out.cols) * (product.left.cols + 8);
}

// A power of two, which most machines' threads share evenly.
inline Index count_slices(const Product& product) {
  // Slices are added until there are about kEnoughCells cells of a size that multiplies well.
  constexpr Index kEnoughCells = 128, kCellRows = 2 * kPanelRows, kCellCols = 64;
  // Beside this much depth, storing a slice's result and adding it up costs next to nothing.
  constexpr Index kLeastDepth = 1024;
  const Index cells = ceil_div(product.out.rows, kCellRows) * ceil_div(product.out.cols, kCellCols);
  Index slices = 1;
  while (2 * slices * kLeastDepth <= product.left.cols && 2 * slices * cells <= kEnoughCells &&
         2 * slices * kProductGrain <= work_of(product)) {
    slices *= 2;
  }
  return slices;
}

// Of the grids with at most `most` cells, the one whose largest cell costs least. `cost` takes a
// cell's rows and columns, which are multiples of the units except at the edges.
class Grid {
 public:
  template <class Cost>
  Grid(const Matrix& out, Index row_unit, Index col_unit, Index most, const Cost& cost)
      : rows_{out.rows, row_unit, 1}, cols_{out.cols, col_unit, 1} {
    double least = std::numeric_limits<double>::infinity();
    for (Axis rows = rows_, cols = cols_; rows.parts <= std::min(most, rows.units());
         ++rows.parts) {
      cols.parts = std::min(most / rows.parts, cols.units());
      if (const double time = cost(rows.longest(), cols.longest()); time < least) {
        least = time, rows_ = rows, cols_ = cols;
      }
    }
  }

  Index size() const { return rows_.parts * cols_.parts; }

  Cell operator[](Index number) const {
    const Index down = number / cols_.parts, across = number % cols_.parts;
    const Index row = rows_.start(down), col = cols_.start(across);
    return {row, col, rows_.start(down + 1) - row, cols_.start(across + 1) - col};
  }

 private:
  struct Axis {
    Index length, unit, parts;

    Index units() const { return ceil_div(length, unit); }
    Index longest() const { return std::min(length, ceil_div(units(), parts) * unit); }
    Index start(Index part) const { return std::min(length, part * units() / parts * unit); }
  };

  Axis rows_, cols_;
};

TORCHNN_END_KERNELS
