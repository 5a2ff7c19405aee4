// Dropout keeps no mask. Whether an element is dropped is a function of its row-major position and of a place in the
// random sequence, so the backward pass works it out again.
#pragma once

#include <cstdint>

#include "halfstep/core/philox.h"
#include "halfstep/kernels/shared/conversion.h"

namespace halfstep::kernels {

struct DropoutMask {
  /// Each element gets 16 of a Philox block's 128 bits, and is dropped if they are below `threshold`.
  static constexpr int per_block = 8;

  detail::Philox philox = {};
  std::uint32_t threshold = 0;
  /// For the elements that stay.
  double factor = 1;

  HALFSTEP_SHARED bool is_on() const { return factor != 1; }

  HALFSTEP_SHARED bool keeps(const detail::Philox::Block& block, int lane) const {
    return (block.words[lane / 2] >> (lane % 2 * 16) & 0xffffU) >= threshold;
  }

  template <class T>
  HALFSTEP_SHARED T factor_in(const detail::Philox::Block& block, int lane) const {
    return keeps(block, lane) ? static_cast<T>(factor) : T(0);
  }

  template <class T>
  HALFSTEP_SHARED T factor_at(std::int64_t index) const {
    return is_on() ? factor_in<T>(philox(index / per_block), static_cast<int>(index % per_block)) : T(1);
  }
};

/// out = x times the mask, plus the addend if it has data, and through a ReLU if it `rectifies`. All are row-major.
struct Dropout {
  Flat out;
  Rows x;
  Rows addend;
  DropoutMask mask;
  bool rectifies;

  HALFSTEP_SHARED bool needs_double() const { return out.dtype == DType::float64 || x.dtype == DType::float64; }
  HALFSTEP_SHARED std::int64_t items() const {
    return (out.size + DropoutMask::per_block - 1) / DropoutMask::per_block;
  }
  HALFSTEP_SHARED void operator()(std::int64_t block) const { needs_double() ? run<double>(block) : run<float>(block); }

  template <class T>
  HALFSTEP_SHARED void run(std::int64_t block) const {
    static_assert(Pack<T>::size == DropoutMask::per_block);
    const std::int64_t first = block * Pack<T>::size;
    const detail::Philox::Block bits = mask.philox(block);
    Pack<T> pack = Pack<T>::load(x, first, out.size - first);
    const Pack<T> added = addend.data != nullptr ? Pack<T>::load(addend, first, out.size - first) : Pack<T>{};
    for (int lane = 0; lane < Pack<T>::size; ++lane) {
      const T value = pack.values[lane] * mask.factor_in<T>(bits, lane) + added.values[lane];
      pack.values[lane] = rectifies && value <= 0 ? 0 : value;
    }
    pack.store({out.data, out.dtype}, first, out.size - first);
  }
};

}  // namespace halfstep::kernels
