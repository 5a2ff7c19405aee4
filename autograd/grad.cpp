#include "halfstep/autograd/grad.h"

#include <algorithm>

#include "halfstep/autograd/context.h"
#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/grad_steps.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/core/check.h"
#include "halfstep/core/layout.h"

namespace halfstep {
namespace detail {
namespace {

constexpr const char* why_off_the_tape =
    "It was computed under NoGrad, from detached or frozen tensors, or by an op with no derivative, such as a "
    "comparison or argmax (use sigmoid or softmax instead).";

std::vector<Tensor> run_unscaled(Pass& pass, const GradOptions& options) {
  require(!pass.runs_any(&Node::needs_scaler),
          "{0}: this graph ran in FP16 under Autocast, where gradients underflow unless the loss is scaled. Call "
          "optimizer.backward(loss), or scaler.{0} on an hs::amp::GradScaler. One with {{.enabled = false}} runs it "
          "unscaled on purpose.",
          pass.caller());
  const ContextGuard guard({.recording = options.create_graph});
  std::vector<Tensor> gradients = pass.run(seeds_for(pass, options.grad_outputs),
                                           {.create_graph = options.create_graph,
                                            .retain_graph = options.retain_graph.value_or(options.create_graph),
                                            .scales_each_op = pass.needs_op_scales(options.create_graph)});
  tidy_gradients(pass, gradients);
  return gradients;
}

}  // namespace

void require_one_element(const char* caller, const Tensor& loss) {
  require(loss.defined(), "{}: the loss is an undefined tensor", caller);
  require(loss.numel() == 1, "{}: the loss must have one element, got shape {}. Reduce it with sum or mean.", caller,
          loss.shape());
}

Pass plan_backward(const Tensor& loss) {
  require_one_element("backward", loss);
  require(loss.requires_grad(), "backward: the loss depends on no tensor that requires a gradient. {}",
          why_off_the_tape);
  return {"backward", {loss}, std::nullopt};
}

Pass plan_grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs, const GradOptions& options) {
  const std::vector<Tensor>& seeds = options.grad_outputs;
  require(!outputs.empty(), "grad: there are no outputs to differentiate");
  require(seeds.empty() || seeds.size() == outputs.size(), "grad: {} outputs need as many .grad_outputs, got {}",
          outputs.size(), seeds.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Tensor& output = outputs[i];
    if (seeds.empty() || !seeds[i].defined()) {
      require(output.numel() == 1, "grad: output {} has shape {}. Reduce it with sum or mean, or give .grad_outputs.",
              i, output.shape());
    } else {
      require(seeds[i].shape() == output.shape() && seeds[i].device() == output.device(),
              "grad: output {} has shape {} on {}, and its entry in .grad_outputs must too, got {} on {}", i,
              output.shape(), output.device(), seeds[i].shape(), seeds[i].device());
    }
  }
  require(options.allow_unused || std::ranges::any_of(outputs, &Tensor::requires_grad),
          "grad: the output depends on no tensor that requires a gradient. {} If it is itself a gradient, compute it "
          "with {{.create_graph = true}}; if it is a constant, {{.allow_unused = true}} gives zeros.",
          why_off_the_tape);

  Pass pass("grad", outputs, inputs);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    require(inputs[i].requires_grad(),
            "grad: input {}, of shape {}, does not require a gradient. Call set_requires_grad(true) on it before the "
            "forward pass.",
            i, inputs[i].shape());
    require(
        options.allow_unused || pass.reaches(i),
        "grad: the output does not depend on input {}, of shape {}. Pass {{.allow_unused = true}} to get zeros for it.",
        i, inputs[i].shape());
  }
  return pass;
}

std::vector<Tensor> seeds_for(const Pass& pass, std::vector<Tensor> grad_outputs) {
  std::vector<Tensor> seeds = std::move(grad_outputs);
  seeds.resize(pass.outputs().size());
  for (std::size_t i = 0; i < seeds.size(); ++i) {
    if (!seeds[i].defined()) seeds[i] = ones_like(pass.outputs()[i]);
    if (!context().recording) seeds[i] = alias(seeds[i]);
  }
  return seeds;
}

Shape gradient_strides(const Edge& target) {
  const Node::Output& output = target.node->outputs[target.output];
  return is_dense(output.shape, output.strides) ? output.strides : contiguous_strides(output.shape);
}

DType gradient_dtype(const Edge& target, bool lean) {
  const Node::Output& output = target.node->outputs[target.output];
  return lean && is_worth_shrinking(output.shape, output.dtype) ? bfloat16 : widened(output.dtype);
}

void tidy_gradients(const Pass& pass, std::vector<Tensor>& gradients, const Tensor& factor, double* overflowed,
                    bool lean) {
  std::vector<Tensor> sources;
  std::vector<kernels::Conversion> conversions;
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    Tensor& gradient = gradients[i];
    if (!gradient.defined()) continue;
    const DType dtype = gradient_dtype(pass.targets()[i], lean);
    const Shape strides = gradient_strides(pass.targets()[i]);
    if (gradient.requires_grad()) {
      gradient = cast(gradient, dtype);
      continue;
    }
    // A part of a larger block would keep all of that alive.
    const auto is_tidy = [&] {
      return gradient.dtype() == dtype && gradient.is_sole_owner() &&
             std::cmp_less_equal(gradient.impl().storage->bytes(), gradient.numel() * size_of(dtype));
    };
    if (!has_strides(gradient, strides) || (!factor.defined() && !is_tidy())) {
      gradient = copy_of(gradient, promote(dtype, gradient.dtype()), strides);
    }
    const kernels::Rows source = rows_of(gradient);
    if (!is_tidy()) {
      sources.push_back(std::exchange(gradient, empty(gradient.shape(), dtype, gradient.device(), strides)));
    }
    conversions.push_back({flat_of(counted_as(&MemoryUse::gradients, gradient)), source});
  }
  if (factor.defined() && !conversions.empty()) {
    backend_of(factor).convert(conversions, data_of<double>(factor), overflowed);
  }
}

std::vector<Tensor> with_zeros_where_reached(const Pass& pass, std::vector<Tensor> gradients) {
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].defined() || !pass.reaches(i)) continue;
    const Node::Output& leaf = pass.targets()[i].node->outputs[0];
    gradients[i] =
        zeros_with_strides(leaf.shape, widened(leaf.dtype), leaf.device, gradient_strides(pass.targets()[i]));
  }
  return gradients;
}

void deliver(const Pass& pass, std::vector<Tensor> gradients) {
  // Everything that can fail comes first, so that either all leaves get their share or none does.
  gradients = with_zeros_where_reached(pass, std::move(gradients));
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (gradients[i].defined()) accumulate_grad(*pass.targets()[i].node, gradients[i]);
  }
}

std::vector<Tensor> with_zeros(std::vector<Tensor> gradients, const std::vector<Tensor>& inputs) {
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    if (!gradients[i].defined()) gradients[i] = zeros_like(inputs[i], {.dtype = widened(inputs[i].dtype())});
  }
  return gradients;
}

}  // namespace detail

void backward(const Tensor& loss, const BackwardOptions& options) {
  detail::Pass pass = detail::plan_backward(loss);
  detail::deliver(pass, detail::run_unscaled(pass, {.retain_graph = options.retain_graph}));
}

std::vector<Tensor> grad(const std::vector<Tensor>& outputs, const std::vector<Tensor>& inputs,
                         const GradOptions& options) {
  detail::Pass pass = detail::plan_grad(outputs, inputs, options);
  return detail::with_zeros(detail::run_unscaled(pass, options), inputs);
}

std::vector<Tensor> grad(const Tensor& output, const std::vector<Tensor>& inputs, const GradOptions& options) {
  return grad(std::vector{output}, inputs, options);
}

}  // namespace halfstep
