#pragma once

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace halfstep::detail {

/// Notices damage or a change, and is no defence against forgery. Files store it, so it can never be computed
/// otherwise.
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

  /// Always 16 digits.
  std::string hex() const { return fmt::format("{:016x}", value_); }

 private:
  std::uint64_t value_ = 0xCBF29CE484222325;
};

}  // namespace halfstep::detail
