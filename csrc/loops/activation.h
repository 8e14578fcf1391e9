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
#pragma once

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
};

// An activation that is chosen at run time. Null stands for none.
struct Activation {
  std::string_view name;
  BackwardReads reads;
  bool is_rectifier;
  // In place: the activation, or with a gate its backward.
  void (*apply_to_tile)(Tile values, Tile gate, Index rows, Index cols);
  void (*backward)(const View& result, const View& grad, const View& gate);
  const Activation* next;  // in the list of all activations
};

template <class Formula>
struct ActivationKernels {
  static void apply_to_tile(const Tile values, const Tile gate, Index rows, Index cols) {
    for (Index r = 0; r < rows; ++r) {
      for (Index c = 0; c < cols; c += kLanes) {
        const Vec v = load(values.at(r, c));
        store(values.at(r, c),
              gate.data ? Formula::backward(v, load(gate.at(r, c))) : Formula::forward(v));
      }
    }
  }

  static void backward_into(const View& result, const View& grad, const View& gate) {
    map([&](Vec g, Vec v) { return Formula::backward(g, v); }, outputs(result), grad, gate);
  }

  static Tensor forward(Tensor x) {
    return mapped([&](Vec v) { return Formula::forward(v); }, x);
  }

  static Tensor backward(Tensor grad, Tensor gate) {
    Tensor result = gate.empty_like();
    backward_into(result, grad, gate);
    return result;
  }
};

inline const Activation* first_activation = nullptr;

inline const Activation* activation_named(std::string_view name) {
  if (name == "none") return nullptr;
  for (const Activation* activation = first_activation; activation; activation = activation->next) {
    if (activation->name == name) return activation;
  }
  throw std::invalid_argument("unknown activation '" + std::string(name) + "'");
}

TORCHNN_END_KERNELS

namespace torchnn {

// This runs as the library loads, on any processor, so it stands outside the kernels' code.
template <class Formula>
static bool add_activation(std::string_view name) {
  using Kernels = ActivationKernels<Formula>;
  static const Activation activation{name,
                                     Formula::kReads,
                                     Formula::kIsRectifier,
                                     Kernels::apply_to_tile,
                                     Kernels::backward_into,
                                     first_activation};
  first_activation = &activation;
  return true;
}

}  // namespace torchnn

#define TORCHNN_EXPORT_ACTIVATION(name, Formula)                      \
  TORCHNN_AT_LOAD(name##_in_products, add_activation<Formula>(#name)) \
  TORCHNN_EXPORT_AS(name, ActivationKernels<Formula>::forward)        \
  TORCHNN_EXPORT_AS(name##_backward, ActivationKernels<Formula>::backward)
