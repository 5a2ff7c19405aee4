#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <string>
#include <type_traits>

namespace halfstep {

enum class DType : std::uint8_t { float16, bfloat16, float32, float64, int64, uint8, boolean };

inline constexpr DType float16 = DType::float16;
inline constexpr DType bfloat16 = DType::bfloat16;
inline constexpr DType float32 = DType::float32;
inline constexpr DType float64 = DType::float64;
inline constexpr DType int64 = DType::int64;
inline constexpr DType uint8 = DType::uint8;
inline constexpr DType boolean = DType::boolean;

constexpr bool is_16_bit(DType dtype) { return dtype == float16 || dtype == bfloat16; }
constexpr bool is_floating(DType dtype) { return is_16_bit(dtype) || dtype == float32 || dtype == float64; }

/// Bytes in one element.
constexpr std::int64_t size_of(DType dtype) {
  if (dtype == float64 || dtype == int64) return 8;
  if (dtype == float32) return 4;
  return is_16_bit(dtype) ? 2 : 1;
}

std::string to_string(DType dtype);
std::ostream& operator<<(std::ostream& out, DType dtype);

namespace detail {

/// The type in which sums, gradients and optimizer state of `dtype` are held.
constexpr DType widened(DType dtype) { return is_16_bit(dtype) ? float32 : dtype; }

/// The narrowest type that holds both. Any floating type outranks the integers; FP16 with BF16 needs FP32.
DType promote(DType a, DType b);

template <class T>
constexpr DType dtype_of() {
  static_assert(std::is_same_v<T, float> || std::is_same_v<T, double> || std::is_same_v<T, std::int64_t> ||
                    std::is_same_v<T, std::uint8_t> || std::is_same_v<T, bool>,
                "tensors hold float, double, int64_t, uint8_t or bool");
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? float32 : float64;
  if (std::is_same_v<T, bool>) return boolean;
  return sizeof(T) == 1 ? uint8 : int64;
}

}  // namespace detail
}  // namespace halfstep
