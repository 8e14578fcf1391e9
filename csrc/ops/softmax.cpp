// Softmax: p = e^(z - max) / sum, and backward dz = p (g - sum of g p).
#pragma once

#include "../loops/normalizer.h"
#include "../simd/sum.h"

TORCHNN_BEGIN_KERNELS

// Softmax over a middle axis with few positions after it. A Walk's blocks would hold a group each,
// and cost more to set up than to compute. So vectors of positions are taken where they lie.
class SmallGroups {
 public:
  static bool suit(std::initializer_list<Stack> operands) {
    const Matrix& first = operands.begin()->first;
    const auto is_plain = [&](const Stack& stack) {
      return stack.first.row_stride == 1 && stack.first.dtype == first.dtype;
    };
    // With at most kFewStreams classes a Walk reads in place, and so wins from fewer positions on.
    const Index most_positions = first.cols <= kFewStreams ? kBlock / 2 - 1 : kBlock;
    // Each vector of positions passes over the whole group, so with many that must fit the cache.
    const bool has_cheap_passes =
        first.rows <= 2 * kLanes || first.rows * first.cols <= 8 * kTileSize;
    return kLanes <= first.rows && first.rows <= most_positions && has_cheap_passes &&
           std::all_of(operands.begin(), operands.end(), is_plain);
  }

  static void forward(const Stack& logits, const Stack& probabilities) {
    const Index classes = logits.first.cols;
    each_vector(logits, [&](auto place, Vec* e) {
      const auto z = place(logits), p = place(probabilities);
      Vec largest = splat(kLowest);
      for (Index c = 0; c < classes; ++c) largest = max(load(z[c]), largest);
      const Vec sum =
          sum_of(classes, [&](Index c) { return e[c] = scaled_exp(load(z[c]) - largest); });
      const Vec factor = kExpScale / sum;
      for (Index c = 0; c < classes; ++c) store(p[c], e[c] * factor * (1 / kExpScale));
    });
  }

  static void backward(const Stack& upstream, const Stack& saved, const Stack& result) {
    const Index classes = saved.first.cols;
    each_vector(saved, [&](auto place, Vec*) {
      const auto g = place(upstream), p = place(saved), dz = place(result);
      const Vec dot = sum_of(classes, [&](Index c) { return load(g[c]) * load(p[c]); });
      for (Index c = 0; c < classes; ++c) store(dz[c], load(p[c]) * (load(g[c]) - dot));
    });
  }

 private:
  // Where a vector of positions has each class.
  template <class T>
  struct Classes {
    T* first;
    Index stride;

    TORCHNN_INLINE T* operator[](Index c) const { return first + c * stride; }
  };

  // In short runs, to limit the rounding error.
  template <class Term>
  TORCHNN_INLINE static Vec sum_of(Index count, const Term& term) {
    CompensatedSum<Vec> sum;
    for (Index c = 0; c < count;) {
      Vec run{};
      for (const Index stop = std::min(count, c + 32); c < stop; ++c) run += term(c);
      sum.add(run);
    }
    return sum.total;
  }

  // Calls function(place, scratch). place(stack) gives the Classes, and scratch has a Vec for each.
  template <class Function>
  static void each_vector(const Stack& like, const Function& function) {
    const Index positions = like.first.rows, classes = like.first.cols;
    parallel_for(like.count, ceil_div(kRowsGrain, positions * classes),
                 [&](Index begin, Index end) {
                   const std::unique_ptr<Vec[]> scratch(new Vec[classes]);
                   with_storage(like.first.dtype, [&](auto element) {
                     using T = decltype(element);
                     for (Index group = begin; group < end; ++group) {
                       for (Index done = 0; done < positions; done += kLanes) {
                         // A group's last vector may overlap the one before it.
                         const Index position = std::min(done, positions - kLanes);
                         const auto place = [&](const Stack& stack) {
                           return Classes<T>{stack.first.at<T>(position, 0) + group * stack.stride,
                                             stack.first.col_stride};
                         };
                         function(place, scratch.get());
                       }
                     }
                   });
                 });
  }
};

inline void compute_softmax(const Stack& logits, const Stack& probabilities) {
  if (SmallGroups::suit({logits, probabilities}))
    return SmallGroups::forward(logits, probabilities);
  const Walk walk(logits);
  const Stack input = walk.arrange(logits), output = walk.arrange(probabilities);
  walk.run(Denormals::keep, [&](const auto span) {
    Scratch scratch;
    const Exponentials exponentials(span, output, scratch);
    Normalizer normalizer;
    span.summarize(normalizer, [&](const auto& window, Normalizer& part) {
      const Tile z = window.fetch(input, scratch);
      part.find_max(window, z);
      exponentials.compute(window, z, window.lookahead(input), part);
    });
    span.each_window([&](const auto& window) {
      PerPosition factor;
      for (Index p = 0; p < span.block.size; p += kLanes) {
        factor.set(p, exponentials.correction(window, normalizer, p) / normalizer.sum.from(p));
      }
      const Tile e = exponentials.tile(window);
      // Dividing the scale out last rounds a denormal probability only once.
      window.each([e, &factor](auto at) { at.set(e, at(e) * at(factor) * (1 / kExpScale)); });
      window.put(e, output);
    });
  });
}

inline void compute_softmax_backward(const Stack& upstream, const Stack& saved,
                                     const Stack& result) {
  if (SmallGroups::suit({upstream, saved, result})) {
    return SmallGroups::backward(upstream, saved, result);
  }
  const Walk walk(saved);
  const Stack probabilities = walk.arrange(saved), grad = walk.arrange(upstream);
  const Stack grad_logits = walk.arrange(result);
  walk.run(Denormals::keep, [&](const auto span) {
    Scratch p_scratch, g_scratch;
    Tile p{}, g{};
    const auto fetch = [&](const auto& window) {
      p = window.fetch(probabilities, p_scratch);
      g = window.fetch(grad, g_scratch);
    };

    Sum dot;
    span.summarize(dot, [&](const auto& window, Sum& part) {
      fetch(window);
      const auto add_up = [&](auto... ahead) {
        window.sum(part.value, [=](auto at) {
          (ahead(at), ...);
          return load_streaming(at.in(g)) * load_streaming(at.in(p));
        });
      };
      // Memory is idle while a copy in scratch is summed, so that is the time to prefetch.
      if (p.data != p_scratch) return add_up();
      add_up(window.lookahead(probabilities), window.lookahead(grad));
    });
    span.each_window([&](const auto& window) {
      if (!span.is_one_window()) fetch(window);
      const Tile dz = window.tile_of(grad_logits, g_scratch);
      window.each([p, g, dz, &dot](auto at) { at.set(dz, at(p) * (at(g) - at(dot.value))); });
      window.put(dz, grad_logits);
    });
  });
}

// Makes a negative `dim` count from the front.
inline Stack softmax_operand(Tensor& tensor, Index& dim) {
  if (dim < 0) dim += tensor.ndim;
  require(0 <= dim && dim < tensor.ndim, "no such dimension");
  check_dtype(tensor.dtype);
  return tensor.input_stack(dim, dim + 1);
}

inline Tensor softmax(Tensor x, Index dim) {
  const Stack logits = softmax_operand(x, dim);
  Tensor y = Tensor::empty(x.dtype, x.shape, x.ndim);
  compute_softmax(logits, y.stack(dim, dim + 1));
  return y;
}

inline Tensor softmax_backward(Tensor grad, Tensor y, Index dim) {
  require(grad.has_shape_of(y), "an operand has the wrong shape");
  const Stack upstream = softmax_operand(grad, dim), probabilities = softmax_operand(y, dim);
  Tensor grad_x = Tensor::empty(y.dtype, y.shape, y.ndim);
  compute_softmax_backward(upstream, probabilities, grad_x.stack(dim, dim + 1));
  return grad_x;
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(softmax)
TORCHNN_EXPORT(softmax_backward)
