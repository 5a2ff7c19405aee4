#pragma once

#include <cmath>
#include <cstdint>

#include "halfstep/core/element.h"
#include "halfstep/core/philox.h"
#include "halfstep/kernels/shared/conversion.h"

namespace halfstep::kernels {

/// Fills `out` in memory order. Each Philox block makes the next few elements, whichever thread computes it.
struct RandomFill {
  enum class Kind : std::uint8_t {
    uniform,   ///< In [0, 1), on a grid that `out` holds exactly, so that rounding never gives 1.
    normal,    ///< Mean 0, variance 1.
    integers,  ///< From `low`, one of `count` values.
    signs,     ///< 1 or -1.
  };

  Kind kind;
  Flat out = {};
  detail::Philox philox = {};
  std::int64_t low = 0;
  std::uint64_t count = 0;
  /// Unless it is 0, the signs and this multiply what `out` holds.
  double factor = 0;

  HALFSTEP_SHARED int per_block() const { return kind == Kind::signs ? 32 : (kind == Kind::integers ? 2 : 4); }
  HALFSTEP_SHARED std::int64_t items() const { return (out.size + per_block() - 1) / per_block(); }

  HALFSTEP_SHARED void operator()(std::int64_t block) const {
    const detail::Philox::Block bits = philox(block);
    if (kind == Kind::signs) {
      return out.dtype == DType::float64 ? store_signs<double>(bits.words[0], block * per_block())
                                         : store_signs<float>(bits.words[0], block * per_block());
    }
    for (int lane = 0; lane < per_block(); ++lane) {
      const std::int64_t index = block * per_block() + lane;
      if (index >= out.size) return;
      if (kind == Kind::integers) {
        const std::uint64_t word = std::uint64_t{bits.words[lane]} << 32 | bits.words[lane + 2];
        detail::store(out.data, out.dtype, index, static_cast<std::int64_t>(low + word % count));
      } else {
        detail::store(out.data, out.dtype, index, real(bits, lane));
      }
    }
  }

  HALFSTEP_SHARED static float sign(std::uint32_t word, int lane) { return (word >> lane & 1U) != 0 ? 1.0F : -1.0F; }

  template <class T>
  HALFSTEP_SHARED void store_signs(std::uint32_t word, std::int64_t first) const {
    for (int lane = 0; lane < 32 && first + lane < out.size; lane += Pack<T>::size) {
      Pack<T> pack =
          factor != 0 ? Pack<T>::load({out.data, out.dtype}, first + lane, out.size - first - lane) : Pack<T>{};
      for (int i = 0; i < Pack<T>::size; ++i) {
        pack.values[i] = sign(word, lane + i) * (factor != 0 ? pack.values[i] * static_cast<T>(factor) : 1);
      }
      pack.store({out.data, out.dtype}, first + lane, out.size - first - lane);
    }
  }

  HALFSTEP_SHARED float real(const detail::Philox::Block& bits, int lane) const {
    if (kind == Kind::uniform) {
      const int digits = out.dtype == DType::bfloat16 ? 8 : (out.dtype == DType::float16 ? 11 : 24);
      return static_cast<float>(bits.words[lane] >> (32 - digits)) / static_cast<float>(1 << digits);
    }
    // Box-Muller, in double: the last bits, in which the devices' maths libraries differ, are then rounded away.
    const double radius = std::sqrt(-2 * std::log((bits.words[lane & 2] + 1.0) * 0x1p-32));
    const double angle = bits.words[lane | 1] * (6.283185307179586 * 0x1p-32);
    return static_cast<float>(radius * (lane % 2 == 0 ? std::cos(angle) : std::sin(angle)));
  }
};

}  // namespace halfstep::kernels
