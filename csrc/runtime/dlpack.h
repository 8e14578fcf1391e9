// The parts of DLPack 1.x that describe a tensor. No small build dependency ships dlpack.h with the
// C exchange API, so they are declared here and their layout is asserted.
#pragma once

#include <cstddef>
#include <cstdint>

namespace torchnn::dlpack {

struct Tensor {  // DLTensor
  void* data;
  std::int32_t device_type, device_id, ndim;
  std::uint8_t type_code, bits;
  std::uint16_t lanes;
  const std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};
static_assert(offsetof(Tensor, ndim) == 16 && offsetof(Tensor, type_code) == 20 &&
              offsetof(Tensor, shape) == 24 && sizeof(Tensor) == 48);

struct ExchangeApi {  // DLPackExchangeAPI
  std::uint32_t major, minor;
  void* unused[4];
  int (*describe)(void* object, Tensor*);  // dltensor_from_py_object_no_sync
};
static_assert(offsetof(ExchangeApi, describe) == 40);

constexpr std::int32_t kCpu = 1;
constexpr std::uint8_t kInt = 0, kFloat = 2, kBfloat = 4, kBool = 6;

}  // namespace torchnn::dlpack
