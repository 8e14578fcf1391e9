// How matrix products are cut up, and the memory that they work in.

constexpr Index kBlockDepth = 256;
constexpr Index kBlockCols = 1024 / sizeof(Real);  // a packed block is 256 KB
constexpr Index kBlockRows = 1056;                 // over which packing is amortised
constexpr Index kStripRows = 48;                   // of `left` that are copied at a time
// A shallow product is bound by its stores, which go faster in long runs: its blocks are wider.
constexpr Index kWidening = 4;
// Read in place, elements of `left` that are farther apart than this would evict each other.
constexpr Index kNearStride = 512 / sizeof(Real);
// Up to this many rows, packing `right` would take longer than multiplying by it.
constexpr Index kFewRows = 8;
// Below this many multiply-adds a second thread costs more than it saves.
constexpr Index kProductGrain = 1 << 18;

struct alignas(64) Workspace {
  Real panels[kBlockDepth * kBlockCols];
  Real strip[kStripRows * kBlockDepth * (1 + kMayPair)];
  Real operand[kStripRows * kBlockCols * kWidening];
  Real row_sums[kBlockRows + kLanes];
  Real sums[kBlockRows * kBlockCols];

  // Pages that small products never touch take no memory.
  static Workspace& of_this_thread() {
    static thread_local std::unique_ptr<Workspace> workspace(new Workspace);
    return *workspace;
  }
};

// The size of the equal parts, none above `most`, in whole `unit`s, that cover `total`.
constexpr Index even_part(Index total, Index most, Index unit) {
  return total <= most ? most : round_up(ceil_div(total, ceil_div(total, most)), unit);
}

// The activations for products that do not apply them in registers. With a gate, their backward.
inline void activate(Activation activation, const Tile sums, const Tile gate, Index rows,
                     Index cols) {
  for (Index r = 0; r < rows; ++r) {
    for (Index c = 0; c < cols; c += kLanes) {
      const Vec x = load(sums.at(r, c)), y = gate.data ? load(gate.at(r, c)) : Vec{};
      if (activation == Activation::relu) {
        store(sums.at(r, c), gate.data ? relu_backward(x, y) : relu(x));
      } else {
        store(sums.at(r, c), gate.data ? sigmoid_backward(x, y) : sigmoid(x));
      }
    }
  }
}
