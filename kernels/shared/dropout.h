// Dropout keeps no mask. Whether an element is dropped is a function of its row-major position and of a place in the
// random sequence, so the backward pass works it out again.
#pragma once

#include <cstdint>

#include "halfstep/core/element.h"
#include "halfstep/core/philox.h"
#include "halfstep/kernels/view.h"

namespace halfstep::kernels {

struct DropoutMask {
  /// Each element gets 16 of a Philox block's 128 bits, and is dropped if they are below `threshold`.
  static constexpr int per_block = 8;

  detail::Philox philox = {};
  std::uint32_t threshold = 0;
  /// For the elements that stay.
  double factor = 1;

  HALFSTEP_SHARED bool is_on() const { return factor != 1; }

  template <class T>
  HALFSTEP_SHARED T factor_in(const detail::Philox::Block& block, int lane) const {
    return (block.words[lane / 2] >> (lane % 2 * 16) & 0xffffU) < threshold ? T(0) : static_cast<T>(factor);
  }

  template <class T>
  HALFSTEP_SHARED T factor_at(std::int64_t index) const {
    return is_on() ? factor_in<T>(philox(index / per_block), static_cast<int>(index % per_block)) : T(1);
  }
};

/// out = x times the mask. Both are row-major and have one dtype.
struct Dropout {
  Flat out;
  const void* x;
  DropoutMask mask;

  HALFSTEP_SHARED std::int64_t items() const {
    return (out.size + DropoutMask::per_block - 1) / DropoutMask::per_block;
  }

  HALFSTEP_SHARED void operator()(std::int64_t block) const {
    const detail::Philox::Block bits = mask.philox(block);
    detail::visit_floating(out.dtype, [&](auto stored) {
      using Stored = decltype(stored);
      using T = detail::Wide<Stored>;
      for (int lane = 0; lane < DropoutMask::per_block; ++lane) {
        const std::int64_t i = block * DropoutMask::per_block + lane;
        if (i >= out.size) return;
        const T value = detail::convert<T>(static_cast<const Stored*>(x)[i]);
        static_cast<Stored*>(out.data)[i] = detail::convert<Stored>(value * mask.factor_in<T>(bits, lane));
      }
    });
  }
};

}  // namespace halfstep::kernels
