// What the kernels are asked to do, and the table through which each instruction set offers them.
#pragma once

// Every library header that a kernel uses, ahead of any target's code (see TORCHNN_BEGIN_TARGET).
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "labels.h"
#include "matrix.h"
#include "parallel.h"
#include "platform.h"
#include "processor.h"

namespace torchnn {

// ---- Softmax and the losses on classes. A Stack is groups x positions x classes; a tensor with
// one number a position has one class.

enum class Reduction { none, mean, sum };

// The loss keeps this many numbers a position for its backward pass, and then the mean's divisor.
constexpr Index kStatistics = 4;

struct Loss {
  Stack logits;
  Stack target;         // int64 labels, or probabilities in the shape of the logits
  Matrix class_weight;  // 1 x total_classes; optional
  Index ignore_index;
  Reduction reduction;
  double label_smoothing, logit_scale, softcap, z_loss;  // a softcap of 0 is off
  Index first_class, total_classes;  // the logits may be one shard of the classes
  Matrix statistics;                 // contiguous; optional in the forward pass
  Stack losses;       // written by forward; backward reads their gradient. Repeated if reduced.
  Stack grad_logits;  // written by backward; may be the logits themselves
  double eps = 0;     // for the categorical loss, whose "logits" are probabilities
};

struct Softmax {
  Stack input;  // the logits forward, the probabilities backward
  Stack grad;   // backward only
  Stack output;
};

// ---- Elementwise maps.

enum class Formula {
  relu,
  relu_backward,
  sigmoid,
  sigmoid_backward,
  step,
  squared_error,
  squared_error_backward
};

// Operand 0 is the output.
struct Map {
  static constexpr int kMaxOperands = 4;
  struct Axis {
    Index size;
    std::array<Index, kMaxOperands> strides;
  };

  Formula formula;
  std::array<Matrix, kMaxOperands> operands;  // the two innermost axes
  std::vector<Axis> outer_axes;
  double scale;
  Matrix total;  // if given, receives scale x the sum of the results, and operand 0 is not written
};

// ---- Matrix products.

enum class Activation { none, relu, sigmoid };

// out = activation(left . right + addend), or, given a gate,
// out = (left . right) * activation', the slope being read off the activation's output `gate`.
struct Product {
  Matrix out, left, right;
  Matrix addend{};  // may be `out`
  Activation activation = Activation::none;
  Matrix gate{};
  Matrix left_row_sums{};  // optional further output, 1 x rows
};

struct Layer {
  Matrix weight, bias;
  Activation activation;
  Matrix output;  // its data may be missing in a hidden layer whose output is not kept
  Matrix grad_weight, grad_bias;
};

struct Network {
  Matrix input;
  std::vector<Layer> layers;
  // Backward only. `grad` is taken before the last layer's activation, and `grad_input` before
  // `input_activation`, the one that made the input.
  Matrix grad, grad_input;
  Activation input_activation = Activation::none;
};

// ---- One table for each instruction set and arithmetic type.

struct Kernels {
  void (*loss_forward)(const Loss&);
  void (*loss_backward)(const Loss&);
  void (*categorical_forward)(const Loss&);
  void (*categorical_backward)(const Loss&);
  void (*softmax_forward)(const Softmax&);
  void (*softmax_backward)(const Softmax&);
  void (*map)(const Map&);
  void (*multiply)(const Product&);
  void (*dense_forward)(const Network&);
  void (*dense_backward)(const Network&);
};

struct Target {
  const char* name;
  const Kernels* in_float;  // serves float32, bfloat16 and float16
  const Kernels* in_double;
};

// clang-format off
namespace baseline { extern const Target target; }
namespace avx2 { extern const Target target; }
namespace avx512 { extern const Target target; }
// clang-format on

}  // namespace torchnn
