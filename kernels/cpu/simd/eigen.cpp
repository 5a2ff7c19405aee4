// The build names the table (HALFSTEP_EIGEN_TABLE) and gives each copy of Eigen its own namespace, since the linker
// would otherwise mix functions compiled for different instruction sets.
#include "halfstep/kernels/cpu/simd/eigen.h"

#include <Eigen/Core>

namespace halfstep::kernels::cpu {
namespace {

constexpr std::int64_t width = 64;
using Block = Eigen::Array<float, width, 1>;

// Eigen 3.4 stops short of FP32's ends: its exp(-inf) is 3e-39, so that a masked key would still be seen, its exp(88.5)
// is infinite with AVX-512, and its log is never below -87.3. For it, such arguments are moved into range and their
// results moved back.
constexpr bool has_full_range = EIGEN_VERSION_AT_LEAST(3, 4, 90);

auto array(float* data, std::int64_t count) { return Eigen::Map<Eigen::ArrayXf>(data, count); }
auto array(const float* data, std::int64_t count) { return Eigen::Map<const Eigen::ArrayXf>(data, count); }

// Eigen leaves the elements beside whole, aligned vectors to the C library, whose last bit may differ. A block of a
// fixed size has none, wherever it lies, so a result does not depend on its element's place.
template <class Function>
void in_blocks(float* out, const float* in, std::int64_t count, const Function& function) {
  const std::int64_t whole = count / width * width;
  for (std::int64_t i = 0; i < whole; i += width) {
    Eigen::Map<Block>(out + i) = function(Eigen::Map<const Block>(in + i));
  }
  if (whole == count) return;
  Block last = Block::Ones();
  last.head(count - whole) = array(in + whole, count - whole);
  array(out + whole, count - whole) = Block(function(last)).head(count - whole);
}

Block exp_by_moving(const Block& x) {
  const Block moved = (x < -87).select(x + 32, (x > 87).select(x - 32, x));
  const Block y = moved.exp();
  return (x < -87).select(y * std::exp(-32.0F), (x > 87).select(y * std::exp(32.0F), y));
}

void vector_exp(float* out, const float* in, std::int64_t count) {
  if constexpr (has_full_range) return in_blocks(out, in, count, [](const auto& x) { return x.exp(); });
  in_blocks(out, in, count, exp_by_moving);
}

void vector_expm1(float* out, const float* in, std::int64_t count) {
  if constexpr (has_full_range) return in_blocks(out, in, count, [](const auto& x) { return x.expm1(); });
  in_blocks(out, in, count,
            [](const Block& x) -> Block { return (x > 87).select(exp_by_moving(x), Block(x.expm1())); });
}

void vector_log(float* out, const float* in, std::int64_t count) {
  if constexpr (has_full_range) return in_blocks(out, in, count, [](const auto& x) { return x.log(); });
  in_blocks(out, in, count, [](const Block& x) -> Block {
    const Block moved = (x < 0x1p-126F).select(x * 0x1p24F, x);
    const Block y = moved.log();
    return (x < 0x1p-126F).select(y - std::log(0x1p24F), y);
  });
}

template <auto Function>
void vector_form(float* out, const float* in, std::int64_t count) {
  in_blocks(out, in, count, Function);
}

constexpr auto tanh_of = [](const auto& x) { return x.tanh(); };
constexpr auto sin_of = [](const auto& x) { return x.sin(); };
constexpr auto cos_of = [](const auto& x) { return x.cos(); };
constexpr auto log1p_of = [](const auto& x) { return x.log1p(); };

}  // namespace

const EigenRoutines HALFSTEP_EIGEN_TABLE = {
    // Up to 3.4 the version had a third, leading part.
    EIGEN_MAJOR_VERSION < 5 ? EIGEN_WORLD_VERSION : EIGEN_MAJOR_VERSION,
    EIGEN_MAJOR_VERSION < 5 ? EIGEN_MAJOR_VERSION : EIGEN_MINOR_VERSION,
    vector_exp,
    vector_log,
    vector_form<tanh_of>,
    vector_form<sin_of>,
    vector_form<cos_of>,
    vector_expm1,
    vector_form<log1p_of>};

}  // namespace halfstep::kernels::cpu
