// Tells the kernels that this thread is multiplying a Hessian by a probe of random signs.
#pragma once

#include <utility>

namespace halfstep::kernels {

/// Every term of a product with random signs has the same weight, and errors in the terms do not line up. So while this
/// lives, a BF16 product with a matrix of signs may round its other operand to fixed point, as cpu/sign_words.h does.
class Probing {
 public:
  [[nodiscard]] Probing() : was_on_(std::exchange(is_on(), true)) {}
  Probing(const Probing&) = delete;
  Probing& operator=(const Probing&) = delete;
  ~Probing() { is_on() = was_on_; }

  static bool& is_on();

 private:
  bool was_on_;
};

}  // namespace halfstep::kernels
