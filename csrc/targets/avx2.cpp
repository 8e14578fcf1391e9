// The kernels for AVX2 with FMA.
#include "../kernels.h"

#ifdef __x86_64__
#define TORCHNN_VECTOR_BYTES 32
#define TORCHNN_TARGET_NAME "avx2"

TORCHNN_BEGIN_TARGET("avx2,fma,f16c")
namespace torchnn::avx2 {
#include "target.h"
}
TORCHNN_END_TARGET
#endif
