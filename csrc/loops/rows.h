// The loops of softmax and the losses on classes. A Stack holds groups x positions x classes. A
// Walk cuts it into Blocks of positions, and a Span cuts a block's classes into Windows of one
// tile.
//
// Many contiguous classes fill the lanes of a vector by themselves, so the lanes run *along* a row.
// Few classes, or classes far apart as in a segmentation map, would leave lanes empty or waste
// cache lines, so there the lanes run *across* positions. A Window hides which, and each formula
// is written once.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "../runtime/parallel.h"
#include "../simd/tile.h"

TORCHNN_BEGIN_KERNELS

// The most positions in a block, and the fewest when lanes run across positions.
constexpr Index kBlock = 256, kNarrowBlock = 64;
// Up to this many classes, the prefetcher can track each as a stream, so they need no copy.
constexpr Index kFewStreams = 4;
// Below this many classes, transposing a block costs less than folding each row's lanes.
constexpr Index kFewClasses = std::min<Index>(6 * kLanes, 32);
// Below this many elements a second thread costs more than it saves.
constexpr Index kRowsGrain = 8192;

// One number for each position of a block.
struct alignas(64) PerPosition {
  Real data[kBlock];

  TORCHNN_INLINE Real& operator[](Index position) { return data[position]; }
  TORCHNN_INLINE Vec from(Index position) const { return load(data + position); }
  TORCHNN_INLINE void set(Index position, Vec v) { store(data + position, v); }
  TORCHNN_INLINE Tile tile() { return {data, kBlock}; }
};

// Consecutive positions of one group. `number` orders the blocks of a call.
struct Block {
  Index number, group, first, size;

  // Positions x classes.
  TORCHNN_INLINE Matrix of(const Stack& stack) const {
    return stack[group].block(first, 0, size, stack.first.cols);
  }
  // 1 x positions, for a tensor with one number a position.
  TORCHNN_INLINE Matrix line_of(const Stack& stack) const { return of(stack).transposed(); }
};

// Prefetches a window of a tensor bit by bit during a loop, so that memory and arithmetic overlap.
struct Lookahead {
  std::uintptr_t base;
  Index position_bytes, class_bytes;

  template <class Cursor>
  TORCHNN_INLINE void operator()(Cursor at) const {
    const std::uintptr_t address = base + at.position * position_bytes + at.klass * class_bytes;
    __builtin_prefetch(reinterpret_cast<const void*>(address));
  }
};

// Some classes of a block's positions: as many as fit one tile.
template <bool kAlong>
struct Window {
  static constexpr Index kMaxClasses = kAlong ? kTileSize : kTileSize / kNarrowBlock;

  Block block;
  Index first_class, classes;

  // One vector's place in the window.
  struct Cursor {
    Index position, klass;

    TORCHNN_INLINE Real* in(Tile tile) const {
      return kAlong ? tile.at(position, klass) : tile.at(klass, position);
    }
    TORCHNN_INLINE Vec operator()(Tile tile) const { return load(in(tile)); }
    TORCHNN_INLINE void set(Tile tile, Vec v) const { store(in(tile), v); }
    TORCHNN_INLINE Vec operator()(const PerPosition& values) const {
      return kAlong ? splat(values.data[position]) : values.from(position);
    }
    TORCHNN_INLINE Vec per_class(const Real* values) const {
      return kAlong ? load(values + klass) : splat(values[klass]);
    }
  };
  // A row's last, partial vector. It is placed to end with the row, so that rows need no padding.
  // `mask` selects the lanes that no earlier vector covers.
  struct Tail : Cursor {
    Ints mask;

    TORCHNN_INLINE void set(Tile tile, Vec v) const { Cursor::set(tile, mask ? v : (*this)(tile)); }
  };
  TORCHNN_INLINE Tail tail() const {
    if (classes < kLanes) return {{0, 0}, first_lanes(classes)};
    return {{0, classes - kLanes}, ~first_lanes(-classes & (kLanes - 1))};
  }
  static constexpr Index kPositionStep = kAlong ? 1 : kLanes, kClassStep = kAlong ? kLanes : 1;

  // ---- Moving data.

  TORCHNN_INLINE Matrix part_of(const Stack& stack) const {
    const Matrix part = block.of(stack).block(0, first_class, block.size, classes);
    return kAlong ? part : part.transposed();
  }
  // Its place among the windows of all the classes.
  TORCHNN_INLINE Index number() const { return first_class / kMaxClasses; }
  TORCHNN_INLINE Index tile_size() const {
    return kAlong ? block.size * padded(classes) : classes * padded(block.size);
  }
  TORCHNN_INLINE Tile tile_in(Real* scratch) const {
    return {scratch, padded(kAlong ? classes : block.size)};
  }
  // The tensor's own memory if possible, else `scratch`. With lanes across positions, many classes
  // are always copied: they may lie a power of two apart and evict each other from the cache.
  TORCHNN_INLINE Tile tile_of(const Stack& stack, Real* scratch) const {
    // A short pitch keeps the offsets within a tile to 32 bits.
    const bool may_stay = kAlong ? stack.first.row_stride < 1 << 20 || block.size == 1
                                 : stack.first.col_stride < 1 << 28 && classes <= kFewStreams;
    const Matrix part = part_of(stack);
    const bool has_whole_vectors = kAlong ? classes >= kLanes : block.size % kLanes == 0;
    return may_stay && has_whole_vectors && has_plain_rows(part) ? rows_of(part) : tile_in(scratch);
  }
  TORCHNN_INLINE Tile fetch(const Stack& stack, Real* scratch) const {
    const Tile tile = tile_of(stack, scratch);
    if (tile.data == scratch) gather(part_of(stack), tile);
    return tile;
  }
  TORCHNN_INLINE void put(Tile tile, const Stack& stack) const { write(tile, part_of(stack)); }
  void clear(Tile tile) const {
    const Index rows = kAlong ? block.size : classes, cols = kAlong ? classes : block.size;
    // The compiler would clear row by row, which is slow for short rows.
    if (tile.pitch == cols) return void(std::memset(tile.data, 0, rows * cols * sizeof(Real)));
    each([tile](auto at) { at.set(tile, Vec{}); });
  }
  // For this window, or the one that comes `windows` after it.
  TORCHNN_INLINE Lookahead lookahead(const Stack& stack, Index windows = 1) const {
    const Matrix part = block.of(stack).block(0, first_class, block.size, classes);
    const Index bytes = itemsize(part.dtype);
    const bool is_last = first_class + classes == stack.first.cols;
    const Index next = is_last ? block.size * part.row_stride - first_class * part.col_stride
                               : classes * part.col_stride;
    // With lanes across positions and contiguous classes, each class advances by one vector.
    const Index class_stride = !kAlong && part.col_stride == 1 ? kLanes : part.col_stride;
    return {reinterpret_cast<std::uintptr_t>(part.data) + windows * next * bytes,
            part.row_stride * bytes, class_stride * bytes};
  }
  // Where each of kLanes positions has its class `klass` in a tile.
  TORCHNN_INLINE Ints offsets(Tile tile, Index position, Ints klass) const {
    const Ints positions = __builtin_convertvector(lane_numbers(Lanes{}), Ints) + Int(position);
    const Bits row = Bits(kAlong ? positions : klass), col = Bits(kAlong ? klass : positions);
    return Ints(row * std::make_unsigned_t<Int>(tile.pitch) + col);
  }

  // ---- Loops. Each calls `function` once with every Cursor and Tail.

  template <class Function>
  TORCHNN_INLINE void each(const Function& function) const {
    const Index rows = kAlong ? block.size : classes,
                cols = kAlong ? classes & -kLanes : block.size;
    for (Index row = 0; row < rows; ++row) {
      TORCHNN_PRAGMA(GCC unroll 2)
      for (Index col = 0; col < cols; col += kLanes) {
        function(kAlong ? Cursor{row, col} : Cursor{col, row});
      }
    }
    // Tails come last, as a load that overlaps a recent store would stall.
    if (!kAlong || cols == classes) return;
    for (Tail at = tail(); at.position < rows; ++at.position) function(at);
  }

  template <class Function>
  TORCHNN_INLINE void sum(PerPosition& result, const Function& function) const {
    fold<false>(result, function);
  }
  // Never below the lowest finite number, so that -inf minus the maximum is -inf and not NaN.
  template <class Function>
  TORCHNN_INLINE void maximum(PerPosition& result, const Function& function) const {
    fold<true>(result, function);
  }

 private:
  template <bool kMaximum, class Function>
  TORCHNN_INLINE void fold(PerPosition& result, const Function& function) const {
    const auto join = [&](Vec a, Vec b) { return kMaximum ? max(b, a) : a + b; };
    const Index positions = block.size, count = kAlong ? classes & -kLanes : classes;
    const Vec start = splat(kMaximum ? kLowest : 0);
    if (kAlong) result.set((positions - 1) & -kLanes, Vec{});
    if (!kAlong && count <= kFewStreams) {  // the positions are the only long loop
      for (Index klass = 0; klass < count; ++klass) {
        for (Index p = 0; p < positions; p += kLanes) {
          result.set(p, join(klass ? result.from(p) : start, function(Cursor{p, klass})));
        }
      }
      return;
    }
    Tail last = tail();
    for (Index position = 0; position < positions; position += kPositionStep) {
      // Four accumulators hide the latency of the operation. Short runs limit rounding errors,
      // which all have one sign when the terms are equal, as under label smoothing.
      Vec all = start;
      for (Index klass = 0; klass < count;) {
        const Index stop = std::min(count, klass + 64 * kClassStep);
        Vec partial[4] = {start, start, start, start};
        for (; klass + 3 * kClassStep < stop; klass += 4 * kClassStep) {
          TORCHNN_UNROLL
          for (int i = 0; i < 4; ++i) {
            partial[i] = join(partial[i], function(Cursor{position, klass + i * kClassStep}));
          }
        }
        for (; klass < stop; klass += kClassStep) {
          partial[3] = join(partial[3], function(Cursor{position, klass}));
        }
        all = join(all, join(join(partial[0], partial[1]), join(partial[2], partial[3])));
      }
      if (kAlong) {
        if (count < classes) {
          last.position = position;
          all = join(all, last.mask ? function(last) : start);
        }
        result[position] = (kMaximum ? max_lanes(all) : sum_lanes(all))[0];
      } else {
        result.set(position, all);
      }
    }
  }
};

// A block's classes from `first_class` on, cut into windows.
template <bool kAlong>
struct Span {
  using Part = Window<kAlong>;

  Block block;
  Index first_class, classes;

  TORCHNN_INLINE bool is_one_window() const { return classes <= Part::kMaxClasses; }
  TORCHNN_INLINE Index windows() const { return ceil_div(classes, Part::kMaxClasses); }
  TORCHNN_INLINE Part window() const {  // the first
    return {block, first_class, std::min(classes, Part::kMaxClasses)};
  }

  template <class Function>
  TORCHNN_INLINE void each_window(const Function& function) const {
    for (Index done = 0; done < classes; done += Part::kMaxClasses) {
      function(Part{block, first_class + done, std::min(Part::kMaxClasses, classes - done)});
    }
  }

  // Summarises each window with scan(window, summary) and merges the summaries in pairs, so that
  // rounding errors grow with the logarithm of the number of classes.
  template <class Summary, class Scan>
  TORCHNN_NOINLINE void summarize(Summary& summary, const Scan& scan) const {
    if (is_one_window()) return scan(window(), summary);
    const Index half = round_up(classes / 2, Part::kMaxClasses);
    Summary rest;
    Span{block, first_class, half}.summarize(summary, scan);
    Span{block, first_class + half, classes - half}.summarize(rest, scan);
    for (Index position = 0; position < block.size; position += kLanes)
      summary.merge(rest, position);
  }
};

// The simplest summary of a window.
struct Sum {
  PerPosition value;

  TORCHNN_INLINE void merge(const Sum& other, Index p) {
    value.set(p, value.from(p) + other.value.from(p));
  }
};

// How a tensor is cut into blocks. This depends on its shape and strides alone, so results do not
// depend on the number of threads.
struct Walk {
  bool regroup, along;
  Index classes, groups, positions, block_size, blocks_per_group;

  TORCHNN_NOINLINE explicit Walk(const Stack& stack) {
    // Blocks are cut from the longer axis, unless the shorter one is long enough. With many classes
    // it is once it fills most of a vector, as regrouped rows would be read with a stride.
    const Matrix& group = stack.first;
    const bool fills_lanes =
        group.row_stride == 1 && group.rows > kLanes / 2 && group.cols >= kFewClasses;
    regroup = group.rows < 16 && !fills_lanes && stack.count > group.rows;
    const Stack arranged = arrange(stack);
    const Matrix& matrix = arranged.first;
    classes = matrix.cols, groups = arranged.count, positions = matrix.rows;
    along = classes < kFewClasses ? positions < kLanes / 2
                                  : positions <= kLanes / 2 || matrix.row_stride != 1;
    block_size = along ? std::clamp<Index>(kTileSize / padded(classes), 1, kBlock)
                       : std::clamp(kTileSize / classes & -kNarrowBlock, kNarrowBlock, kBlock);
    blocks_per_group = ceil_div(positions, block_size);
  }

  Stack arrange(const Stack& stack) const { return regroup ? stack.regrouped() : stack; }
  Index blocks() const { return groups * blocks_per_group; }

  // Calls function(block) in parallel. A position costs about as much as `work` elements.
  template <class Function>
  void each_block(Index work, Denormals denormals, const Function& function) const {
    const Index grain = ceil_div(kRowsGrain, std::min(block_size, positions) * work);
    parallel_for(blocks(), grain, [&](Index begin, Index end) {
      const DenormalScope scope(denormals);
      for (Index number = begin; number < end; ++number) {
        // Regrouped, neighbouring groups share cache lines, so their blocks go one after another.
        const Index group = regroup ? number % groups : number / blocks_per_group;
        const Index first = (regroup ? number / groups : number % blocks_per_group) * block_size;
        function(Block{number, group, first, std::min(block_size, positions - first)});
      }
    });
  }

  // Calls function(span) with all the classes of each block.
  template <class Function>
  void run(Denormals denormals, const Function& function) const {
    each_block(classes + 2, denormals, [&](const Block& block) {
      along ? function(Span<true>{block, 0, classes}) : function(Span<false>{block, 0, classes});
    });
  }
};

TORCHNN_END_KERNELS
