#pragma once

#include <cstring>
#include <string_view>

#include "halfstep/core/tensor.h"

namespace halfstep::detail {

/// Files have integers of sizes that tensors do not. This gives little-endian ones of `size` bytes as int64.
inline Tensor widen_integers(std::string_view bytes, std::size_t size, bool is_signed, const Shape& shape) {
  Tensor tensor = empty(shape, int64, Device::cpu());
  for (std::size_t i = 0; i < bytes.size() / size; ++i) {
    std::int64_t value = is_signed && (bytes[(i + 1) * size - 1] & 0x80) != 0 ? -1 : 0;
    std::memcpy(&value, &bytes[i * size], size);
    static_cast<std::int64_t*>(tensor.data())[i] = value;
  }
  return tensor;
}

}  // namespace halfstep::detail
