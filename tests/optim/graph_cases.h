#pragma once

#include "halfstep/tests/support.h"

namespace test {

/// FP16 training of ResNet18 on tiny images, or of a narrow T5 with `depth` layers on each side, by a StepGraph.
struct GraphCase {
  GraphCase(const std::string& name, const std::string& optimizer_name, hs::Device device, std::int64_t depth,
            const hs::optim::StepGraphOptions& options);

  /// Random, on the CPU. Its loss is multiplied by `factor`.
  std::vector<Tensor> batch(double factor = 1) const;

  bool is_t5;
  std::unique_ptr<hs::nn::Module> model;
  std::unique_ptr<hs::optim::Optimizer> optimizer;
  hs::optim::StepGraph graph;
};

}  // namespace test
