// Matrix products through cuBLASLt, with a plan for each shape.
#include <cublasLt.h>

#include <algorithm>
#include <array>
#include <bit>
#include <climits>
#include <map>

#include "halfstep/core/check.h"
#include "halfstep/kernels/cuda/cuda_backend.h"

namespace halfstep::kernels::cuda {
namespace {

constexpr std::size_t most_workspace = 32 << 20;
constexpr int most_results = 8;

void check(cublasStatus_t status, const char* doing) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLAS failed {}: {}", doing, cublasLtGetStatusString(status));
}

cudaDataType data_type(DType dtype) {
  if (is_16_bit(dtype)) return dtype == float16 ? CUDA_R_16F : CUDA_R_16BF;
  return dtype == float32 ? CUDA_R_32F : CUDA_R_64F;
}

/// A batch of matrices as cuBLAS sees it, by columns. It sees the transpose of one that lies by rows.
struct Stored {
  explicit Stored(const View& view)
      : by_rows(view.strides[2] == 1 && view.strides[1] == view.shape[2]),
        rows(view.shape[by_rows ? 2 : 1]),
        columns(view.shape[by_rows ? 1 : 2]) {
    const auto bits = reinterpret_cast<std::uintptr_t>(view.data) | rows * size_of(view.dtype) | 256U;
    alignment = 1U << std::countr_zero(bits);
  }

  auto operator<=>(const Stored&) const = default;

  bool by_rows;
  std::int64_t rows;
  std::int64_t columns;
  std::uint32_t alignment = 0;
};

/// It computes out' = b' a', which is out by rows.
struct Problem {
  auto operator<=>(const Problem&) const = default;

  DType dtype;
  std::int32_t batch;
  Stored left;
  Stored right;
  Stored out;
  /// A plan that won a race must not serve a later call that has to be repeatable.
  bool is_deterministic;
};

using Layout = std::shared_ptr<cublasLtMatrixLayoutOpaque_t>;

Layout layout_of(const Problem& problem, const Stored& matrix) {
  cublasLtMatrixLayout_t raw = nullptr;
  check(cublasLtMatrixLayoutCreate(&raw, data_type(problem.dtype), matrix.rows, matrix.columns, matrix.rows),
        "to describe a matrix");
  Layout layout(raw, cublasLtMatrixLayoutDestroy);
  const std::int64_t stride = matrix.rows * matrix.columns;
  check(cublasLtMatrixLayoutSetAttribute(raw, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &problem.batch, sizeof problem.batch),
        "to describe a batch");
  check(cublasLtMatrixLayoutSetAttribute(raw, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride, sizeof stride),
        "to describe a batch");
  return layout;
}

struct Plan {
  explicit Plan(const Problem& problem)
      : left(layout_of(problem, problem.left)),
        right(layout_of(problem, problem.right)),
        out(layout_of(problem, problem.out)) {
    cublasLtMatmulDesc_t raw = nullptr;
    const bool is_double = problem.dtype == float64;  // TF32 is off unless it is asked for here.
    check(cublasLtMatmulDescCreate(&raw, is_double ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
                                   is_double ? CUDA_R_64F : CUDA_R_32F),
          "to describe a product");
    product.reset(raw, cublasLtMatmulDescDestroy);
    for (const auto& [name, matrix] :
         {std::pair(CUBLASLT_MATMUL_DESC_TRANSA, problem.left), {CUBLASLT_MATMUL_DESC_TRANSB, problem.right}}) {
      const cublasOperation_t operation = matrix.by_rows ? CUBLAS_OP_N : CUBLAS_OP_T;
      check(cublasLtMatmulDescSetAttribute(raw, name, &operation, sizeof operation), "to describe a product");
    }
  }

  Layout left;
  Layout right;
  Layout out;
  std::shared_ptr<cublasLtMatmulDescOpaque_t> product;
  cublasLtMatmulHeuristicResult_t choice{};
};

std::vector<cublasLtMatmulHeuristicResult_t> candidates_for(cublasLtHandle_t handle, const Problem& problem,
                                                            const Plan& plan, int most) {
  cublasLtMatmulPreference_t raw = nullptr;
  check(cublasLtMatmulPreferenceCreate(&raw), "to take preferences");
  const std::shared_ptr<cublasLtMatmulPreferenceOpaque_t> preference(raw, cublasLtMatmulPreferenceDestroy);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t name, auto value) {
    check(cublasLtMatmulPreferenceSetAttribute(raw, name, &value, sizeof value), "to take a preference");
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{most_workspace});
  // Otherwise a product that is split along K may add its parts in 16 bits, or in any order.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, problem.left.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, problem.right.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, problem.out.alignment);
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, problem.out.alignment);

  std::vector<cublasLtMatmulHeuristicResult_t> found(most_results);
  int count = 0;
  const cublasStatus_t status =
      cublasLtMatmulAlgoGetHeuristic(handle, plan.product.get(), plan.left.get(), plan.right.get(), plan.out.get(),
                                     plan.out.get(), raw, most_results, found.data(), &count);
  if (status != CUBLAS_STATUS_NOT_SUPPORTED) check(status, "to plan a product");
  found.resize(count);
  std::erase_if(found, [](const auto& result) { return result.state != CUBLAS_STATUS_SUCCESS; });
  require(!found.empty(), "matmul: cuBLAS has no algorithm for a {} result of {} by {}. Try another dtype.",
          problem.dtype, problem.out.columns, problem.out.rows);
  if (std::ssize(found) > most) found.resize(most);
  return found;
}

}  // namespace

struct Cublas {
  Cublas() { check(cublasLtCreate(&handle), "to start"); }

  cublasLtHandle_t handle = nullptr;
  std::map<Problem, Plan> plans;
};

std::string cublas_version() {
  return fmt::format("{}.{}", cublasLtGetVersion() / 10000, cublasLtGetVersion() / 100 % 100);
}

void CudaBackend::matmul(const View& out, const View& a, const View& b, bool accumulate) {
  require_native("matmul", out.dtype);
  require(std::max(std::ranges::max(a.shape), b.shape[2]) <= INT_MAX,
          "matmul: cuBLAS takes sizes below 2^31, got {} and {}", a.shape, b.shape);
  const OnDevice current(index_);
  const std::scoped_lock lock(library_mutex_);
  if (!cublas_) cublas_ = std::make_shared<Cublas>();

  const auto run = [&](const Plan& plan, const cublasLtMatmulHeuristicResult_t& choice, void* result, bool adds) {
    const std::shared_ptr<void> workspace = scratch(choice.workspaceSize);
    const auto run_with = [&](auto one) {
      const decltype(one) kept = adds ? 1 : 0;
      check(cublasLtMatmul(cublas_->handle, plan.product.get(), &one, b.data, plan.left.get(), a.data, plan.right.get(),
                           &kept, result, plan.out.get(), result, plan.out.get(), &choice.algo, workspace.get(),
                           choice.workspaceSize, stream()),
            "in matmul");
    };
    out.dtype == float64 ? run_with(1.0) : run_with(1.0F);
  };

  const Problem problem{
      out.dtype, static_cast<std::int32_t>(out.shape[0]), Stored(b), Stored(a), Stored(out), host_.is_deterministic()};
  auto found = cublas_->plans.find(problem);
  if (found == cublas_->plans.end()) {
    Plan plan(problem);
    const auto candidates = candidates_for(cublas_->handle, problem, plan,
                                           plans_to_time(2.0 * static_cast<double>(out.shape.numel() * a.shape[2])));
    const std::shared_ptr<void> trial = scratch(candidates.size() > 1 ? out.shape.numel() * size_of(out.dtype) : 0);
    plan.choice =
        candidates[fastest(candidates.size(), [&](std::size_t i) { run(plan, candidates[i], trial.get(), false); })];
    found = cublas_->plans.emplace(problem, plan).first;
  }
  run(found->second, found->second.choice, out.data, accumulate);
}

}  // namespace halfstep::kernels::cuda
