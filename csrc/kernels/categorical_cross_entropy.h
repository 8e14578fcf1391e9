// The cross-entropy of probabilities p, for the weights q of class_loss.h without smoothing:
//
//   loss     = -sum of q ln(clip(p, eps, 1 - eps))
//   dloss/dp = -q / p inside the clip, and 0 outside it

class CategoricalLoss : public ClassLoss {
 public:
  using ClassLoss::ClassLoss;

  void forward() const {
    reduce([&](const auto& span, const Labels& labels, PerPosition& losses) {
      Scratch scratch[2];
      Sum sum;
      span.summarize(
          sum, [&](const auto& window, Sum& part) { scan(window, labels, scratch, part.value); });
      for (Index p = 0; p < span.block.size; p += kLanes) losses.set(p, -sum.value.from(p));
    });
  }

  void backward() const {
    const Stack grad = walk_.arrange(job_.grad_logits);
    const Index divisor = job_.reduction == Reduction::mean ? walk_.groups * walk_.positions : 1;
    spread(Real(divisor), [&](const auto& span, const Labels& labels, const PerPosition& upstream) {
      Scratch scratch[2];
      span.each_window([&](const auto window) {
        const Tile x = window.fetch(logits_, scratch[0]);
        const Tile out = window.tile_of(grad, scratch[0]);
        with_spread_weights(
            window, scratch[1],
            [&] {
              PerPosition pull = pick(x, locate(window, labels, x), span.block.size);
              for (Index p = 0; p < span.block.size; p += kLanes) {
                pull.set(p, upstream.from(p) * slope(pull.from(p)));
              }
              window.each([out](auto at) { at.set(out, Vec{}); });
              subtract_at_labels(window, labels, out, pull);
            },
            [&](const auto& q) {
              window.each([&](auto at) { at.set(out, -at(upstream) * (q(at) * slope(at(x)))); });
            });
        window.put(out, grad);
      });
    });
  }

 private:
  // Sums q ln(clip(p)) over a window.
  template <class Part>
  void scan(const Part window, const Labels& labels, Scratch* scratch, PerPosition& sum) const {
    const Tile x = window.fetch(logits_, scratch[0]);
    Vec highest{}, negated_lowest{};
    window.each([&](auto at) {
      highest = max(at(x), highest), negated_lowest = max(-at(x), negated_lowest);
    });
    check_probability(max_lanes(highest)[0]);
    check_probability(-max_lanes(negated_lowest)[0]);
    with_spread_weights(
        window, scratch[1],
        [&] {
          const Spots spots = locate(window, labels, x);
          const PerPosition picked = pick(x, spots, window.block.size);
          for (Index p = 0; p < window.block.size; p += kLanes) {
            sum.set(p, weigh(spots.gain.from(p), log(clip(picked.from(p)))));
          }
        },
        [&](const auto& q) { window.sum(sum, [&](auto at) { return q(at) * log(clip(at(x))); }); });
  }

  // Both keep NaN.
  TORCHNN_INLINE Vec clip(Vec p) const { return p > high_ ? splat(high_) : max(splat(low_), p); }
  TORCHNN_INLINE Vec slope(Vec p) const { return ((p < low_) | (p > high_)) ? Vec{} : 1 / p; }

  const Real low_ = Real(job_.eps), high_ = Real(1 - job_.eps);
};

inline void categorical_forward(const Loss& job) { CategoricalLoss(job).forward(); }
inline void categorical_backward(const Loss& job) { CategoricalLoss(job).backward(); }
