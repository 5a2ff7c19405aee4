// What kernels see of a tensor: an address and a layout, with no ownership and no tape.
#pragma once

#include <cstdint>

#include "halfstep/core/dtype.h"
#include "halfstep/core/shape.h"

namespace halfstep::kernels {

constexpr std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

struct View {
  void* data = nullptr;
  DType dtype = float32;
  Shape shape;
  Shape strides;
  /// With no data, an input of `Backend::map` has this value everywhere.
  double constant = 0;
};

/// Elements that fill a range of memory, in whatever order.
struct Flat {
  void* data = nullptr;
  DType dtype = float32;
  std::int64_t size = 0;

  constexpr std::int64_t items() const { return size; }
};

}  // namespace halfstep::kernels
