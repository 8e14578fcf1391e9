// The body of a target: every kernel, once in float and once in double.

namespace {
namespace in_float {
using Real = float;
#include "../kernels/all.h"
}  // namespace in_float

namespace in_double {
using Real = double;
#include "../kernels/all.h"
}  // namespace in_double
}  // namespace

const Target target{TORCHNN_TARGET_NAME, &in_float::kernels, &in_double::kernels};
