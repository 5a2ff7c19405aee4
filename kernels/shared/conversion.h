#pragma once

#include <cstdint>

#include "halfstep/core/element.h"
#include "halfstep/kernels/shared/rows/row_wise.h"
#include "halfstep/kernels/view.h"

namespace halfstep::kernels {

/// Floating values that go to another dtype, or stay in place, in the same order.
struct Conversion {
  Flat out;
  Rows in;

  constexpr std::int64_t items() const { return out.size; }
  constexpr bool needs_double() const { return out.dtype == DType::float64 || in.dtype == DType::float64; }
};

/// Neighbouring elements of any floating dtype, as T. A GPU moves a whole aligned pack 16 bytes at a time.
template <class T>
struct Pack {
  static constexpr int size = 8;

  template <class Stored>
  struct alignas(16) Of {
    Stored values[size];
  };

  /// From element `first` on, of which `available` exist. The rest are zeros.
  HALFSTEP_SHARED static Pack load(const Rows& rows, std::int64_t first, std::int64_t available) {
    Pack pack{};
    detail::visit_floating(rows.dtype, [&](auto stored) {
      const auto* from = static_cast<const decltype(stored)*>(rows.data) + first;
      if (available >= size && reinterpret_cast<std::uintptr_t>(from) % 16 == 0) {
        const auto whole = *reinterpret_cast<const Of<decltype(stored)>*>(from);
        for (int i = 0; i < size; ++i) pack.values[i] = detail::convert<T>(whole.values[i]);
      } else {
        for (int i = 0; i < size; ++i) pack.values[i] = i < available ? detail::convert<T>(from[i]) : T(0);
      }
    });
    return pack;
  }

  HALFSTEP_SHARED void store(const Rows& rows, std::int64_t first, std::int64_t available) const {
    detail::visit_floating(rows.dtype, [&](auto stored) {
      auto* to = static_cast<decltype(stored)*>(rows.data) + first;
      Of<decltype(stored)> whole;
      for (int i = 0; i < size; ++i) whole.values[i] = detail::convert<decltype(stored)>(values[i]);
      if (available >= size && reinterpret_cast<std::uintptr_t>(to) % 16 == 0) {
#ifdef __CUDA_ARCH__
        // Given a plain assignment, nvcc may merge it with the loop below and store one element at a time.
        for (std::size_t i = 0; i < sizeof whole / 16; ++i) {
          __stwb(reinterpret_cast<int4*>(to) + i, reinterpret_cast<const int4*>(&whole)[i]);
        }
#else
        *reinterpret_cast<decltype(whole)*>(to) = whole;
#endif
      } else {
        for (int i = 0; i < size; ++i) {
          if (i < available) to[i] = whole.values[i];
        }
      }
    });
  }

  T values[size];
};

}  // namespace halfstep::kernels
