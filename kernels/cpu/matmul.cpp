#include <algorithm>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/eigen.h"
#include "halfstep/kernels/cpu/line.h"
#include "halfstep/kernels/cpu/onednn.h"

namespace halfstep::kernels::cpu {
namespace {

template <class T>
Matrix<T> matrix_of(const View& view, std::int64_t index) {
  return {static_cast<T*>(view.data) + index * view.strides[0], view.shape[1], view.shape[2], view.strides[1],
          view.strides[2]};
}

template <class T>
void eigen_batch(const View& out, const View& a, const View& b, bool accumulate) {
  for (std::int64_t i = 0; i < out.shape[0]; ++i) {
    eigen_matmul(matrix_of<T>(out, i), matrix_of<const T>(a, i), matrix_of<const T>(b, i), accumulate);
  }
}

/// An FP32 stand-in for a dense 16-bit operand.
struct Widened {
  Widened(const View& narrow, bool copy) : values(narrow.shape.numel()), view(narrow) {
    view.data = values.data();
    view.dtype = float32;
    if (copy) widen_array(values.data(), Line(narrow.data, narrow.dtype), narrow.shape.numel());
  }

  Workspace<float> values;
  View view;
};

}  // namespace

const EigenRoutines& eigen() {
#ifdef __x86_64__
  if (isa() == Isa::avx512) return eigen_avx512;
  if (isa() == Isa::avx2) return eigen_avx2;
#endif
  return eigen_portable;
}

template <class T>
void eigen_matmul(const Matrix<T>& out, const Matrix<const T>& a, const Matrix<const T>& b, bool accumulate) {
  const std::int64_t grain = std::max<std::int64_t>(16, 16 * thread_grain / (out.columns * a.columns));
  parallel_for(out.rows, grain, [&](std::int64_t begin, std::int64_t end) {
    const auto band = [&](auto matrix) {
      matrix.data += begin * matrix.row_stride;
      matrix.rows = end - begin;
      return matrix;
    };
    for (std::int64_t row = begin; !accumulate && row < end; ++row) {
      std::fill_n(out.data + row * out.row_stride, out.columns, T(0));
    }
    if constexpr (std::is_same_v<T, float>) {
      eigen().add_product_float(band(out), band(a), b);
    } else {
      eigen().add_product_double(band(out), band(a), b);
    }
  });
}

template void eigen_matmul(const Matrix<float>&, const Matrix<const float>&, const Matrix<const float>&, bool);
template void eigen_matmul(const Matrix<double>&, const Matrix<const double>&, const Matrix<const double>&, bool);

void CpuBackend::matmul(const View& out, const View& a, const View& b, bool accumulate) {
  if (onednn::matmul(out, a, b, accumulate)) return;
  if (out.dtype == float64) return eigen_batch<double>(out, a, b, accumulate);
  if (out.dtype == float32) return eigen_batch<float>(out, a, b, accumulate);
  // A product of 16-bit values is exact in FP32, so this has a tensor core's numerics: FP32 sums and one rounding.
  const Widened wide_out(out, accumulate);
  matmul(wide_out.view, Widened(a, true).view, Widened(b, true).view, accumulate);
  round_array(Line(out.data, out.dtype), wide_out.values.data(), out.shape.numel());
}

}  // namespace halfstep::kernels::cpu
