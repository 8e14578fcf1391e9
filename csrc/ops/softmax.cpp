// Softmax: p = e^(z - max) / sum, and backward dz = p (g - sum of g p).
#pragma once

#include "../loops/normalizer.h"

TORCHNN_BEGIN_KERNELS

inline void compute_softmax(const Stack& logits, const Stack& probabilities) {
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
