#include "halfstep/kernels/cuda/probe.h"

#include <cmath>

namespace halfstep::kernels::cuda {

Probe::Probe(CudaBackend& backend, const Convolution& problem) : backend_(backend), problem_(problem) {
  for (const std::int64_t size :
       {problem.batch * problem.y_per_image(), problem.batch * problem.x_per_image(), problem.w_size()}) {
    memory_.push_back(backend.scratch(size * size_of(problem.dtype)));
    tensors_.push_back({memory_.back().get(), problem.dtype, {size}, {1}});
  }
}

// Every product is beyond the dtype's range, and negative.
bool Probe::keeps_overflow(const Run& run) const {
  const double large = problem_.dtype == float16 ? 0x1p10 : 0x1p70;
  const auto result = static_cast<std::size_t>(problem_.result);
  fill(tensors_[result], 0);
  fill(tensors_[(result + 1) % 3], large);
  fill(tensors_[(result + 2) % 3], -large);
  return result_of(run, Reducer::min) == -INFINITY;
}

// With a single weight, (1 + 2^-6)^2 - 1 = 2^-5 + 2^-12. The last term is lost if the square is rounded first.
bool Probe::rounds_once(const Run& run) const {
  const auto result = static_cast<std::size_t>(problem_.result);
  fill(tensors_[result], -1);
  fill(tensors_[1 - result], 1 + 0x1p-6);
  fill(tensors_[2], 0);
  fill({tensors_[2].data, problem_.dtype, {1}, {1}}, 1 + 0x1p-6);
  return result_of(run, Reducer::max) != 0x1p-5;
}

void Probe::fill(View tensor, double value) const {
  backend_.map(formula::Copy(), float32, tensor, std::array{View{nullptr, float32, tensor.shape, {0}, value}});
}

double Probe::result_of(const Run& run, Reducer reducer) const {
  run({tensors_[0].data, tensors_[1].data, tensors_[2].data});
  const std::shared_ptr<void> on_device = backend_.scratch(sizeof(double));
  backend_.reduce(reducer, {on_device.get(), float64, {1}, {1}}, tensors_[static_cast<std::size_t>(problem_.result)],
                  1);
  double value = 0;
  backend_.copy_to_host(&value, on_device.get(), sizeof value);
  return value;
}

}  // namespace halfstep::kernels::cuda
