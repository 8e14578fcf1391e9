// The kernels, in the order in which they build on each other. They are written for a type `Real`
// and a width TORCHNN_VECTOR_BYTES and are included once for each, so they have no include guards.

// clang-format off
#include "../simd.h"
#include "../simd_math.h"
#include "../simd_storage.h"
#include "tile.h"
#include "activations.h"
#include "elementwise.h"
#include "rows.h"
#include "softmax.h"
#include "class_loss.h"
#include "softmax_cross_entropy.h"
#include "categorical_cross_entropy.h"
#include "pairs.h"
#include "panel.h"
#include "blocking.h"
#include "dots.h"
#include "product.h"
#include "dense.h"
// clang-format on

constexpr Kernels kernels{loss_forward,
                          loss_backward,
                          categorical_forward,
                          categorical_backward,
                          softmax_forward,
                          softmax_backward,
                          map,
                          multiply,
                          dense_forward,
                          dense_backward};
