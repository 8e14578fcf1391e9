// Softmax: p = e^(z - max) / sum, and backward dz = p (g - sum of g p).

inline void softmax_forward(const Softmax& job) {
  const Walk walk(job.input);
  const Stack input = walk.arrange(job.input), output = walk.arrange(job.output);
  walk.run([&](auto span) {
    Scratch z_scratch, p_scratch;
    Normalizer normalizer;
    const auto invert_sums = [&] {
      for (Index p = 0; p < span.block.size; p += kLanes) {
        normalizer.sum.set(p, 1 / normalizer.sum.from(p));
      }
    };

    if (span.is_one_window()) {  // the exponentials stay in cache, and need not be computed twice
      const auto window = span.window();
      const Tile z = window.fetch(input, z_scratch, -kInfinity);
      const Tile p = window.tile_of(output, z_scratch);
      const Lookahead result = window.lookahead(output, 0);
      normalizer.scan(window, z, window.lookahead(input),
                      [&](auto at, Vec e) { result(at), at.set(p, e); });
      invert_sums();
      window.each([&](auto at) { at.set(p, at(p) * at(normalizer.sum)); });
      return window.put(p, output);
    }

    span.summarize(normalizer, [&](const auto& window, Normalizer& part) {
      const Tile z = window.fetch(input, z_scratch, -kInfinity);
      part.scan(window, z, window.lookahead(input), [&](auto, Vec) {});
    });
    invert_sums();
    span.each_window([&](const auto& window) {
      const Tile z = window.fetch(input, z_scratch, -kInfinity);
      const Tile p = window.tile_of(output, p_scratch);
      window.each(
          [&](auto at) { at.set(p, exp(at(z) - at(normalizer.max)) * at(normalizer.sum)); });
      window.put(p, output);
    });
  });
}

struct Dot {
  PerPosition value;

  TORCHNN_INLINE void merge(const Dot& other, Index p) {
    value.set(p, value.from(p) + other.value.from(p));
  }
};

inline void softmax_backward(const Softmax& job) {
  const Walk walk(job.input);
  const Stack probabilities = walk.arrange(job.input), grad = walk.arrange(job.grad);
  const Stack grad_logits = walk.arrange(job.output);
  walk.run([&](auto span) {
    Scratch p_scratch, g_scratch;
    Tile p{}, g{};
    const auto fetch = [&](const auto& window) {
      p = window.fetch(probabilities, p_scratch, 0);
      g = window.fetch(grad, g_scratch, 0);
    };

    Dot dot;
    span.summarize(dot, [&](const auto& window, Dot& part) {
      fetch(window);
      window.sum(part.value, [p, g](auto at) { return at(g) * at(p); });
    });
    span.each_window([&](const auto& window) {
      if (!span.is_one_window()) fetch(window);
      const Tile dz = window.tile_of(grad_logits, g_scratch);
      window.each([p, g, dz, &dot](auto at) { at.set(dz, at(p) * (at(g) - at(dot.value))); });
      window.put(dz, grad_logits);
    });
  });
}
