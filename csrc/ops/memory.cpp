// Huge pages for a tensor that torch has allocated, as our own results have.
#include "../simd/variant.h"

TORCHNN_BEGIN_KERNELS

inline Tensor ask_for_huge_pages(Tensor tensor) {
  prefer_huge_pages(tensor.data, tensor.end);
  return {};
}

TORCHNN_END_KERNELS

TORCHNN_EXPORT(ask_for_huge_pages)
