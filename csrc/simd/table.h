// A tile of any size, in memory of its own.
#pragma once

#include <memory>

#include "tile.h"

TORCHNN_BEGIN_KERNELS

// Rows of whole vectors on the heap, each on a cache line of its own. They start uninitialised.
class Table : public Tile {
 public:
  Table(Index rows, Index cols) : Tile{nullptr, round_up(cols, kLine)} {
    memory_.reset(new Real[rows * pitch + kLine]);
    data = memory_.get() + -reinterpret_cast<std::uintptr_t>(memory_.get()) % 64 / sizeof(Real);
  }
  explicit Table(const Matrix& from) : Table(from.rows, from.cols) { gather(from, *this); }

  Real* operator[](Index row) const { return at(row, 0); }
  void fill(Index row, Real value) const { std::fill_n(at(row, 0), pitch, value); }

  // Copies a vector into a row, or `otherwise` if there is no vector.
  void set(Index row, const View& vector, Index cols, Real otherwise = 0) const {
    vector ? gather(checked(vector.matrix(), 1, cols), {at(row, 0), 0}) : fill(row, otherwise);
  }

 private:
  static constexpr Index kLine = 64 / sizeof(Real);
  std::unique_ptr<Real[]> memory_;
};

TORCHNN_END_KERNELS
