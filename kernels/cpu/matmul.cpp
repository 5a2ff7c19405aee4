#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/fixed_product.h"
#include "halfstep/kernels/cpu/gemm.h"
#include "halfstep/kernels/cpu/onednn.h"
#include "halfstep/kernels/cpu/parallel.h"
#include "halfstep/kernels/cpu/sign_product.h"
#include "halfstep/kernels/cpu/sparse_product.h"

namespace halfstep::kernels::cpu {
namespace {

Matrix matrix_of(const View& view, std::int64_t index) {
  return {Line(view.data, view.dtype).from(index * view.strides[0]).data(),
          view.dtype,
          view.shape[1],
          view.shape[2],
          view.strides[1],
          view.strides[2]};
}

/// The faster the dense product is, the more zeros it takes to beat it.
double densest_worth_skipping(DType dtype) {
  if (onednn::is_native(dtype)) return 0.125;
  return isa() == Isa::avx512 ? 0.35 : 0.55;
}

}  // namespace

void CpuBackend::matmul(const View& out, const View& a, const View& b, bool accumulate) {
  const auto product = [&](std::int64_t i) {
    return Product{matrix_of(out, i), matrix_of(a, i), matrix_of(b, i), accumulate};
  };
  if (out.shape[0] == 1 && !onednn::has_matrix_unit(out.dtype)) {
    if (multiply_by_signs(product(0)) || multiply_sparse(product(0), densest_worth_skipping(out.dtype))) return;
    if (multiply_in_fixed_point(product(0))) return;
  }
  if (onednn::matmul(out, a, b, accumulate)) return;
  if (out.shape[0] >= 4 * std::int64_t{num_threads()}) {
    return share_out(out.shape[0], [&](std::int64_t i) { product(i).run_on_this_thread(); });
  }
  for (std::int64_t i = 0; i < out.shape[0]; ++i) product(i).run();
}

}  // namespace halfstep::kernels::cpu
