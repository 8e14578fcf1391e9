// The kernels for what every 64-bit processor has: SSE2 or NEON.
#include "../kernels.h"

#define TORCHNN_VECTOR_BYTES 16
#define TORCHNN_TARGET_NAME "default"

namespace torchnn::baseline {
#include "target.h"
}
