// An op of your own: its result, its derivative and its precision, in one place.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "halfstep/amp/autocast/policy.h"

namespace halfstep {

struct OpDefinition {
  /// For messages, traces and policies.
  std::string name = {};
  /// Autocast casts the floating inputs by it, at every level from O1 on.
  amp::Rule rule = amp::Rule::as_given;
  /// It runs with no tape and no autocast, on up to five inputs. Changing one is an error.
  std::function<Tensor(const std::vector<Tensor>& x)> forward = {};
  /// A gradient for each input, or an undefined tensor for zero. In FP16 `dy` carries the loss scale, so a derivative
  /// that is not linear in it is an error there. If it is made of ops, yours among them, higher derivatives follow.
  /// Without one, backward throws.
  std::function<std::vector<Tensor>(const std::vector<Tensor>& x, const Tensor& y, const Tensor& dy)> derivative = {};
  /// False saves their memory, and gives `derivative` undefined tensors in their place.
  bool keeps_inputs = true;
  bool keeps_result = true;
};

/// Copies share their definition. A policy or a checkpoint that names the op needs one to have been constructed.
class CustomOp {
 public:
  explicit CustomOp(OpDefinition definition);

  Tensor operator()(const std::vector<Tensor>& inputs) const;
  template <class... Rest>
  Tensor operator()(const Tensor& first, const Rest&... rest) const {
    return (*this)(std::vector<Tensor>{first, rest...});
  }

 private:
  std::shared_ptr<const OpDefinition> definition_;
  detail::Op op_;
};

}  // namespace halfstep
