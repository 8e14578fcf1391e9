// Kernels compute on tiles: rows of whole vectors of Real, small enough to stay in cache. Moving a
// block of a tensor to or from a tile takes care of its dtype and strides.
#pragma once

#include <algorithm>
#include <cstring>

#include "storage.h"

TORCHNN_BEGIN_KERNELS

struct Tile {
  Real* data;
  Index pitch;  // from one row to the next

  TORCHNN_INLINE Real* at(Index row, Index col) const { return data + row * pitch + col; }
};

// 16 KB, so that two of them fit the first-level cache.
constexpr Index kTileSize = 16384 / sizeof(Real);

struct alignas(64) Scratch {
  Real data[kTileSize];

  TORCHNN_INLINE operator Real*() { return data; }
};

// A contiguous matrix in a kernel's own memory.
inline Matrix matrix_of(Real* data, Index rows, Index cols) {
  char* bytes = reinterpret_cast<char*>(data);
  return {bytes, bytes + rows * cols * sizeof(Real), rows, cols, cols, 1, kRealDtype};
}

TORCHNN_INLINE Matrix matrix_in(const Tile tile, Index rows, Index cols) {
  return matrix_of(tile.data, rows, tile.pitch).block(0, 0, rows, cols);
}

// A 0-d view of a number.
inline View view_of(Real& number) {
  char* const bytes = reinterpret_cast<char*>(&number);
  return {bytes, bytes + sizeof number, kRealDtype};
}

template <class T>
void gather_rows(const Matrix from, const Tile to) {
  const Index whole = from.cols & -kLanes, rest = from.cols - whole;
  const Ints present = first_lanes(rest);
  for (Index row = 0; row < from.rows; ++row) {
    const T* source = from.at<T>(row, 0);
    Real* line = to.at(row, 0);
    for (Index col = 0; col < whole; col += kLanes) store(line + col, load_streaming(source + col));
    if (rest) store(line + whole, present ? load_few(source + whole, rest, from.end) : Vec{});
  }
}

template <class T>
void gather_columns(const Matrix from, const Tile to) {
  for (Index col = 0; col < from.cols; col += kLanes) {
    const Index cols = from.cols - col;
    for (Index row = 0; row < from.rows; row += kLanes) {
      const Index rows = from.rows - row;
      const T* source = from.at<T>(row, col);
      Vec square[kLanes];
      if (cols >= kLanes && from.end - reinterpret_cast<const char*>(source) >=
                                Index(((kLanes - 1) * from.col_stride + kLanes) * sizeof(T))) {
        TORCHNN_UNROLL
        for (Index i = 0; i < kLanes; ++i) square[i] = load(source + i * from.col_stride);
      } else {
        TORCHNN_UNROLL
        for (Index i = 0; i < kLanes; ++i) {
          square[i] = i < cols ? load_few(source + i * from.col_stride, rows, from.end) : Vec{};
        }
      }
      transpose(square);
      TORCHNN_UNROLL
      for (Index i = 0; i < kLanes; ++i) {
        if (i < rows) store(to.at(row + i, col), square[i]);
      }
    }
  }
}

template <class T>
void gather_elements(const Matrix from, const Tile to) {
  const Index whole = from.cols & -kLanes, rest = from.cols - whole, stride = from.col_stride;
  const Ints present = first_lanes(rest);
  for (Index row = 0; row < from.rows; ++row) {
    const T* source = from.at<T>(row, 0);
    Real* line = to.at(row, 0);
    Index col = 0;
    if (stride == 0) {
      for (const Vec same = load_apart(source, 0); col < whole; col += kLanes)
        store(line + col, same);
    }
    // Stride 2 takes two loads and a shuffle, except for the last vector, which would overrun.
    for (; stride == 2 && col + kLanes < from.cols; col += kLanes) {
      const Vec a = load(source + 2 * col), b = load(source + 2 * col + kLanes);
      store(line + col, shuffle<EveryOther<0>>(a, b, Lanes{}));
    }
    for (; col < whole; col += kLanes) store(line + col, load_apart(source + col * stride, stride));
    if (!rest) continue;
    store(line + whole, present ? load_apart(source + whole * stride, stride, rest) : Vec{});
  }
}

// Copies a block into a tile, filling each row up to a whole vector with zeros.
TORCHNN_NOINLINE inline void gather(const Matrix& from, const Tile to) {
  with_storage(from.dtype, [&](auto element) {
    using T = decltype(element);
    if (from.col_stride == 1 || from.cols == 1) return gather_rows<T>(from, to);
    if (from.row_stride == 1 && from.rows > 1 && from.col_stride)
      return gather_columns<T>(from, to);
    gather_elements<T>(from, to);
  });
}

template <class T>
void scatter_rows(const Tile from, const Matrix to) {
  const Index whole = to.cols & -kLanes, rest = to.cols - whole;
  for (Index row = 0; row < to.rows; ++row) {
    const Real* line = from.at(row, 0);
    T* target = to.at<T>(row, 0);
    for (Index col = 0; col < whole; col += kLanes) store(target + col, load(line + col));
    if (rest) store_few(target + whole, load(line + whole), rest);
  }
}

template <class T>
void scatter_columns(const Tile from, const Matrix to) {
  // If the columns are adjacent in memory, a partial vector may be stored whole. Its extra lanes
  // spill into the next `spill` columns, which are written later because the loop runs bottom up.
  const Index spill = to.col_stride == to.rows ? ceil_div(kLanes, to.rows) : to.cols;
  for (Index col = 0; col < to.cols; col += kLanes) {
    const Index cols = to.cols - col;
    for (Index row = (to.rows - 1) & -kLanes; row >= 0; row -= kLanes) {
      const Index rows = to.rows - row;
      Vec square[kLanes];
      TORCHNN_UNROLL
      for (Index i = 0; i < kLanes; ++i)
        square[i] = load(from.at(row + std::min(i, rows - 1), col));
      transpose(square);
      T* target = to.at<T>(row, col);
      if (cols >= kLanes + (rows < kLanes ? spill : 0)) {
        TORCHNN_UNROLL
        for (Index i = 0; i < kLanes; ++i) store(target + i * to.col_stride, square[i]);
        continue;
      }
      TORCHNN_UNROLL
      for (Index i = 0; i < kLanes; ++i) {
        if (i >= cols) break;
        if (rows >= kLanes) {
          store(target + i * to.col_stride, square[i]);
        } else {
          store_few(target + i * to.col_stride, square[i], rows);
        }
      }
    }
  }
}

template <class T>
void scatter_elements(const Tile from, const Matrix to) {
  const Index whole = to.cols & -kLanes, stride = to.col_stride;
  for (Index row = 0; row < to.rows; ++row) {
    const Real* line = from.at(row, 0);
    T* target = to.at<T>(row, 0);
    for (Index col = 0; col < whole; col += kLanes) {
      store_apart(target + col * stride, stride, load(line + col));
    }
    if (whole == to.cols) continue;
    store_apart(target + whole * stride, stride, load(line + whole), to.cols - whole);
  }
}

// Copies a tile into a block.
TORCHNN_NOINLINE inline void scatter(const Tile from, const Matrix& to) {
  with_storage(to.dtype, [&](auto element) {
    using T = decltype(element);
    if (to.col_stride == 1 || to.cols == 1) return scatter_rows<T>(from, to);
    if (to.row_stride == 1 && to.rows > 1) return scatter_columns<T>(from, to);
    scatter_elements<T>(from, to);
  });
}

TORCHNN_INLINE bool has_plain_rows(const Matrix& block) {
  return block.dtype == kRealDtype && block.col_stride == 1;
}
TORCHNN_INLINE Tile rows_of(const Matrix& block) {
  return {block.at<Real>(0, 0), block.row_stride};
}

// A tile for a block: the block's own memory if that is laid out as a tile, else `scratch`.
TORCHNN_INLINE Tile tile_for(const Matrix& block, Real* scratch) {
  const bool is_tile = has_plain_rows(block) && block.cols % kLanes == 0;
  return is_tile ? rows_of(block) : Tile{scratch, padded(block.cols)};
}

TORCHNN_INLINE Tile read(const Matrix& block, Real* scratch) {
  const Tile tile = tile_for(block, scratch);
  if (tile.data == scratch) gather(block, tile);
  return tile;
}

TORCHNN_INLINE void write(const Tile tile, const Matrix& block) {
  if (tile.data != block.at<Real>(0, 0)) scatter(tile, block);
}

// Copies a block of at most a tile's size to one of the same dtype.
TORCHNN_NOINLINE inline void copy_block(Matrix from, Matrix to, Real* scratch) {
  if (from.col_stride != 1 && from.row_stride == 1) from = from.transposed(), to = to.transposed();
  if (from.col_stride != 1 || to.col_stride != 1) {
    for (Index row = 0; row < from.rows; ++row) {
      gather(from.block(row, 0, 1, from.cols), {scratch, 0});
      scatter({scratch, 0}, to.block(row, 0, 1, to.cols));
    }
    return;
  }
  const bool is_dense = from.row_stride == from.cols && to.row_stride == from.cols;
  const Index bytes = (is_dense ? from.rows : 1) * from.cols * itemsize(from.dtype);
  for (Index row = 0; row < (is_dense ? 1 : from.rows); ++row) {
    std::memcpy(to.shifted(row * to.row_stride).data, from.shifted(row * from.row_stride).data,
                bytes);
  }
}

// One number, from and to a 1 x 1 block.
inline Real read_scalar(const Matrix& from) {
  Real lanes[kLanes];
  gather(from.block(0, 0, 1, 1), {lanes, kLanes});
  return lanes[0];
}

inline void write_scalar(double value, const Matrix& to) {
  Real lanes[kLanes] = {Real(value)};
  scatter({lanes, kLanes}, to.block(0, 0, 1, 1));
}

TORCHNN_END_KERNELS
