// Single elements of any dtype: the C++ type that stores each, and conversions between them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "halfstep/core/dtype.h"
#include "halfstep/core/half.h"

namespace halfstep::detail {

/// A byte in which anything but zero is true. Unlike `bool`, it is safe to read from a file.
struct Flag {
  std::uint8_t byte;
};

template <class T>
constexpr bool is_half = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

/// The type in which elements stored as T are computed.
template <class T>
using Wide = std::conditional_t<is_half<T>, float, T>;

template <class To, class From>
HALFSTEP_SHARED To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else if constexpr (is_half<From>) {
    return convert<To>(value.widen());
  } else if constexpr (std::is_same_v<From, Flag>) {
    return convert<To>(static_cast<std::uint8_t>(value.byte != 0));
  } else if constexpr (std::is_same_v<To, Flag>) {
    return Flag{static_cast<std::uint8_t>(value != 0)};
  } else if constexpr (is_half<To> && sizeof(From) == 8) {
    return To::round(round_to_odd(static_cast<double>(value)));
  } else if constexpr (is_half<To>) {
    return To::round(static_cast<float>(value));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    // C++ leaves NaN and values out of range undefined. Here they give zero and saturate, on every device.
    if (value >= From(0x1p63)) return static_cast<To>(INT64_MAX);
    if (value < From(-0x1p63)) return static_cast<To>(INT64_MIN);
    return std::isnan(value) ? To(0) : static_cast<To>(static_cast<std::int64_t>(value));
  } else {
    return static_cast<To>(value);
  }
}

// These call `visitor` with a value of the type that stores `dtype`.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
HALFSTEP_SHARED auto visit_floating(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::float16: return visitor(Half{});
    case DType::bfloat16: return visitor(BFloat16{});
    case DType::float32: return visitor(float{});
    default: return visitor(double{});
  }
}

#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visitor>
HALFSTEP_SHARED auto visit_dtype(DType dtype, const Visitor& visitor) {
  switch (dtype) {
    case DType::int64: return visitor(std::int64_t{});
    case DType::uint8: return visitor(std::uint8_t{});
    case DType::boolean: return visitor(Flag{});
    default: return visit_floating(dtype, visitor);
  }
}

template <class T>
HALFSTEP_SHARED T load(const void* data, DType dtype, std::int64_t index) {
  return visit_dtype(dtype, [&](auto stored) { return convert<T>(static_cast<const decltype(stored)*>(data)[index]); });
}

template <class T>
HALFSTEP_SHARED void store(void* data, DType dtype, std::int64_t index, T value) {
  visit_dtype(dtype, [&](auto stored) {
    using Stored = decltype(stored);
    static_cast<Stored*>(data)[index] = convert<Stored>(value);
  });
}

}  // namespace halfstep::detail
