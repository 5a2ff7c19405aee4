#pragma once

#include <utility>
#include <vector>

#include "halfstep/nn/module.h"

namespace halfstep::nn {

/// While it lives, a model's handles to the named parameters and buffers stand for the given tensors, which may be on
/// the tape. The others stay its own. A tied tensor needs only one of its names.
class WithParameters {
 public:
  [[nodiscard]] WithParameters(const Module& model, const StateDict& parameters);
  WithParameters(const WithParameters&) = delete;
  WithParameters& operator=(const WithParameters&) = delete;
  ~WithParameters();

 private:
  std::vector<std::pair<Tensor, detail::TensorImpl>> originals_;
};

/// `model(inputs...)` with those tensors, so that gradients reach whatever they were computed from. Batch norm updates
/// the statistics that are given, and otherwise the model's own.
template <class Model, class... Inputs>
auto functional_call(Model& model, const StateDict& parameters, Inputs&&... inputs) {
  const WithParameters guard(model, parameters);
  return model(std::forward<Inputs>(inputs)...);
}

}  // namespace halfstep::nn
