// The exponentials of a softmax and their sum.
#pragma once

#include <algorithm>
#include <memory>

#include "../simd/math.h"
#include "rows.h"

TORCHNN_BEGIN_KERNELS

// The softmax of logits z is e^(z - max) / sum. The two stay apart: as one log-sum-exp they would
// lose the digits of the sum to a large maximum.
struct Normalizer {
  PerPosition max, sum;

  template <class Part>
  TORCHNN_INLINE void find_max(const Part& window, Tile z) {
    window.maximum(max, [&](auto at) { return at(z); });
  }

  template <class Part, class... Lookaheads>
  TORCHNN_INLINE void find_sum(const Part& window, Tile z, Lookaheads... ahead) {
    window.sum(sum, [&](auto at) {
      (ahead(at), ...);
      return exp(at(z) - at(max));
    });
  }

  TORCHNN_INLINE void merge(const Normalizer& other, Index p) {
    const Vec mine = max.from(p), theirs = other.max.from(p), both = mine > theirs ? mine : theirs;
    sum.set(p, sum.from(p) * exp(mine - both) + other.sum.from(p) * exp(theirs - both));
    max.set(p, both);
  }
};

// Keeps a span's exponentials for a second pass, so that each is computed only once. They wait in
// the output where its layout allows. Each is kExpScale e^(z - the max of its own window).
template <bool kAlong>
class Exponentials {
 public:
  using Part = Window<kAlong>;

  // `scratch` serves a span of one window, and may also hold its logits.
  Exponentials(const Span<kAlong>& span, const Stack& output, Real* scratch)
      : output_(output),
        scratch_(scratch),
        positions_(padded(span.block.size)),
        pitch_(positions_ + span.window().tile_size()),
        held_(span.is_one_window() ? nullptr : new Vec[span.windows() * pitch_ / kLanes]) {}

  TORCHNN_INLINE Tile tile(const Part& window) const {
    return window.tile_of(output_, held_ ? max_of(window) + positions_ : scratch_);
  }

  // Takes the place of `normalizer.find_sum`.
  void compute(const Part window, Tile z, Lookahead next, Normalizer& normalizer) const {
    const Tile e = tile(window);
    const Lookahead result = window.lookahead(output_, 0);
    window.sum(normalizer.sum, [&](auto at) {
      next(at), result(at);
      const Vec value = scaled_exp(at(z) - at(normalizer.max));
      at.set(e, value);
      return value;
    });
    for (Index p = 0; p < positions_; p += kLanes) {
      normalizer.sum.set(p, normalizer.sum.from(p) * (1 / kExpScale));
    }
    if (held_) std::copy_n(normalizer.max.data, positions_, max_of(window));
  }

  // The factor that takes a window's exponentials from its own max to that of the whole span.
  TORCHNN_INLINE Vec correction(const Part& window, const Normalizer& whole, Index p) const {
    if (!held_) return splat(1);
    return scaled_exp(load(max_of(window) + p) - whole.max.from(p)) * (1 / kExpScale);
  }

 private:
  TORCHNN_INLINE Real* max_of(const Part& window) const {
    return reinterpret_cast<Real*>(held_.get()) + window.number() * pitch_;
  }

  const Stack& output_;
  Real* const scratch_;
  const Index positions_, pitch_;
  const std::unique_ptr<Vec[]> held_;  // for each of several windows, its max and room for its tile
};

TORCHNN_END_KERNELS
