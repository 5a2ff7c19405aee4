#include <cublas_v2.h>

#include <algorithm>
#include <climits>

#include "halfstep/core/check.h"
#include "halfstep/kernels/cuda/cuda_backend.h"

namespace halfstep::kernels::cuda {
namespace {

void check(cublasStatus_t status, const char* doing) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLAS failed {}: {}", doing, cublasGetStatusString(status));
}

cudaDataType data_type(DType dtype) {
  if (is_16_bit(dtype)) return dtype == float16 ? CUDA_R_16F : CUDA_R_16BF;
  return dtype == float32 ? CUDA_R_32F : CUDA_R_64F;
}

/// cuBLAS reads by columns, so it sees the transpose of a matrix that lies by rows.
struct Operand {
  explicit Operand(const View& view)
      : by_rows(view.strides[2] == 1 && view.strides[1] == view.shape[2]),
        leading(static_cast<int>(view.shape[by_rows ? 2 : 1])) {}

  cublasOperation_t to_get_transpose() const { return by_rows ? CUBLAS_OP_N : CUBLAS_OP_T; }

  bool by_rows;
  int leading;
};

}  // namespace

struct Cublas {
  explicit Cublas(cudaStream_t stream) {
    check(cublasCreate(&handle), "to start");
    check(cublasSetStream(handle, stream), "to take a stream");
    // Otherwise a product that is split along K may add its parts in 16 bits. TF32 is off unless asked for.
    check(cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION), "to set its arithmetic");
  }

  cublasHandle_t handle = nullptr;
};

std::string cublas_version() {
  int major = 0;
  int minor = 0;
  check(cublasGetProperty(MAJOR_VERSION, &major), "to give its version");
  check(cublasGetProperty(MINOR_VERSION, &minor), "to give its version");
  return fmt::format("{}.{}", major, minor);
}

// It computes out' = b' a', which is out by rows.
void CudaBackend::matmul(const View& out, const View& a, const View& b, bool accumulate) {
  require_native("matmul", out.dtype);
  require(std::max(std::ranges::max(a.shape), b.shape[2]) <= INT_MAX,
          "matmul: cuBLAS takes sizes below 2^31, got {} and {}", a.shape, b.shape);
  const OnDevice current(index_);
  const std::scoped_lock lock(library_mutex_);
  if (!cublas_) cublas_ = std::make_shared<Cublas>(stream_);

  const auto size = [](const View& view, std::size_t dim) { return static_cast<int>(view.shape[dim]); };
  const auto multiply = [&](auto one, cublasComputeType_t compute) {
    const decltype(one) kept = accumulate ? 1 : 0;
    const cudaDataType type = data_type(out.dtype);
    const Operand left(b);
    const Operand right(a);
    check(cublasGemmStridedBatchedEx(cublas_->handle, left.to_get_transpose(), right.to_get_transpose(), size(out, 2),
                                     size(out, 1), size(a, 2), &one, b.data, type, left.leading, b.strides[0], a.data,
                                     type, right.leading, a.strides[0], &kept, out.data, type, size(out, 2),
                                     out.strides[0], size(out, 0), compute, CUBLAS_GEMM_DEFAULT),
          "in matmul");
  };
  out.dtype == float64 ? multiply(1.0, CUBLAS_COMPUTE_64F) : multiply(1.0F, CUBLAS_COMPUTE_32F);
}

}  // namespace halfstep::kernels::cuda
