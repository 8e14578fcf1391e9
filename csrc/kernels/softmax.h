// Softmax: p = e^(z - max) / sum, and backward dz = p (g - sum of g p).

inline void softmax_forward(const Softmax& job) {
  const Walk walk(job.input);
  const Stack input = walk.arrange(job.input), output = walk.arrange(job.output);
  walk.run([&](auto span) {
    Normalizer normalizer;
    const auto exponentiate = [&](const auto& window, Normalizer& part, Real* from, Real* to) {
      const Tile z = window.fetch(input, from), p = window.tile_of(output, to);
      const Lookahead result = window.lookahead(output, 0);
      part.scan(window, z, window.lookahead(input),
                [=](auto at, Vec e) { result(at), at.set(p, e); });
    };
    const auto scale = [&](const auto& window, Real* scratch, const auto& factor_from) {
      PerPosition factor;
      for (Index p = 0; p < span.block.size; p += kLanes) {
        factor.set(p, factor_from(p) / normalizer.sum.from(p));
      }
      const Tile p = window.tile_of(output, scratch);
      window.each([p, &factor](auto at) { at.set(p, at(p) * at(factor)); });
      window.put(p, output);
    };

    Scratch scratch;
    if (span.is_one_window()) {
      exponentiate(span.window(), normalizer, scratch, scratch);
      return scale(span.window(), scratch, [&](Index) { return splat(1); });
    }
    // Each exponential is computed once, against its own window's max. That max is held for the
    // second pass, and so are the exponentials unless they can wait in the output.
    const Index peaks = padded(span.block.size), pitch = peaks + span.window().tile_size();
    const std::unique_ptr<Vec[]> held(new Vec[span.windows() * pitch / kLanes]);
    const auto held_by = [&](const auto& window) {
      return reinterpret_cast<Real*>(held.get()) + window.number() * pitch;
    };
    span.summarize(normalizer, [&](const auto& window, Normalizer& part) {
      exponentiate(window, part, scratch, held_by(window) + peaks);
      std::copy_n(part.max.data, peaks, held_by(window));
    });
    span.each_window([&](const auto& window) {
      const Real* peak = held_by(window);
      scale(window, held_by(window) + peaks,
            [&](Index p) { return exp(load(peak + p) - normalizer.max.from(p)); });
    });
  });
}

inline void softmax_backward(const Softmax& job) {
  const Walk walk(job.input);
  const Stack probabilities = walk.arrange(job.input), grad = walk.arrange(job.grad);
  const Stack grad_logits = walk.arrange(job.output);
  walk.run([&](auto span) {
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
      // While a copy is summed memory is idle. Rows in place keep it busy themselves.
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
