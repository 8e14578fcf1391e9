// The kernels for AVX-512.
#include "../kernels.h"

#ifdef __x86_64__
#define TORCHNN_VECTOR_BYTES 64
#define TORCHNN_TARGET_NAME "avx512"

TORCHNN_BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")
namespace torchnn::avx512 {
#include "target.h"
}
TORCHNN_END_TARGET
#endif
