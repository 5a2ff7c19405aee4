// Convolution through cuDNN's graph API: describe one operation, ask the heuristic for engines, and keep the first plan
// whose arithmetic we accept.
#include <algorithm>
#include <array>
#include <bit>
#include <map>
#include <optional>

#include "halfstep/core/layout.h"
#include "halfstep/kernels/cuda/cuda_backend.h"
#include "halfstep/kernels/cuda/cudnn_descriptor.h"

namespace halfstep::kernels::cuda {
namespace {

using Result = Convolution::Result;
using Numbers = std::vector<std::int64_t>;

struct Key {
  Convolution problem;
  /// Of all three pointers, in bytes. An engine may rely on it.
  std::int64_t alignment;

  friend auto operator<=>(const Key&, const Key&) = default;
};

struct Plan {
  Descriptor descriptor;
  std::size_t workspace_bytes;
};

/// y, x and w, in the order of `Result`, which also serves as their ids.
std::array<Shape, 3> shapes_of(const Convolution& p) {
  return {Shape{p.batch, p.filters, p.height.output(), p.width.output()},
          Shape{p.batch, p.channels, p.height.input, p.width.input},
          Shape{p.filters, p.channels / p.groups, p.height.kernel, p.width.kernel}};
}

/// cuDNN's FP64 engines want NCHW.
Shape strides_for_cudnn(const Shape& shape, DType dtype) {
  return dtype == float64 ? detail::contiguous_strides(shape) : detail::channels_last_strides(shape);
}

cudnnDataType_t data_type(DType dtype) {
  if (is_16_bit(dtype)) return dtype == float16 ? CUDNN_DATA_HALF : CUDNN_DATA_BFLOAT16;
  return dtype == float32 ? CUDNN_DATA_FLOAT : CUDNN_DATA_DOUBLE;
}

Descriptor describe_tensor(const Key& key, Result role) {
  const Shape shape = shapes_of(key.problem)[static_cast<std::size_t>(role)];
  const Shape strides = strides_for_cudnn(shape, key.problem.dtype);
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, static_cast<std::int64_t>(role))
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, data_type(key.problem.dtype))
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, key.alignment)
      .set_list(CUDNN_ATTR_TENSOR_DIMENSIONS, Numbers(shape.begin(), shape.end()))
      .set_list(CUDNN_ATTR_TENSOR_STRIDES, Numbers(strides.begin(), strides.end()))
      .finalised();
}

Descriptor describe_window(const Convolution& p) {
  const Numbers padding = {p.height.padding, p.width.padding};
  return Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
      .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, data_type(detail::widened(p.dtype)))
      .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION)
      .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, std::int64_t{2})
      .set_list(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Numbers{p.height.stride, p.width.stride})
      .set_list(CUDNN_ATTR_CONVOLUTION_DILATIONS, Numbers{p.height.dilation, p.width.dilation})
      .set_list(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, padding)
      .set_list(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, padding)
      .finalised();
}

struct OperationNames {
  cudnnBackendDescriptorType_t kind;
  Descriptor::Name alpha, beta, window, y, x, w;
};

constexpr std::array<OperationNames, 3> operation_names = {{
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W},
    {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
     CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW},
}};

/// result = alpha convolution + beta result.
Descriptor describe_operation(const Key& key) {
  const OperationNames& names = operation_names[static_cast<std::size_t>(key.problem.result)];
  const Descriptor operation(names.kind);
  const auto set_factors = [&](auto one) {
    operation.set(names.alpha, one).set(names.beta, key.problem.accumulate ? one : 0);
  };
  key.problem.dtype == float64 ? set_factors(1.0) : set_factors(1.0F);
  return operation.set(names.window, describe_window(key.problem))
      .set(names.y, describe_tensor(key, Result::y))
      .set(names.x, describe_tensor(key, Result::x))
      .set(names.w, describe_tensor(key, Result::w))
      .finalised();
}

/// It never accepts less precision than the dtype promises. With `picky` it also wants direct sums in a fixed order.
bool is_acceptable(const Descriptor& configuration, DType dtype, bool picky) {
  const Descriptor engine =
      configuration.get_descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1).at(0);
  const auto notes =
      engine.get_list<cudnnBackendNumericalNote_t>(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  return std::ranges::none_of(notes, [&](cudnnBackendNumericalNote_t note) {
    switch (note) {
      case CUDNN_NUMERICAL_NOTE_TENSOR_CORE: return dtype == float32;  // That would be TF32.
      case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
      case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION: return true;
      case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC:
      case CUDNN_NUMERICAL_NOTE_FFT:
      case CUDNN_NUMERICAL_NOTE_WINOGRAD: return picky;
      default: return false;
    }
  });
}

std::optional<Plan> first_plan(cudnnHandle_t handle, const Descriptor& graph, DType dtype, cudnnBackendHeurMode_t mode,
                               bool picky) {
  const Descriptor heuristic = Descriptor(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
                                   .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
                                   .set(CUDNN_ATTR_ENGINEHEUR_MODE, mode)
                                   .finalised();
  const std::int64_t count = heuristic.count_descriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS);
  for (const Descriptor& choice :
       heuristic.get_descriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count)) {
    if (!is_acceptable(choice, dtype, picky)) continue;
    const Descriptor plan(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    plan.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle).set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, choice);
    if (!plan.try_finalise()) continue;
    return Plan{
        plan, static_cast<std::size_t>(plan.get_list<std::int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, 1).at(0))};
  }
  return std::nullopt;
}

Plan make_plan(cudnnHandle_t handle, const Key& key) {
  const Descriptor graph = Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
                               .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle)
                               .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, describe_operation(key))
                               .finalised();
  for (const bool picky : {true, false}) {
    for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      if (std::optional<Plan> plan = first_plan(handle, graph, key.problem.dtype, mode, picky)) return *plan;
    }
  }
  const std::array<Shape, 3> shapes = shapes_of(key.problem);
  fail(
      "conv2d: cuDNN has no engine for a {} input of shape {} and a weight of shape {}. Try another dtype or a smaller "
      "batch.",
      key.problem.dtype, shapes[1], shapes[2]);
}

}  // namespace

struct Cudnn {
  explicit Cudnn(cudaStream_t stream) {
    check(cudnnCreate(&handle), "to start");
    check(cudnnSetStream(handle, stream), "to take a stream");
  }

  void execute(const Convolution& problem, const std::vector<void*>& pointers, const Scratch& scratch) {
    std::uintptr_t address_bits = 16;
    for (void* pointer : pointers) address_bits |= reinterpret_cast<std::uintptr_t>(pointer);
    const Key key{problem, std::int64_t{1} << std::countr_zero(address_bits)};
    auto found = plans.find(key);
    if (found == plans.end()) found = plans.emplace(key, make_plan(handle, key)).first;

    const std::shared_ptr<void> workspace = scratch(found->second.workspace_bytes);
    const Descriptor arguments = Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
                                     .set_list(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Numbers{0, 1, 2})
                                     .set_list(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, pointers)
                                     .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, workspace.get())
                                     .finalised();
    check(cudnnBackendExecute(handle, found->second.descriptor.raw(), arguments.raw()), "in conv2d");
  }

  cudnnHandle_t handle = nullptr;
  std::map<Key, Plan> plans;
};

std::string cudnn_version() {
  const std::size_t version = cudnnGetVersion();
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

void CudaBackend::convolve(const Convolution& problem, void* x, void* w, void* y, std::shared_ptr<void>* /*packed*/) {
  require_native("conv2d", problem.dtype);
  const OnDevice current(index_);
  const std::scoped_lock lock(library_mutex_);
  if (!cudnn_) cudnn_ = std::make_shared<Cudnn>(stream_);
  const std::vector<void*> given = {y, x, w};
  if (problem.dtype != float64) return cudnn_->execute(problem, given, scratch_);

  const std::array<Shape, 3> shapes = shapes_of(problem);
  const auto result = static_cast<std::size_t>(problem.result);
  std::array<std::shared_ptr<void>, 3> copies;
  const auto ours = [&](std::size_t i) {
    return View{given[i], float64, shapes[i], detail::channels_last_strides(shapes[i])};
  };
  const auto theirs = [&](std::size_t i) {
    return View{copies[i].get(), float64, shapes[i], strides_for_cudnn(shapes[i], float64)};
  };
  for (std::size_t i = 0; i < 3; ++i) {
    copies[i] = scratch_(shapes[i].numel() * sizeof(double));
    if (i != result || problem.accumulate) map(formula::Copy(), float64, theirs(i), std::array{ours(i)});
  }
  cudnn_->execute(problem, {copies[0].get(), copies[1].get(), copies[2].get()}, scratch_);
  map(formula::Copy(), float64, ours(result), std::array{theirs(result)});
}

}  // namespace halfstep::kernels::cuda
