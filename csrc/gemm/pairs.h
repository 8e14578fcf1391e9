// AVX512-BF16 multiplies two bfloat16 numbers in each lane and adds both products to a float, in
// the time of one multiply-add. A pair of neighbours along a product's depth has the size of a
// float, so tiles and panels carry pairs as they carry floats.
#pragma once

#include <algorithm>
#include <type_traits>

#include "../runtime/processor.h"
#include "product.h"

TORCHNN_BEGIN_KERNELS

#if defined(__x86_64__) && TORCHNN_VECTOR_BYTES == 64
// Not every processor with AVX-512 has these instructions. Volatile assembly keeps the compiler
// from moving them out from behind the check in `uses_pairs`.
TORCHNN_INLINE Vec add_paired_products(Vec sum, Vec a, Vec b) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}

// The lanes of `first` and then those of `second`, rounded to bfloat16.
TORCHNN_INLINE Vec narrow(Vec first, Vec second) {
  Vec both;
  asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

// Stores the first `count` elements of narrow(first, second).
TORCHNN_INLINE void store_narrow(Bfloat16* to, Vec first, Vec second, Index count) {
  const __m512i both = __m512i(narrow(first, second));
  if (count >= 32) return _mm512_storeu_si512(to, both);
  _mm512_mask_storeu_epi16(to, (1u << count) - 1, both);
}

// In each lane, a bfloat16 pair made of that lane of `a` and of `b`.
TORCHNN_INLINE Vec pair(Vec a, Vec b) {
  const Ints lane = __builtin_convertvector(lane_numbers(Lanes{}), Ints);
  return Vec(_mm512_permutexvar_epi16(__m512i(lane | (lane + 16) << 16), __m512i(narrow(a, b))));
}
#else
TORCHNN_INLINE Vec add_paired_products(Vec sum, Vec, Vec) { return sum; }
TORCHNN_INLINE Vec narrow(Vec first, Vec) { return first; }
TORCHNN_INLINE void store_narrow(Bfloat16*, Vec, Vec, Index) {}
TORCHNN_INLINE Vec pair(Vec a, Vec) { return a; }
#endif

template <bool kPaired>
TORCHNN_INLINE void add_product(Vec& sum, Vec a, Vec b) {
  sum = kPaired ? add_paired_products(sum, a, b) : sum + a * b;
}

// Whether each column can be read in place as pairs of rows.
TORCHNN_INLINE bool has_pairs(const Matrix& block) {
  return block.dtype == Dtype::bfloat16 && block.row_stride == 1 && block.col_stride % 2 == 0 &&
         block.rows % 2 == 0;
}

// Whether the product multiplies bfloat16 in pairs. A float32 `left`, such as the gradient of a
// head's logits, is then rounded to bfloat16 as it is read.
inline bool uses_pairs(const Product& product) {
  return kMayPair && product.right.dtype == Dtype::bfloat16 && this_processor().has_fast_pairs();
}

// Copies a block into a tile, two columns into one, filling each row up with zeros.
inline void gather_row_pairs(const Matrix& block, const Tile to) {
  if (block.col_stride != 1) {
    Scratch scratch;
    for (Index row = 0; row < block.rows; ++row) {
      for (Index col = 0; col < block.cols; col += kTileSize) {
        const Index cols = std::min(kTileSize, block.cols - col);
        gather(block.block(row, col, 1, cols), {scratch, 0});
        gather_row_pairs(matrix_of(scratch, 1, cols), {to.at(row, col / 2), 0});
      }
    }
    return;
  }
  with_storage(block.dtype, [&, from = block](auto element) {
    using T = decltype(element);
    const Index whole = from.cols & -(2 * kLanes), rest = from.cols - whole;
    for (Index row = 0; row < from.rows; ++row) {
      const T* source = from.at<T>(row, 0);
      Real* line = to.at(row, 0);
      for (Index col = 0; col < whole; col += 2 * kLanes) {
        store(line + col / 2, std::is_same_v<T, Bfloat16>
                                  ? load(reinterpret_cast<const Real*>(source + col))
                                  : narrow(load(source + col), load(source + col + kLanes)));
      }
      if (!rest) continue;
      const auto last = [&](Index col) {
        if (col >= rest) return Vec{};
        return first_lanes(rest - col) ? load_few(source + whole + col, rest - col, from.end)
                                       : Vec{};
      };
      store(line + whole / 2, narrow(last(0), last(kLanes)));
    }
  });
}

// Copies at most a panel into a tile, two rows into one. An odd last row is paired with zeros.
inline void gather_pairs(const Matrix& from, const Tile to) {
  Scratch scratch;
  if (from.row_stride == 1 && from.rows > 1) {
    const Index depth = ceil_div(from.rows, 2);
    if (has_pairs(from))
      return gather({from.data, from.end, depth, from.cols, 1, from.col_stride / 2, kRealDtype},
                    to);
    for (Index col = 0; col < from.cols; col += kLanes) {
      const Index cols = std::min(kLanes, from.cols - col);
      gather_row_pairs(from.block(0, col, from.rows, cols).transposed(), {scratch, padded(depth)});
      gather(matrix_of(scratch, kLanes, padded(depth)).block(0, 0, cols, depth).transposed(),
             {to.at(0, col), to.pitch});
    }
    return;
  }
  Index top = 0;
  if (from.dtype == Dtype::bfloat16 && from.col_stride == 1 && from.cols % kLanes == 0) {
    const Index rows = from.rows, cols = from.cols, stride = from.row_stride;
    for (const Bfloat16* source = from.at<Bfloat16>(0, 0); top + 1 < rows;
         top += 2, source += 2 * stride) {
      for (Index col = 0; col < cols; col += kLanes) {
        store(to.at(top / 2, col),
              Vec(load_words(source + col) | load_words(source + stride + col) << 16));
      }
    }
  }
  for (; top < from.rows; top += 2 * kLanes) {
    const Index rows = std::min(2 * kLanes, from.rows - top);
    const Tile wide = read(from.block(top, 0, rows, from.cols), scratch);
    for (Index row = 0; row < rows; row += 2) {
      for (Index col = 0; col < from.cols; col += kLanes) {
        const Vec next = row + 1 < rows ? load(wide.at(row + 1, col)) : Vec{};
        store(to.at((top + row) / 2, col), pair(load(wide.at(row, col)), next));
      }
    }
  }
}

TORCHNN_END_KERNELS
