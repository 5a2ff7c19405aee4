// The build names the table (HALFSTEP_EIGEN_TABLE) and gives each copy of Eigen its own namespace, since the linker
// would otherwise mix functions compiled for different instruction sets.
#include "halfstep/kernels/cpu/eigen.h"

#include <Eigen/Core>

namespace halfstep::kernels::cpu {
namespace {

auto array(float* data, std::int64_t count) { return Eigen::Map<Eigen::ArrayXf>(data, count); }
auto array(const float* data, std::int64_t count) { return Eigen::Map<const Eigen::ArrayXf>(data, count); }

// Eigen leaves the elements beside whole, aligned vectors to the C library, whose last bit may differ. Going through
// a full aligned block keeps a result from depending on where its element lies.
template <class Function>
void in_blocks(float* out, const float* in, std::int64_t count, const Function& function) {
  constexpr std::int64_t width = 64;
  Eigen::Array<float, width, 1> block = Eigen::Array<float, width, 1>::Ones();
  for (std::int64_t i = 0; i < count; i += width) {
    const std::int64_t size = count - i < width ? count - i : width;
    block.head(size) = array(in + i, size);
    const Eigen::Array<float, width, 1> result = function(block);
    array(out + i, size) = result.head(size);
  }
}

void vector_exp(float* out, const float* in, std::int64_t count) {
  in_blocks(out, in, count, [](const auto& x) { return x.exp(); });
}

void vector_log(float* out, const float* in, std::int64_t count) {
  in_blocks(out, in, count, [](const auto& x) { return x.log(); });
}

void vector_tanh(float* out, const float* in, std::int64_t count) {
  in_blocks(out, in, count, [](const auto& x) { return x.tanh(); });
}

template <class T>
void add_product(const Matrix<T>& out, const Matrix<const T>& a, const Matrix<const T>& b) {
  using Rows = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  using Stride = Eigen::OuterStride<>;
  const auto with_operand = [](const Matrix<const T>& m, const auto& use) {
    using Operand = Eigen::Map<const Rows, Eigen::Unaligned, Stride>;
    if (m.column_stride == 1) return use(Operand(m.data, m.rows, m.columns, Stride(m.row_stride)));
    return use(Operand(m.data, m.columns, m.rows, Stride(m.column_stride)).transpose());
  };
  Eigen::Map<Rows, Eigen::Unaligned, Stride> result(out.data, out.rows, out.columns, Stride(out.row_stride));
  with_operand(
      a, [&](const auto& left) { with_operand(b, [&](const auto& right) { result.noalias() += left * right; }); });
}

}  // namespace

const EigenRoutines HALFSTEP_EIGEN_TABLE = {
    // Up to 3.4 the version had a third, leading part.
    EIGEN_MAJOR_VERSION < 5 ? EIGEN_WORLD_VERSION : EIGEN_MAJOR_VERSION,
    EIGEN_MAJOR_VERSION < 5 ? EIGEN_MAJOR_VERSION : EIGEN_MINOR_VERSION,
    vector_exp,
    vector_log,
    vector_tanh,
    add_product<float>,
    add_product<double>};

}  // namespace halfstep::kernels::cpu
