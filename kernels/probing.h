// Tells the kernels that this thread is multiplying a Hessian by a probe of random signs.
#pragma once

#include <utility>

namespace halfstep::kernels {

/// One probe's estimate is mostly noise, and the rounding of 16-bit types comes on top. So while this lives, a 16-bit
/// product may round its operands to fixed point, as cpu/fixed_product.cpp and cpu/sign_words.h do.
class Probing {
 public:
  [[nodiscard]] explicit Probing(bool on = true) : was_on_(std::exchange(is_on(), on)) {}
  Probing(const Probing&) = delete;
  Probing& operator=(const Probing&) = delete;
  ~Probing() { is_on() = was_on_; }

  static bool& is_on();

 private:
  bool was_on_;
};

}  // namespace halfstep::kernels
