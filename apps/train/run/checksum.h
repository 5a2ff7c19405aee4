#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "halfstep/autograd/ops/cast.h"

namespace halfstep::train {

/// Notices damage or a change, and is no defence against forgery. Runs store it, so it can never be computed otherwise.
class Checksum {
 public:
  /// FNV-1a on words of 8 bytes, with a shift that carries the high bits down.
  void add(std::string_view bytes) {
    for (std::size_t at = 0; at < bytes.size(); at += 8) {
      std::uint64_t word = 0;
      std::memcpy(&word, bytes.data() + at, std::min<std::size_t>(8, bytes.size() - at));
      value_ = (value_ ^ word) * 0x100000001B3;
      value_ ^= value_ >> 32;
    }
  }

  void add(const Tensor& tensor) {
    const Tensor rows = contiguous(to(detach(tensor), Device::cpu()));
    for (const std::int64_t size : rows.shape()) add(std::to_string(size));
    add({static_cast<const char*>(rows.data()), static_cast<std::size_t>(rows.numel() * size_of(rows.dtype()))});
  }

  std::uint64_t value() const { return value_; }

 private:
  std::uint64_t value_ = 0xCBF29CE484222325;
};

}  // namespace halfstep::train
