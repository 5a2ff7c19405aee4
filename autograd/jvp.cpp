// A backward pass gives J' u, which is linear in u. Its own backward pass, from t to u, is therefore J t, whatever u
// is.
#include "halfstep/autograd/jvp.h"

#include "halfstep/autograd/grad_steps.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/fused/twin.h"
#include "halfstep/core/check.h"

namespace halfstep::detail {
namespace {

/// Of `outputs`, those that are undefined or off the tape count for nothing.
std::vector<Tensor> pull_back(const std::vector<Tensor>& outputs, const std::vector<Tensor>& seeds,
                              const std::vector<Tensor>& inputs, bool create_graph) {
  std::vector<Tensor> varying;
  std::vector<Tensor> their_seeds;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (!outputs[i].defined() || !outputs[i].requires_grad()) continue;
    varying.push_back(outputs[i]);
    their_seeds.push_back(seeds[i]);
  }
  const ContextGuard guard({.recording = create_graph});
  Pass pass("jvp", varying, inputs);
  std::vector<Tensor> gradients =
      pass.run(seeds_for(pass, their_seeds), {create_graph, create_graph, pass.needs_op_scales(create_graph)});
  tidy_gradients(pass, gradients);
  return gradients;
}

}  // namespace

Jvp<std::vector<Tensor>> jvp_of_lists(const std::function<std::vector<Tensor>(const std::vector<Tensor>&)>& f,
                                      const std::vector<Tensor>& inputs, const std::vector<Tensor>& tangents,
                                      const JvpOptions& options) {
  require(inputs.size() == tangents.size(), "jvp: {} inputs need as many tangents, got {}", inputs.size(),
          tangents.size());
  Context recording = context();
  recording.recording = true;
  recording.inference = false;
  const ContextGuard guard(recording);
  std::vector<Tensor> x;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    require(is_floating(inputs[i].dtype()), "jvp: input {} must be floating, got {}. Capture it in the function.", i,
            inputs[i].dtype());
    require(tangents[i].shape() == inputs[i].shape() && tangents[i].device() == inputs[i].device(),
            "jvp: input {} has shape {} on {}, and its tangent must too, got {} on {}", i, inputs[i].shape(),
            inputs[i].device(), tangents[i].shape(), tangents[i].device());
    x.push_back(stand_in(inputs[i]));
  }
  std::vector<Tensor> values = f(x);
  std::vector<Tensor> u;
  u.reserve(values.size());
  for (const Tensor& y : values) {
    u.push_back(ones_like(y, {.dtype = promote(y.dtype(), float32), .requires_grad = true}));
  }
  const std::vector<Tensor> linear_in_u = pull_back(values, u, x, /*create_graph=*/true);
  std::vector<Tensor> rates = with_zeros(pull_back(linear_in_u, tangents, u, options.create_graph), u);
  for (Tensor& value : values) value = options.create_graph ? value : detach(value);
  return {values, rates};
}

}  // namespace halfstep::detail
