// An activation is a struct in its own op file:
//
//   struct Name : ActivationDefaults {
//     static constexpr BackwardReads kReads = BackwardReads::output;  // or input
//     static Vec forward(Vec x);
//     static Vec backward(Vec grad, Vec gate);  // the gate is what kReads says
//   };
//
// TORCHNN_EXPORT_ACTIVATION(name, Name) makes the kernels `name` and `name_backward` of it, and
// lets matrix products apply it in their epilogue.
//
// Functions that are not static may read `parameter`. It is the kernels' last argument, and for
// products it follows the name, as in "leaky_relu:0.01".
#pragma once

#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

#include "../simd/math.h"
#include "elementwise.h"

TORCHNN_BEGIN_KERNELS

enum class BackwardReads { input, output };

struct ActivationDefaults {
  // Whether it is `rectify`, which products apply while their sums are still in registers.
  static constexpr bool kIsRectifier = false;
  Real parameter;
};

// An entry in the list of all activations.
struct ActivationKind {
  std::string_view name;
  BackwardReads reads;
  bool is_rectifier;
  void (*tile_kernel)(Tile values, Tile gate, Index rows, Index cols, double parameter);
  void (*forward_kernel)(const View& result, const View& x, double parameter);
  void (*backward_kernel)(const View& result, const View& grad, const View& gate, double parameter);
  const ActivationKind* next;
};

// An activation that is chosen at run time, or none.
struct Activation {
  const ActivationKind* kind = nullptr;
  double parameter = 0;

  explicit operator bool() const { return kind != nullptr; }
  bool is_rectifier() const { return kind && kind->is_rectifier; }
  bool backward_reads_input() const { return kind && kind->reads == BackwardReads::input; }

  // In place: the activation, or with a gate its backward.
  void apply_to_tile(Tile values, Tile gate, Index rows, Index cols) const {
    kind->tile_kernel(values, gate, rows, cols, parameter);
  }
  void forward(const View& result, const View& x) const {
    kind->forward_kernel(result, x, parameter);
  }
  void backward(const View& result, const View& grad, const View& gate) const {
    kind->backward_kernel(result, grad, gate, parameter);
  }
};

template <class Formula>
struct ActivationKernels {
  static void apply_to_tile(const Tile values, const Tile gate, Index rows, Index cols,
                            double parameter) {
    const Formula f{{Real(parameter)}};
    for (Index r = 0; r < rows; ++r) {
      for (Index c = 0; c < cols; c += kLanes) {
        const Vec v = load(values.at(r, c));
        store(values.at(r, c), gate.data ? f.backward(v, load(gate.at(r, c))) : f.forward(v));
      }
    }
  }

  static void forward_into(const View& result, const View& x, double parameter) {
    const Formula f{{Real(parameter)}};
    map([f](Vec v) { return f.forward(v); }, outputs(result), x);
  }

  static void backward_into(const View& result, const View& grad, const View& gate,
                            double parameter) {
    const Formula f{{Real(parameter)}};
    map([f](Vec g, Vec v) { return f.backward(g, v); }, outputs(result), grad, gate);
  }

  static Tensor forward(Tensor x, std::optional<double> parameter) {
    Tensor result = x.empty_like();
    forward_into(result, x, parameter.value_or(0));
    return result;
  }

  static Tensor backward(Tensor grad, Tensor gate, std::optional<double> parameter) {
    Tensor result = gate.empty_like();
    backward_into(result, grad, gate, parameter.value_or(0));
    return result;
  }
};

inline const ActivationKind* first_activation = nullptr;

inline double parse_parameter(std::string_view digits) {
  std::istringstream text{std::string(digits)};
  text.imbue(std::locale::classic());  // the program's own may want a decimal comma
  double parameter = 0;
  require(text >> parameter && text.eof(), "an activation's parameter must be a number");
  return parameter;
}

inline Activation activation_named(std::string_view name) {
  if (name == "none") return {};
  const std::string_view stem = name.substr(0, name.find(':'));
  for (const ActivationKind* kind = first_activation; kind; kind = kind->next) {
    if (kind->name == stem)
      return {kind, stem == name ? 0 : parse_parameter(name.substr(stem.size() + 1))};
  }
  throw std::invalid_argument("unknown activation '" + std::string(name) + "'");
}

TORCHNN_END_KERNELS

namespace torchnn {

// This runs as the library loads, on any processor, so it stands outside the kernels' code.
template <class Formula>
static bool add_activation(std::string_view name) {
  using Kernels = ActivationKernels<Formula>;
  static const ActivationKind kind{name,
                                   Formula::kReads,
                                   Formula::kIsRectifier,
                                   Kernels::apply_to_tile,
                                   Kernels::forward_into,
                                   Kernels::backward_into,
                                   first_activation};
  first_activation = &kind;
  return true;
}

}  // namespace torchnn

#define TORCHNN_EXPORT_ACTIVATION(name, Formula)                      \
  TORCHNN_AT_LOAD(name##_in_products, add_activation<Formula>(#name)) \
  TORCHNN_EXPORT_AS(name, ActivationKernels<Formula>::forward)        \
  TORCHNN_EXPORT_AS(name##_backward, ActivationKernels<Formula>::backward)
