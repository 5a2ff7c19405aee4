// Convolution through cuDNN's graph API: describe one operation, ask the heuristic for engines, and keep the fastest of
// the first few plans whose arithmetic we accept, by their notes and by a PlanCheck.
#include <algorithm>
#include <array>
#include <bit>
#include <exception>
#include <map>
#include <optional>

#include "halfstep/core/layout.h"
#include "halfstep/kernels/cuda/cuda_backend.h"
#include "halfstep/kernels/cuda/libraries/batch_parts.h"
#include "halfstep/kernels/cuda/libraries/cudnn_descriptor.h"
#include "halfstep/kernels/cuda/libraries/plan_check.h"

namespace halfstep::kernels::cuda {
namespace {

using Result = Convolution::Result;
using Numbers = std::vector<std::int64_t>;

struct Key {
  Convolution problem;
  /// Of all three pointers, in bytes. An engine may rely on it.
  std::int64_t alignment;
  bool is_deterministic;

  friend auto operator<=>(const Key&, const Key&) = default;
};

struct Plan {
  Descriptor descriptor;
  std::size_t workspace_bytes;
  bool uses_tensor_cores;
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

using Notes = std::vector<cudnnBackendNumericalNote_t>;

Notes notes_of(const Descriptor& configuration) {
  return configuration.get_descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)
      .at(0)
      .get_list<cudnnBackendNumericalNote_t>(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
}

/// It never accepts less precision than the dtype promises. With `picky` it also wants direct sums in a fixed order.
bool is_acceptable(const Notes& notes, const Key& key, bool picky) {
  return std::ranges::none_of(notes, [&](cudnnBackendNumericalNote_t note) {
    switch (note) {
      case CUDNN_NUMERICAL_NOTE_TENSOR_CORE: return key.problem.dtype == float32;  // That would be TF32.
      case CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS:
      case CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION: return true;
      case CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC: return picky || key.is_deterministic;
      case CUDNN_NUMERICAL_NOTE_FFT:
      case CUDNN_NUMERICAL_NOTE_WINOGRAD: return picky;
      default: return false;
    }
  });
}

/// Enough for an engine to copy y, x and w into layouts of its own, in twice their width.
std::size_t most_workspace(const Convolution& p) {
  const std::int64_t elements = p.batch * (p.x_per_image() + p.y_per_image()) + p.w_size();
  return std::max<std::size_t>(2 * elements * size_of(p.dtype), 256 << 20);
}

using Passes = std::function<bool(const Plan&)>;

std::vector<Plan> first_plans(cudnnHandle_t handle, const Descriptor& graph, const Key& key,
                              cudnnBackendHeurMode_t mode, bool picky, int most, const Passes& passes) {
  const Descriptor heuristic = Descriptor(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
                                   .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
                                   .set(CUDNN_ATTR_ENGINEHEUR_MODE, mode)
                                   .finalised();
  const std::int64_t count = heuristic.count_descriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS);
  std::vector<Plan> plans;
  for (const Descriptor& choice :
       heuristic.get_descriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count)) {
    if (std::ssize(plans) == most) break;
    const Notes notes = notes_of(choice);
    if (!is_acceptable(notes, key, picky)) continue;
    const Descriptor descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR);
    descriptor.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, handle).set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, choice);
    if (!descriptor.try_finalise()) continue;
    const auto bytes =
        static_cast<std::size_t>(descriptor.get_list<std::int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, 1).at(0));
    const Plan plan{descriptor, bytes, std::ranges::count(notes, CUDNN_NUMERICAL_NOTE_TENSOR_CORE) > 0};
    if (bytes <= most_workspace(key.problem) && passes(plan)) plans.push_back(plan);
  }
  return plans;
}

std::vector<Plan> make_plans(cudnnHandle_t handle, const Key& key, int most, const Passes& passes) {
  const Descriptor graph = Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
                               .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, handle)
                               .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, describe_operation(key))
                               .finalised();
  for (const bool picky : {true, false}) {
    for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
      std::vector<Plan> plans = first_plans(handle, graph, key, mode, picky, most, passes);
      if (!plans.empty()) return plans;
    }
  }
  return {};
}

cudnnHandle_t handle_for(cudaStream_t stream) {
  cudnnHandle_t handle = nullptr;
  check(cudnnCreate(&handle), "to start");
  check(cudnnSetStream(handle, stream), "to take a stream");
  return handle;
}

}  // namespace

struct Cudnn {
  cudnnStatus_t try_run(const Plan& plan, const std::vector<void*>& pointers) const {
    const std::shared_ptr<void> workspace = backend.scratch(plan.workspace_bytes);
    const Descriptor arguments = Descriptor(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR)
                                     .set_list(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Numbers{0, 1, 2})
                                     .set_list(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, pointers)
                                     .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, workspace.get())
                                     .finalised();
    return cudnnBackendExecute(backend.is_capturing() ? capture_handle : handle, plan.descriptor.raw(),
                               arguments.raw());
  }

  void run(const Plan& plan, const std::vector<void*>& pointers) const { check(try_run(plan, pointers), "in conv2d"); }

  /// The allocator's error if the workspace does not fit. A deterministic choice must not depend on what memory is
  /// free, so there it is thrown.
  std::exception_ptr lack_of_room(const Key& key, const Plan& plan) const {
    try {
      backend.scratch(plan.workspace_bytes);
      return nullptr;
    } catch (const Error&) {
      if (key.is_deterministic) throw;
      return std::current_exception();
    }
  }

  std::vector<Plan> fit_plans(const Key& key) const {
    const Convolution& p = key.problem;
    const std::int64_t window = p.w_size() / p.filters;
    const int most = backend.plans_to_time(2.0 * static_cast<double>(p.batch * p.y_per_image() * window));
    const PlanCheck plan_check(backend, p);
    std::exception_ptr no_room;
    std::vector<Plan> fit = make_plans(handle, key, most, [&](const Plan& plan) {
      if (const std::exception_ptr error = lack_of_room(key, plan)) {
        no_room = error;
        return false;
      }
      return plan_check.passes([&](const auto& own) { return try_run(plan, own) == CUDNN_STATUS_SUCCESS; });
    });
    if (fit.empty() && no_room) std::rethrow_exception(no_room);
    return fit;
  }

  std::optional<Plan> choose(const Key& key, std::vector<void*> pointers) const {
    backend.forbid_in_capture("needs a new plan from cuDNN");
    const std::vector<Plan> candidates = fit_plans(key);
    if (candidates.empty()) return std::nullopt;
    // The trials write elsewhere, since the result may hold a bias to add to.
    const auto result = static_cast<std::size_t>(key.problem.result);
    const std::shared_ptr<void> trial = backend.scratch(
        candidates.size() > 1 ? shapes_of(key.problem)[result].numel() * size_of(key.problem.dtype) : 0);
    pointers[result] = trial.get();
    return candidates[backend.fastest(candidates.size(), [&](std::size_t i) { run(candidates[i], pointers); })];
  }

  /// The plan that ran, or none if none is fit.
  std::optional<Plan> execute(const Convolution& problem, bool is_deterministic, const std::vector<void*>& pointers) {
    std::uintptr_t address_bits = 16;
    for (void* pointer : pointers) address_bits |= reinterpret_cast<std::uintptr_t>(pointer);
    const Key key{problem, std::int64_t{1} << std::countr_zero(address_bits), is_deterministic};
    std::vector<std::optional<Plan>>& chosen = plans[key];
    if (chosen.empty() || (chosen.back() && lack_of_room(key, *chosen.back()))) chosen.push_back(choose(key, pointers));
    const std::optional<Plan>& plan = chosen.back();
    if (plan) run(*plan, pointers);
    return plan;
  }

  /// Runs `problem` as `staged`, through copies of the tensors that differ in their channels, dtype or layout.
  bool execute_as(const Convolution& problem, const Convolution& staged, bool is_deterministic,
                  const std::array<void*, 3>& given) {
    const std::array<Shape, 3> shapes = shapes_of(problem);
    const std::array<Shape, 3> staged_shapes = shapes_of(staged);
    const auto result = static_cast<std::size_t>(problem.result);
    std::vector<void*> pointers(given.begin(), given.end());
    std::array<std::shared_ptr<void>, 3> copies;
    const auto ours = [&](std::size_t i) {
      return View{given[i], problem.dtype, shapes[i], detail::channels_last_strides(shapes[i])};
    };
    const auto theirs = [&](std::size_t i) {
      return View{pointers[i], staged.dtype, shapes[i], strides_for_cudnn(staged_shapes[i], staged.dtype)};
    };
    for (std::size_t i = 0; i < 3; ++i) {
      if (staged_shapes[i] == shapes[i] && staged.dtype == problem.dtype && problem.dtype != float64) continue;
      const std::size_t bytes = staged_shapes[i].numel() * size_of(staged.dtype);
      pointers[i] = (copies[i] = backend.scratch(bytes)).get();
      if (i == result && !problem.accumulate) continue;
      if (staged_shapes[i] != shapes[i]) backend.fill_zero(pointers[i], bytes);
      backend.map(formula::Copy(), problem.dtype, theirs(i), std::array{ours(i)});
    }
    const std::optional<Plan> plan = execute(staged, is_deterministic, pointers);
    if (!plan) return false;
    if (is_16_bit(problem.dtype) && !plan->uses_tensor_cores) slow[problem] = staged.dtype;
    if (copies[result]) backend.map(formula::Copy(), problem.dtype, ours(result), std::array{theirs(result)});
    return true;
  }

  CudaBackend& backend;
  cudnnHandle_t handle;
  /// A handle has streams of its own. They may join a capture, and would then record other threads' work.
  cudnnHandle_t capture_handle;
  /// The last of each list is in use. Those before it ran out of memory, and a graph may still need them.
  std::map<Key, std::vector<std::optional<Plan>>> plans = {};
  /// The 16-bit problems that ran without tensor cores, and in which dtype.
  std::map<Convolution, DType> slow = {};
};

std::string cudnn_version() {
  const std::size_t version = cudnnGetVersion();
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

void CudaBackend::convolve(const Convolution& problem, void* x, void* w, void* y, std::shared_ptr<void>* /*packed*/) {
  require_native("conv2d", problem.dtype);
  // Tensor cores take channels in eights, so an image's three are padded with zeros.
  Convolution staged = problem;
  if (is_16_bit(problem.dtype) && problem.groups == 1) staged.channels = std::max<std::int64_t>(problem.channels, 8);
  if (const std::int64_t images = images_per_part(staged); images < problem.batch) {
    const std::shared_ptr<void> sum = scratch(problem.w_size() * size_of(detail::widened(problem.dtype)));
    return convolve_in_parts(*this, problem, images, x, w, y, sum.get());
  }

  const OnDevice current(index_);
  const std::scoped_lock lock(library_mutex_);
  if (!cudnn_) {
    forbid_in_capture("needs a new plan from cuDNN");
    cudnn_ = std::make_shared<Cudnn>(Cudnn{*this, handle_for(stream_), handle_for(capture_stream_)});
  }
  const bool is_deterministic = host_.is_deterministic();
  if (cudnn_->execute_as(problem, staged, is_deterministic, {y, x, w})) return;
  // Products of 16-bit values are exact in FP32, so this gives what a fit 16-bit engine would have.
  staged = problem;
  staged.dtype = detail::widened(problem.dtype);
  if (cudnn_->execute_as(problem, staged, is_deterministic, {y, x, w})) return;
  fail("conv2d: cuDNN has no {}engine that we can trust for a {} input of shape {} and a weight of shape {}. {}",
       is_deterministic ? "deterministic " : "", problem.dtype, shapes_of(problem)[1], shapes_of(problem)[2],
       is_deterministic ? "If runs may differ in their last bits, call set_deterministic(false)."
                        : "Try another dtype or a smaller batch.");
}

std::vector<std::string> CudaBackend::slow_plans() {
  constexpr std::array names = {"conv2d", "conv2d's input gradient", "conv2d's weight gradient"};
  const std::scoped_lock lock(library_mutex_);
  std::vector<std::string> lines;
  if (!cudnn_) return lines;
  for (const auto& [problem, dtype] : cudnn_->slow) {
    lines.push_back(fmt::format("{} for a {} input {} and a weight {} runs in {} without tensor cores",
                                names[static_cast<std::size_t>(problem.result)], problem.dtype, shapes_of(problem)[1],
                                shapes_of(problem)[2], dtype));
  }
  return lines;
}

}  // namespace halfstep::kernels::cuda
