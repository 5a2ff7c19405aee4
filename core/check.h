// Raising errors. Not installed, since it includes fmt.
#pragma once

#include <fmt/format.h>

#include <cmath>
#include <string_view>

#include "halfstep/core/device.h"
#include "halfstep/core/dtype.h"
#include "halfstep/core/error.h"
#include "halfstep/core/shape.h"

namespace halfstep {

namespace detail {

struct FormatAsString : fmt::formatter<fmt::string_view> {
  template <class T>
  auto format(const T& value, fmt::format_context& context) const {
    return fmt::formatter<fmt::string_view>::format(to_string(value), context);
  }
};

}  // namespace detail

template <class... Args>
[[noreturn, gnu::cold]] void fail(fmt::format_string<const Args&...> message, const Args&... args) {
  throw Error(fmt::format(message, args...));
}

template <class... Args>
void require(bool holds, fmt::format_string<const Args&...> message, const Args&... args) {
  if (!holds) fail(message, args...);
}

// Checks of one option of `owner`. NaN and infinity pass none of them.

inline void require_positive(std::string_view owner, std::string_view option, double value) {
  require(value > 0 && std::isfinite(value), "{}: .{} must be above 0, got {}", owner, option, value);
}

inline void require_not_negative(std::string_view owner, std::string_view option, double value) {
  require(value >= 0 && std::isfinite(value), "{}: .{} must be 0 or more, got {}", owner, option, value);
}

inline void require_fraction(std::string_view owner, std::string_view option, double value) {
  require(value >= 0 && value <= 1, "{}: .{} must be from 0 to 1, got {}", owner, option, value);
}

inline void require_below_one(std::string_view owner, std::string_view option, double value) {
  require(value >= 0 && value < 1, "{}: .{} must be at least 0 and below 1, got {}", owner, option, value);
}

}  // namespace halfstep

template <>
struct fmt::formatter<halfstep::Shape> : halfstep::detail::FormatAsString {};
template <>
struct fmt::formatter<halfstep::DType> : halfstep::detail::FormatAsString {};
template <>
struct fmt::formatter<halfstep::Device> : halfstep::detail::FormatAsString {};
