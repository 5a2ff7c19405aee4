#include "halfstep/autograd/ops/fused/twin.h"

#include "halfstep/autograd/dispatch/call.h"
#include "halfstep/autograd/engine.h"

namespace halfstep::detail {

Tensor stand_in(const Tensor& x) {
  Tensor copy = alias(x);
  if (!x.requires_grad()) return copy.set_requires_grad();
  record(Op::reshape, {&x, 1}, {&copy, 1}, keep::nothing, pass_through);
  return copy;
}

Gradients differentiate_backward(const Twin& forward, const std::vector<Tensor>& xs, const Tensor& g,
                                 const std::vector<Tensor>& cotangents) {
  const bool create_graph = context().recording;
  const ContextGuard guard({.recording = true, .in_backward = true});
  std::vector<Tensor> arguments;
  arguments.reserve(xs.size() + 1);
  for (const Tensor& x : xs) arguments.push_back(stand_in(x));
  const Tensor seed = stand_in(g);

  std::vector<Tensor> results;
  std::vector<Tensor> seeds;
  const Gradients first =
      Pass("grad", {forward(arguments)}, arguments).run({seed}, {.create_graph = true, .retain_graph = true});
  for (std::size_t i = 0; i < first.size(); ++i) {
    if (!first[i].defined() || !cotangents[i].defined()) continue;
    results.push_back(first[i]);
    seeds.push_back(cotangents[i]);
  }
  arguments.push_back(seed);
  return Pass("grad", results, arguments).run(seeds, {.create_graph = create_graph, .retain_graph = create_graph});
}

Derivative derivative_by_twin(std::size_t count, Twin forward) {
  return [count, forward = std::move(forward)](const Backward& b) {
    std::vector<Tensor> xs;
    std::vector<Tensor> cotangents;
    for (std::size_t i = 0; i < count; ++i) {
      xs.push_back(b.x(i));
      cotangents.push_back(b.dy(i));
    }
    return differentiate_backward(forward, xs, b.x(count), cotangents);
  };
}

}  // namespace halfstep::detail
