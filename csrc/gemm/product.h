// What a matrix product computes, how it is cut into blocks, and the memory that it works in.
#pragma once

#include <memory>

#include "../loops/activation.h"
#include "../simd/sum.h"
#include "../simd/tile.h"

TORCHNN_BEGIN_KERNELS

// out = activation(left right + addend), or with a gate, the activation's backward of left right.
// The operands may have any float dtypes and strides. Only the first three are required.
struct Product {
  Matrix out, left, right;
  Matrix addend{};  // may be `out`
  Activation activation{};
  Matrix gate{};
  Matrix pre_activation{};  // a further output: the activation's input
  Matrix left_row_sums{};   // a further output, 1 x rows

  Product transposed() const {
    return {out.transposed(), right.transposed(), left.transposed(),          addend.transposed(),
            activation,       gate.transposed(),  pre_activation.transposed()};
  }

  // Whether it only sums the rows of `right`. Torch's sums are more accurate than its products, so
  // to match them such a product adds at most kSumRun terms in a row.
  bool is_plain_sum() const { return left.rows == 1 && left.col_stride == 0; }
};

// A rectangle of the output.
struct Cell {
  Index row, col, rows, cols;

  Matrix of(const Matrix& matrix) const { return matrix.block(row, col, rows, cols); }
};

// Whether this variant can multiply bfloat16 in pairs; see pairs.h.
constexpr bool kMayPair = TORCHNN_VECTOR_BYTES == 64 && !kIsDouble;

constexpr Index kSumRun = 32;
constexpr Index kBlockDepth = 256;
constexpr Index kBlockCols = 1024 / sizeof(Real);  // a packed block is 256 KB
constexpr Index kBlockRows = 1056;                 // rows that share one packed block
constexpr Index kStripRows = 48;                   // rows of `left` that are copied at a time
// A shallow product is bound by its stores, which go faster in long runs: its blocks are wider.
constexpr Index kWidening = 4;
// `left` is copied if its columns are farther apart than this, as they would evict each other.
constexpr Index kNearStride = 512 / sizeof(Real);
// Up to this many rows, packing `right` would take longer than multiplying by it.
constexpr Index kFewRows = 8;
// Below this many multiply-adds a second thread costs more than it saves.
constexpr Index kProductGrain = 1 << 18;

struct alignas(64) Workspace {
  Real panels[kBlockDepth * kBlockCols];
  Real strip[kStripRows * kBlockDepth * (1 + kMayPair)];
  Real operand[kStripRows * kBlockCols * kWidening];
  Real row_sums[kBlockRows + kLanes], row_sum_errors[kBlockRows + kLanes];
  Real sums[kBlockRows * kBlockCols], totals[kBlockRows * kBlockCols];

  // Pages that small products never touch take no memory.
  static Workspace& of_this_thread() {
    static thread_local std::unique_ptr<Workspace> workspace(new Workspace);
    return *workspace;
  }
};

// A cell's sums in the workspace, starting from the addend. A vector may be read past each row.
inline Tile start_sums(const Product& product, const Cell& cell, Workspace& space) {
  const Tile sums{space.sums, padded(cell.cols) + kLanes};
  if (product.addend) {
    gather(cell.of(product.addend), sums);
  } else {
    std::fill_n(sums.data, cell.rows * sums.pitch, 0);
  }
  return sums;
}

// Applies the activation to those sums, and stores them.
inline void finish_sums(const Product& product, const Cell& cell, Tile sums, Workspace& space) {
  if (product.pre_activation) scatter(sums, cell.of(product.pre_activation));
  if (product.activation) {
    const Tile gate = product.gate ? read(cell.of(product.gate), space.totals) : Tile{};
    product.activation.apply_to_tile(sums, gate, cell.rows, cell.cols);
  }
  scatter(sums, cell.of(product.out));
}

// A part size of at most `most`, in whole `unit`s, that cuts `total` into nearly equal parts.
constexpr Index even_part(Index total, Index most, Index unit) {
  return total <= most ? most : round_up(ceil_div(total, ceil_div(total, most)), unit);
}

// A product adds each step along the depth to `sums`. To keep a deep product's rounding error from
// growing with its depth, the sums are carried into compensated totals every few steps.
class DeepSums {
 public:
  DeepSums(Workspace& space, Index rows, Index cols, Index pitch)
      : sums_{space.sums, pitch}, totals_{space.totals, pitch}, rows_(rows), cols_(cols) {}

  void after_step() {
    if (++steps_ % kStepsPerCarry) return;
    for (Index r = 0; r < rows_; ++r) {
      for (Index c = 0; c < cols_; c += kLanes) {
        Vec total = steps_ > kStepsPerCarry ? load(totals_.at(r, c)) : Vec{};
        Vec recent = load(sums_.at(r, c));
        carry(total, recent);
        store(totals_.at(r, c), total), store(sums_.at(r, c), recent);
      }
    }
  }

  // Leaves everything so far in `sums`.
  void finish() const {
    for (Index r = 0; steps_ >= kStepsPerCarry && r < rows_; ++r) {
      for (Index c = 0; c < cols_; c += kLanes) {
        store(sums_.at(r, c), load(sums_.at(r, c)) + load(totals_.at(r, c)));
      }
    }
  }

 private:
  static constexpr Index kStepsPerCarry = 16;

  const Tile sums_, totals_;
  const Index rows_, cols_;
  Index steps_ = 0;
};

TORCHNN_END_KERNELS
