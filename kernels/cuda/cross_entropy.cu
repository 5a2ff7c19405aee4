#include "halfstep/kernels/cuda/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

using detail::convert;

/// A block for each row.
template <class Stored>
__global__ void cross_entropy_kernel(const CrossEntropy job) {
  using T = detail::Wide<Stored>;
  const std::int64_t row = blockIdx.x;
  const Stored* x = static_cast<const Stored*>(job.logits) + row * job.classes;

  T largest = -INFINITY;
  for (std::int64_t c = threadIdx.x; c < job.classes; c += block_threads) {
    largest = formula::Maximum()(largest, convert<T>(x[c]));
  }
  largest = fold_block(largest, formula::Maximum());

  T sum = 0;
  T sum_exp = 0;
  for (std::int64_t c = threadIdx.x; c < job.classes; c += block_threads) {
    const T shifted = convert<T>(x[c]) - largest;
    sum += shifted;
    sum_exp += std::exp(shifted);
  }
  sum_exp = fold_block(sum_exp, formula::Add());

  if (job.g == nullptr) {
    sum = fold_block(sum, formula::Add());
    if (threadIdx.x == 0) static_cast<T*>(job.losses)[row] = job.loss<T>(row, {largest, sum_exp, sum});
    return;
  }
  const T g = static_cast<const T*>(job.g)[row];
  Stored* gradient = static_cast<Stored*>(job.gradient) + row * job.classes;
  for (std::int64_t c = threadIdx.x; c < job.classes; c += block_threads) {
    gradient[c] =
        convert<Stored>(job.derivative<T>(job.labels[row], c, std::exp(convert<T>(x[c]) - largest), sum_exp, g));
  }
}

}  // namespace

void CudaBackend::cross_entropy(const CrossEntropy& job) {
  detail::visit_floating(job.dtype, [&](auto stored) {
    launch(*this, cross_entropy_kernel<decltype(stored)>, job.rows, block_threads, job);
  });
}

}  // namespace halfstep::kernels::cuda
