#include "halfstep/kernels/cpu/matmul/padding.h"
#include "halfstep/kernels/cpu/onednn/onednn.h"
#include "halfstep/kernels/cpu/onednn/plan.h"

namespace halfstep::kernels::cpu::onednn {
namespace {

bool multiply(const View& out, const View& a, const View& b, bool accumulate) {
  const auto layout = [](const View& view) {
    return Layout({view.shape[0], view.shape[1], view.shape[2]}, data_type(view.dtype),
                  {view.strides[0], view.strides[1], view.strides[2]});
  };
  const MatmulShape key = {static_cast<int>(out.dtype),
                           static_cast<int>(a.dtype),
                           out.strides[1],
                           accumulate ? 1 : 0,
                           out.strides[0],
                           a.shape[0],
                           a.shape[1],
                           a.shape[2],
                           b.shape[2],
                           a.strides[0],
                           a.strides[1],
                           a.strides[2],
                           b.strides[0],
                           b.strides[1],
                           b.strides[2]};
  const std::optional<Plan> plan = plans().get(key, matmul_plan_bytes, [&] {
    return plan_if_fit(dnnl::matmul::primitive_desc(engine(), layout(a), layout(b), layout(out), attributes(accumulate),
                                                    /*allow_empty=*/true),
                       a.dtype);
  });
  if (!plan) return false;
  plan->run({{DNNL_ARG_SRC, wrap(layout(a), a.data)},
             {DNNL_ARG_WEIGHTS, wrap(layout(b), b.data)},
             {DNNL_ARG_DST, wrap(layout(out), out.data)}});
  return true;
}

}  // namespace

// AMX sums 32 terms at a time. oneDNN fills up the last 32 with whatever follows a row in memory, times zero, so the
// next row's infinity would come out as NaN.
bool matmul(const View& out, const View& a, const View& b, bool accumulate) {
  if (!is_native(a.dtype)) return false;
  const std::int64_t depth = ceil_div(a.shape[2], 32) * 32;
  if (depth == a.shape[2] || !has_matrix_unit(a.dtype)) return multiply(out, a, b, accumulate);
  const Workspace<std::byte> left(a.shape[0] * a.shape[1] * depth * size_of(a.dtype));
  const Workspace<std::byte> right(b.shape[0] * depth * b.shape[2] * size_of(b.dtype));
  return multiply(out, padded_copy(a, 2, depth, left.data()), padded_copy(b, 1, depth, right.data()), accumulate);
}

}  // namespace halfstep::kernels::cpu::onednn
