#include "halfstep/nn/functional_call.h"

#include <unordered_map>

#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/glob.h"
#include "halfstep/nn/module_state.h"

namespace halfstep::nn {
namespace {

/// A `state_dict` has a copy under each name. Two that are on the tape would each miss a part of the gradient.
bool serve_as_one(const Tensor& a, const Tensor& b) {
  return a.is(b) || (!a.requires_grad() && !b.requires_grad() && sum(a != b).item() == 0);
}

}  // namespace

WithParameters::WithParameters(const Module& model, const StateDict& parameters) {
  const StateDict own = detail::live_state(model);
  std::unordered_map<const detail::TensorImpl*, std::string> given_as;
  std::vector<std::pair<Tensor, detail::TensorImpl>> others;
  for (const auto& [name, given] : parameters) {
    if (!own.contains(name)) {
      std::vector<std::string> names;
      for (const auto& named : own) names.push_back(named.first);
      fail("functional_call: the model has no parameter or buffer '{}'. {}", name, detail::nearest_names(name, names));
    }
    const Tensor& tensor = own.at(name);
    require(given.defined(), "functional_call: '{}' is an undefined tensor", name);
    require(given.shape() == tensor.shape(), "functional_call: '{}' has shape {}, where the model has {}", name,
            given.shape(), tensor.shape());
    const auto [first, is_first] = given_as.emplace(&tensor.impl(), name);
    require(is_first || serve_as_one(given, parameters.at(first->second)),
            "functional_call: the model ties '{}' and '{}', and they were given two tensors. Give only one.",
            first->second, name);
    // Checkpoints and the opt levels go by whether it is a parameter.
    if (is_first) others.emplace_back(tensor, given.impl()).second.is_parameter = tensor.impl().is_parameter;
  }
  for (auto& [tensor, other] : others) std::swap(tensor.impl(), other);
  originals_ = std::move(others);
}

WithParameters::~WithParameters() {
  for (auto& [tensor, original] : originals_) tensor.impl() = std::move(original);
}

}  // namespace halfstep::nn
