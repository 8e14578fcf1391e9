// What the norms share. Each computes y = f(n w + b), where n = (x - mean) * inverse_std and f is
// an activation, a dropout, both or neither.
#pragma once

#include <limits>
#include <optional>
#include <tuple>

#include "../simd/table.h"
#include "activation.h"
#include "dropout_mask.h"

TORCHNN_BEGIN_KERNELS

// The rows of `statistics`. A float near 1e4 is off by up to 5e-4, which would show in every n, so
// the mean is kept as a sum of two. RMSNorm has the first row only, and only BatchNorm the last.
enum Statistic { kInverseStd, kMean, kMeanRest, kVariance };

// A variance is a mean square about a guess, less the square of the guess's error. If that square
// is more than this many variances, too many digits have cancelled, and the sums are taken again.
constexpr Real kMostCancellation = 2;

// What a pass adds up, over all the matrices of a stack.
enum class Sums { none, of_columns, of_rows };

// A few whole rows, which stay in cache while a kernel passes over them.
struct Slab {
  Index group, row, rows, cols;
  Real* scratch[3];  // each has room for the slab
  Real* sums[2];     // the kernel adds its terms to these, at the column or the row

  Matrix of(const Stack& stack) const { return stack[group].block(row, 0, rows, cols); }
};

// As `read`, but ragged rows are read in place too, which saves a pass over memory that no
// arithmetic would hide. The lanes past a row's end may then hold anything.
TORCHNN_INLINE Tile read_ragged(const Matrix& block, Real* scratch) {
  const Index room = block.end - block.shifted((block.rows - 1) * block.row_stride).data;
  const bool is_inside = room >= padded(block.cols) * Index(sizeof(Real));
  return has_plain_rows(block) && is_inside ? rows_of(block) : read(block, scratch);
}

// A tile whose rows may end within a vector.
struct RaggedTile : Tile {
  Index cols;

  RaggedTile(Tile tile, Index row_length) : Tile(tile), cols(row_length) {}
  // For a block that is written in one pass, and then handed to `write`.
  RaggedTile(const Matrix& block, Real* scratch)
      : RaggedTile(has_plain_rows(block) ? RaggedTile(rows_of(block), block.cols)
                                         : whole({scratch, padded(block.cols)})) {}
  static RaggedTile whole(Tile tile) { return {tile, std::numeric_limits<Index>::max()}; }

  TORCHNN_INLINE void put(Index row, Index col, Vec v) const {
    col + kLanes <= cols ? store(at(row, col), v) : store_few(at(row, col), v, cols - col);
  }
};

TORCHNN_INLINE void add_to(Real* sum, Vec term) { store(sum, load(sum) + term); }

struct TwoVecs {
  Vec first, second;
};

// The sums over a row of the two terms that `terms(col)` gives.
template <class Terms>
TORCHNN_INLINE std::array<Real, 2> row_sums(Index cols, const Terms terms) {
  constexpr Index kRun = 32 * kLanes;
  const Index whole = cols & -kLanes;
  CompensatedSum<Vec> first, second;
  for (Index c = 0; c < whole;) {
    TwoVecs even{}, odd{};  // two of each, so that an addition need not wait for the last one
    const Index stop = std::min(whole, c + kRun);
    for (; c + kLanes < stop; c += 2 * kLanes) {
      const TwoVecs a = terms(c), b = terms(c + kLanes);
      even.first += a.first, even.second += a.second, odd.first += b.first, odd.second += b.second;
    }
    if (c < stop) {
      const TwoVecs a = terms(c);
      even.first += a.first, even.second += a.second, c += kLanes;
    }
    first.add(even.first + odd.first), second.add(even.second + odd.second);
  }
  if (whole < cols) {
    const TwoVecs a = terms(whole);
    const Ints present = first_lanes(cols - whole);
    first.total += present ? a.first : Vec{}, second.total += present ? a.second : Vec{};
  }
  return {sum_lanes(first.total)[0], sum_lanes(second.total)[0]};
}

inline void carry_row(Real* total, Real* recent, Index cols) {
  for (Index c = 0; c < cols; c += kLanes) {
    Vec sum = load(total + c), rest = load(recent + c);
    carry(sum, rest);
    store(total + c, sum), store(recent + c, rest);
  }
}

// Each band has sums of its own, which cost as much as a few rows. So there are many bands only
// where each still has many rows.
inline Index most_bands(Index rows) {
  constexpr Index kRowsInBand = 64;
  Index bands = 32;
  while (bands < 256 && rows >= 2 * bands * kRowsInBand) bands *= 2;
  return bands;
}

// Threads take bands of slabs. The bands depend on the shape alone and their sums are added in
// order, so the sums do not depend on the number of threads.
TORCHNN_NOINLINE inline Table run_slabs(const Stack& x, Sums sums, const void* function,
                                        void (*call)(const void*, const Slab&)) {
  constexpr Index kRun = 32;  // a run of terms is added plainly
  const Index rows = x.first.rows, cols = x.first.cols, width = padded(cols);
  const Index fitting = std::clamp<Index>(kTileSize / width, 1, kRun);
  // Columns that are contiguous in memory are transposed in squares.
  const Index height = std::min(rows, x.first.col_stride == 1 ? fitting : padded(fitting));
  const Index down = ceil_div(rows, height), slabs = down * x.count;
  Index band = ceil_div(kMapGrain, height * width);
  if (sums != Sums::none) {
    band = std::max({band, ceil_div(slabs, most_bands(rows * x.count)), kRun / 2 / height});
  }
  Index bands = ceil_div(slabs, band);
  if (bands > 2)
    bands = std::min(slabs, round_up(bands, 4));  // which two or four threads share evenly
  const Index summed = sums == Sums::none ? 0 : sums == Sums::of_rows ? rows : cols;

  Table totals(2 * bands, summed);
  const Index both = 2 * totals.pitch;
  parallel_for(bands, 1, [&](Index begin, Index end) {
    const Table scratch(3, height * width), recent(2, summed);
    Slab slab{0, 0, 0, cols, {scratch[0], scratch[1], scratch[2]}, {recent[0], recent[1]}};
    for (Index b = begin; b < end; ++b) {
      std::fill_n(totals[2 * b], both, 0), std::fill_n(recent[0], both, 0);
      const Index stop = (b + 1) * slabs / bands;
      for (Index i = b * slabs / bands, pending = 0; i < stop; ++i) {
        slab.group = i / down, slab.row = i % down * height;
        slab.rows = std::min(height, rows - slab.row);
        call(function, slab);
        pending += sums == Sums::of_rows ? slab.row == 0 : height;
        if (pending + (sums == Sums::of_rows ? 1 : height) <= kRun && i + 1 < stop) continue;
        carry_row(totals[2 * b], recent[0], both), pending = 0;
      }
    }
  });
  if (bands == 1 || !summed) return totals;
  parallel_for(both / kLanes, ceil_div(4 * kMapGrain, bands * kLanes), [&](Index begin, Index end) {
    const Index first = begin * kLanes, last = end * kLanes;
    for (Index b = 1; b < bands; ++b) {
      carry_row(totals[0] + first, totals[2 * b] + first, last - first);
      for (Index c = first; b + 1 < bands && c < last; c += kLanes) {
        add_to(totals[2 * b + 2] + c, load(totals[2 * b] + c));
      }
    }
  });
  return totals;
}

// Calls function(slab) for all of x. The result's first two rows hold the sums.
template <class Function>
Table for_each_slab(const Stack& x, Sums sums, const Function& function) {
  return run_slabs(x, sums, &function, [](const void* erased, const Slab& slab) {
    (*static_cast<const Function*>(erased))(slab);
  });
}

// The key and the probability of a dropout that follows the activation.
using FusedDropout = std::optional<std::tuple<Tensor, double>>;

// What a norm applies to its result while that is in cache.
struct NormTail {
  Activation activation;
  std::optional<DropoutMask> dropout;

  NormTail(std::string_view activation_name, const FusedDropout& given)
      : activation(activation_named(activation_name)) {
    if (given) dropout.emplace(std::get<0>(*given), std::get<1>(*given));
  }
  // The mask goes by the index in x, which a slab knows only if its rows are x's.
  bool suits(const View& x, bool has_rows_of_x) const {
    return !dropout || (has_rows_of_x && x.numel() < Index(1) << 32);
  }
};

// Forward on one slab. `affine(x, z)` writes z = n w + b.
template <class Affine>
void write_output(const Slab& slab, Tile x, const Stack& y, const NormTail& tail,
                  const Affine& affine) {
  const RaggedTile z = tail.activation || tail.dropout
                           ? RaggedTile::whole(tile_for(slab.of(y), slab.scratch[1]))
                           : RaggedTile(slab.of(y), slab.scratch[1]);
  affine(x, z);
  if (tail.activation) tail.activation.apply_to_tile(z, {}, slab.rows, slab.cols);
  if (tail.dropout) tail.dropout->apply_to_tile(z, slab.row, slab.rows, slab.cols);
  write(z, slab.of(y));
}

// The gradient of z from that of y. It is `grad`'s own memory or scratch[1]. An activation's gate
// is computed again from x, in scratch[2].
template <class Affine>
Tile read_gradient(const Slab& slab, Tile x, const Stack& grad, const NormTail& tail,
                   const Affine& affine) {
  const Activation& activation = tail.activation;
  if (!activation && !tail.dropout) return read_ragged(slab.of(grad), slab.scratch[1]);
  const Tile g{slab.scratch[1], padded(slab.cols)}, gate{slab.scratch[2], padded(slab.cols)};
  gather(slab.of(grad), g);
  if (tail.dropout) tail.dropout->apply_to_tile(g, slab.row, slab.rows, slab.cols);
  if (!activation) return g;
  affine(x, RaggedTile::whole(gate));
  if (!activation.backward_reads_input()) {
    activation.apply_to_tile(gate, {}, slab.rows, slab.cols);
  }
  activation.apply_to_tile(g, gate, slab.rows, slab.cols);
  return g;
}

// Empty if the dropout cannot be fused.
using NormResults = std::optional<std::array<Tensor, 2>>;
using NormGradients = std::optional<std::array<Tensor, 3>>;

// The gradients of x, w and b. Those of w and b are the two sums.
inline NormGradients norm_gradients(Tensor grad_x, const Table& sums, Index cols,
                                    const View& weight, const std::vector<bool>& needs) {
  std::array<Tensor, 3> grads{std::move(grad_x)};
  for (int i = 1; i < 3; ++i) {
    if (!needs[i]) continue;
    grads[i] = Tensor::empty(weight ? weight.dtype : kRealDtype, {cols});
    scatter({sums[i - 1], 0}, grads[i].matrix());
  }
  return grads;
}

TORCHNN_END_KERNELS
