// The divergence of each row of a student's softmax S from a teacher's T, and its gradient:
//
//   beta = 0    KL(T|S)                               dz = S - T
//   beta = 1    KL(S|T)                               dz = S (log S/T - KL(S|T))
//   between     beta KL(T|M) + (1 - beta) KL(S|M)     dz = (1 - beta) S (log S/M - KL(S|M))
//
// for M = beta T + (1 - beta) S. A row is read three times, and after the first from the cache.
#include <array>

#include "../loops/normalizer.h"

TORCHNN_BEGIN_KERNELS

// Two summaries that are made in one pass.
template <class Summary>
struct OfBoth {
  Summary student, teacher;

  TORCHNN_INLINE void merge(const OfBoth& other, Index p) {
    student.merge(other.student, p), teacher.merge(other.teacher, p);
  }
};

class Divergence {
 public:
  Divergence(const Stack& student, const Stack& teacher, double temperature, double beta)
      : walk_(student),
        student_(walk_.arrange(student)),
        teacher_(walk_.arrange(teacher)),
        beta_(beta),
        scale_(Real(1 / temperature)),
        teacher_share_(Real(beta == 0 ? 1 : beta)),
        student_share_(Real(beta == 1 ? 1 : 1 - beta)) {}

  // With `grad`, the student's logits are overwritten by their gradient.
  void run(const Stack& losses, const Stack& grad) const {
    walk_.run(Denormals::flush, [&](const auto span) {
      const OfBoth<Shift> shifts = find_shifts(span);
      const OfBoth<Sum> sums = add_terms(span, shifts);
      PerPosition loss;
      for (Index p = 0; p < span.block.size; p += kLanes) {
        loss.set(p, student_share_ * sums.student.value.from(p) +
                        teacher_share_ * sums.teacher.value.from(p));
      }
      scatter(loss.tile(), span.block.line_of(walk_.arrange(losses)));
      if (grad) write_gradient(span, shifts, sums.student.value, walk_.arrange(grad));
    });
  }

 private:
  // What takes logits to log-probabilities.
  struct Shift {
    PerPosition max, log_sum;
  };
  // One class's terms of the student's and the teacher's divergence.
  struct Terms {
    Vec student, teacher;
  };

  // The logits over the temperature.
  template <class Part>
  TORCHNN_NOINLINE Tile fetch(const Part window, const Stack& logits, Real* scratch) const {
    const Tile x = window.fetch(logits, scratch), z = window.tile_in(scratch);
    if (scale_ == 1) return x;
    window.each([=](auto at) { at.set(z, scale_ * at(x)); });
    return z;
  }

  // Both sides go through this one function, so equal logits give equal bits.
  template <class Part>
  TORCHNN_NOINLINE Tile log_probs(const Part window, const Stack& logits, const Shift& shift,
                                  Real* scratch) const {
    const Tile z = fetch(window, logits, scratch), result = window.tile_in(scratch);
    window.each([&](auto at) { at.set(result, at(z) - at(shift.max) - at(shift.log_sum)); });
    return result;
  }

  template <class Classes>
  TORCHNN_NOINLINE Shift find_shift(const Classes& span, const Stack& logits) const {
    Scratch scratch;
    Normalizer whole;
    span.summarize(whole, [&](const auto window, Normalizer& part) {
      const Tile z = fetch(window, logits, scratch);
      part.find_max(window, z);
      part.find_sum(window, z, window.lookahead(logits));
    });
    Shift shift;
    for (Index p = 0; p < span.block.size; p += kLanes) {
      shift.max.set(p, whole.max.from(p)), shift.log_sum.set(p, log(whole.sum.from(p)));
    }
    return shift;
  }

  template <class Classes>
  OfBoth<Shift> find_shifts(const Classes& span) const {
    return {find_shift(span, student_), find_shift(span, teacher_)};
  }

  TORCHNN_INLINE Terms terms(Vec log_s, Vec log_t) const {
    const Vec gap = log_t == log_s ? Vec{} : log_t - log_s;  // the two may share a -inf
    if (beta_ == 0) return {Vec{}, weigh(exp(log_t), gap)};
    if (beta_ == 1) return {weigh(exp(log_s), -gap), Vec{}};
    // S, T and M are taken relative to the larger of S and T, so that nothing overflows.
    const Vec larger = exp(gap > 0 ? log_t : log_s), ratio = exp(minus_abs(gap));
    const Vec s = gap < 0 ? splat(1) : ratio, t = gap > 0 ? splat(1) : ratio;
    const Vec log_m = gap == 0 ? Vec{} : log(student_share_ * s + teacher_share_ * t);
    return {weigh(larger * s, (gap < 0 ? Vec{} : -gap) - log_m),
            weigh(larger * t, (gap > 0 ? Vec{} : gap) - log_m)};
  }

  template <class Classes>
  OfBoth<Sum> add_terms(const Classes& span, const OfBoth<Shift>& shifts) const {
    Scratch scratch[2];
    OfBoth<Sum> sums;
    span.summarize(sums, [&](const auto window, OfBoth<Sum>& part) {
      const Tile s = log_probs(window, student_, shifts.student, scratch[0]);
      const Tile t = log_probs(window, teacher_, shifts.teacher, scratch[1]);
      window.each([&](auto at) {
        const Terms both = terms(at(s), at(t));
        at.set(s, both.student), at.set(t, both.teacher);
      });
      window.sum(part.student.value, [&](auto at) { return at(s); });
      window.sum(part.teacher.value, [&](auto at) { return at(t); });
    });
    return sums;
  }

  template <class Classes>
  void write_gradient(const Classes& span, const OfBoth<Shift>& shifts,
                      const PerPosition& student_sum, const Stack& grad) const {
    PerPosition upstream;
    gather(span.block.line_of(grad), upstream.tile());
    const Real factor = scale_ * student_share_;
    Scratch scratch[2];
    span.each_window([&](const auto window) {
      const Tile s = log_probs(window, student_, shifts.student, scratch[0]);
      const Tile t = log_probs(window, teacher_, shifts.teacher, scratch[1]);
      const Tile out = window.tile_of(student_, scratch[0]);
      window.each([&](auto at) {
        const Vec p = exp(at(s));
        const Vec dz = beta_ == 0 ? (at(s) == at(t) ? Vec{} : p - exp(at(t)))
                                  : terms(at(s), at(t)).student - p * at(student_sum);
        at.set(out, weigh(at(upstream), factor * dz));
      });
      window.put(out, student_);
    });
  }

  const Walk walk_;
  const Stack student_, teacher_;
  const double beta_;
  const Real scale_, teacher_share_, student_share_;
};

// Gives each row's loss. With `grad` it also gives the logits' gradient, in their own memory.
inline std::array<Tensor, 2> kl_divergence(Tensor logits, Tensor teacher_logits, double temperature,
                                           double beta, OptionalTensor grad) {
  require(logits.ndim == 2 && teacher_logits.ndim == 2, "logits must have shape (N, C)");
  const Stack student = logits.stack(1, 2);
  const Stack teacher = checked(teacher_logits.stack(1, 2), student, checked(student.first).cols);
  Tensor losses = Tensor::empty(kRealDtype, {student.count});
  Divergence(student, teacher, temperature, beta)
      .run(losses.stack(1, 1), grad ? checked(grad.stack(1, 1), student, 1) : Stack{});
  return {std::move(losses), grad ? std::move(logits) : Tensor()};
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(kl_divergence)
