#include "halfstep/kernels/cuda/ops/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

template <class Work>
__global__ void job_kernel(const __grid_constant__ Work work) {
  for (std::int64_t item = first_item(); item < work.items(); item += item_stride()) work(item);
}

template <class Rule>
__global__ void decision_kernel(const Rule rule) {
  rule();
}

}  // namespace

void CudaBackend::run(const PerItemKernel& job) {
  if (const auto* scatter = std::get_if<ScatterAdd>(&job); scatter != nullptr && scatter_rows(*scatter)) return;
  std::visit(
      [&]<class Work>(const Work& work) {
        launch(*this, job_kernel<Work>, blocks_for(*this, work.items()), block_threads, work);
      },
      job);
}

void CudaBackend::decide(const Decision& decision) {
  std::visit([&]<class Rule>(const Rule& rule) { launch(*this, decision_kernel<Rule>, 1, 1, rule); }, decision);
}

}  // namespace halfstep::kernels::cuda
