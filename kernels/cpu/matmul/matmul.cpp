#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/matmul/gemm.h"
#include "halfstep/kernels/cpu/matmul/sign_matmul.h"
#include "halfstep/kernels/cpu/matmul/sparse_matmul.h"
#include "halfstep/kernels/cpu/onednn/onednn.h"
#include "halfstep/kernels/cpu/parallel.h"

namespace halfstep::kernels::cpu {
namespace {

Matrix matrix_of(const View& view, std::int64_t index) {
  return {StridedRun(view.data, view.dtype).from(index * view.strides[0]).data(),
          view.dtype,
          view.shape[1],
          view.shape[2],
          view.strides[1],
          view.strides[2]};
}

/// The faster the dense matmul is, the more zeros it takes to beat it.
double densest_worth_skipping(DType dtype) {
  if (onednn::is_native(dtype)) return 0.125;
  return isa() == Isa::avx512 ? 0.35 : 0.55;
}

}  // namespace

void CpuBackend::matmul(const View& out, const View& a, const View& b, bool accumulate) {
  const auto problem = [&](std::int64_t i) {
    return Matmul{matrix_of(out, i), matrix_of(a, i), matrix_of(b, i), accumulate};
  };
  if (out.shape[0] == 1 && !onednn::has_matrix_unit(out.dtype)) {
    if (multiply_by_signs(problem(0)) || multiply_sparse(problem(0), densest_worth_skipping(out.dtype))) return;
  }
  if (onednn::matmul(out, a, b, accumulate)) return;
  if (out.shape[0] >= 4 * std::int64_t{num_threads()}) {
    return share_out(out.shape[0], [&](std::int64_t i) { problem(i).run_on_this_thread(); });
  }
  for (std::int64_t i = 0; i < out.shape[0]; ++i) problem(i).run();
}

}  // namespace halfstep::kernels::cpu
