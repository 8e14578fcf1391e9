// Small products on one thread, whose right factor is packed once for several of them, and of which
// each strip of rows may skip a part. Attention skips its masked scores this way.
#pragma once

#include "multiply.h"

TORCHNN_BEGIN_KERNELS

struct Interval {
  Index first = 0, last = 0;

  Index size() const { return last - first; }
  bool holds(Index i) const { return first <= i && i < last; }
  bool meets(Interval other) const {
    return std::max(first, other.first) < std::min(last, other.last);
  }
};

// The right factor of several products, and the panels that it has been packed into, if any.
struct RightFactor {
  Matrix matrix;
  Real* panels;
};

// What a strip of kPanelRows rows takes of a product. The columns start at a whole panel.
struct StripPart {
  Interval cols, depth;
};

// out = left right, or out += left right. Each strip may skip what lies outside `part_at(top)`.
template <class PartAt>
void multiply_parts(const Tile out, bool adds, const Matrix& left, const RightFactor& right,
                    const PartAt& part_at) {
  if (!right.panels) {
    const Matrix whole = matrix_in(out, left.rows, right.matrix.cols);
    return multiply({whole, left, right.matrix, adds ? whole : Matrix{}});
  }
  const Epilogue epilogue{out, adds ? out : Tile{}, {}, false};
  for (Index top = 0; top < left.rows; top += kPanelRows) {
    const auto [cols, depth] = part_at(top);
    if (depth.size() <= 0) continue;
    Factors factors{
        left.at<Real>(top, depth.first), left.row_stride, left.col_stride, {}, depth.size()};
    for (Index col = cols.first; col < cols.last; col += kPanelCols) {
      factors.panel = {right.panels + col * left.cols + depth.first * kPanelCols, kPanelCols};
      panel_kernel(false, left.rows - top, cols.last - col)(factors, epilogue, top, col);
    }
  }
}

TORCHNN_END_KERNELS
