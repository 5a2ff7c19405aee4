#include <array>
#include <cmath>

#include "halfstep/kernels/cuda/libraries/plan_check.h"
#include "halfstep/kernels/cuda/ops/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

using Result = Convolution::Result;

/// Whether any product is added to position `at` of the result. A stride or the padding may leave it none.
__device__ bool has_terms(const Axis& axis, Result result, std::int64_t at) {
  for (std::int64_t i = 0; i < (result == Result::w ? axis.output() : axis.kernel); ++i) {
    if (result == Result::y && axis.source(at, i) >= 0) return true;
    if (result == Result::x && axis.reader(at, i) >= 0) return true;
    if (result == Result::w && axis.source(i, at) >= 0) return true;
  }
  return false;
}

__device__ std::int64_t length_of(const Axis& axis, Result result) {
  if (result == Result::y) return axis.output();
  return result == Result::x ? axis.input : axis.kernel;
}

// NaN may stand for an infinity, since an engine may multiply that by the zeros that it pads with.
template <class Stored>
__global__ void find_lost_kernel(const __grid_constant__ Convolution p, const Stored* values, std::int64_t count,
                                 std::int64_t pixel_stride, float expected, double* is_lost) {
  for (std::int64_t i = first_item(); i < count; i += item_stride()) {
    const auto value = detail::convert<float>(values[i]);
    if (value == expected || value != value) continue;
    const std::int64_t pixel = i / pixel_stride;
    const std::int64_t columns = length_of(p.width, p.result);
    const std::int64_t row = pixel / columns % length_of(p.height, p.result);
    if (has_terms(p.height, p.result, row) && has_terms(p.width, p.result, pixel % columns)) *is_lost = 1;
  }
}

}  // namespace

cudaError_t load_a_kernel() {
  cudaFuncAttributes ignored{};
  return cudaFuncGetAttributes(&ignored, find_lost_kernel<float>);
}

PlanCheck::PlanCheck(CudaBackend& backend, const Convolution& problem)
    : backend_(backend), problem_(problem), answer_(backend.scratch(sizeof(double))) {
  for (const std::int64_t size :
       {problem.batch * problem.y_per_image(), problem.batch * problem.x_per_image(), problem.w_size()}) {
    pointers_.push_back(memory_.emplace_back(backend.scratch(size * size_of(problem.dtype))).get());
    tensors_.push_back({pointers_.back(), problem.dtype, {size}, {1}});
  }
}

bool PlanCheck::passes(const Run& run) const {
  const bool adds_bias = problem_.accumulate && !problem_.may_round_twice && is_16_bit(problem_.dtype);
  return keeps_what_is_not_finite(run) && (!adds_bias || rounds_once(run));
}

// Every product is beyond the dtype's range, or has a factor that is. Each element of the result must show it.
bool PlanCheck::keeps_what_is_not_finite(const Run& run) const {
  const double large = problem_.dtype == float16 ? 0x1p10 : (problem_.dtype == float64 ? 0x1p600 : 0x1p70);
  const double infinity = INFINITY;
  const auto place = static_cast<std::size_t>(problem_.result);
  const View& result = tensors_[place];
  const std::int64_t count = result.shape[0];
  const std::array channels = {problem_.filters, problem_.channels, problem_.channels / problem_.groups};
  const std::int64_t pixel_stride = problem_.dtype == float64 ? 1 : channels[place];  // FP64 is not channels-last.
  fill(tensors_[problem_.result == Result::w ? 1 : 2], large);
  backend_.fill_zero(answer_.get(), sizeof(double));
  for (const double value : {-large, large, -infinity, infinity, double{NAN}}) {
    fill(tensors_[problem_.result == Result::y ? 1 : 0], value);
    backend_.fill_zero(result.data, count * size_of(result.dtype));
    if (!run(pointers_)) return false;
    detail::visit_floating(result.dtype, [&]<class Stored>(Stored /*type*/) {
      launch(backend_, find_lost_kernel<Stored>, blocks_for(backend_, count / 16), block_threads, problem_,
             static_cast<const Stored*>(result.data), count, pixel_stride, static_cast<float>(value * infinity),
             static_cast<double*>(answer_.get()));
    });
  }
  return answer() == 0;
}

// With a single weight, (1 + 2^-6)^2 - 1 = 2^-5 + 2^-12. The last term is lost if the square is rounded first.
bool PlanCheck::rounds_once(const Run& run) const {
  const auto place = static_cast<std::size_t>(problem_.result);
  fill(tensors_[place], -1);
  fill(tensors_[1 - place], 1 + 0x1p-6);
  fill(tensors_[2], 0);
  fill({tensors_[2].data, problem_.dtype, {1}, {1}}, 1 + 0x1p-6);
  if (!run(pointers_)) return false;
  backend_.reduce(Reducer::max, {answer_.get(), float64, {1}, {1}}, tensors_[place], 1);
  return answer() != 0x1p-5;
}

void PlanCheck::fill(const View& tensor, double value) const {
  backend_.map(formula::Copy(), tensor.dtype, tensor,
               std::array{View{nullptr, tensor.dtype, tensor.shape, {0}, value}});
}

double PlanCheck::answer() const {
  double value = 0;
  backend_.copy_to_host(&value, answer_.get(), sizeof value);
  return value;
}

}  // namespace halfstep::kernels::cuda
