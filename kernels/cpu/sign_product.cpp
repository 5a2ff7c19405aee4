// The method of the four Russians (Arlazarov et al., 1970). Four elements of a have only 16 signed sums. Once those are
// in a table, four signs of b choose one of them, so that one addition does the work of four multiply-adds.
#include "halfstep/kernels/cpu/sign_product.h"

#include <atomic>
#include <cmath>

#include "halfstep/kernels/cpu/sign_tables.h"
#include "halfstep/kernels/probing.h"

#ifdef __x86_64__
#include "halfstep/kernels/cpu/sign_registers.h"
#include "halfstep/kernels/cpu/sign_words.h"
#endif

namespace halfstep::kernels::cpu {
namespace {

/// Packs all of b, and then makes the result a tile at a time. It gives up if b has another magnitude anywhere.
template <Isa Set, class Tile>
bool multiply_in_tiles(const Product& product, float magnitude) {
  using Block = typename Tile::Block;
  const Matrix& b = product.b;
  const std::int64_t depth = ceil_div(b.rows, Block::rows);
  const std::int64_t across = ceil_div(b.columns, Block::columns);
  const Workspace<Block> blocks(across * depth);
  std::atomic<bool> are_signs = true;
  share_out(across * depth, [&](std::int64_t i) {
    const Matrix block = b.block(i % depth * Block::rows, i / depth * Block::columns, Block::rows, Block::columns);
    compiled_for<Set>([&](auto set) {
      if (are_signs && !blocks.data()[i].template pack<set>(block, magnitude)) are_signs = false;
    });
  });
  if (!are_signs) return false;

  share_out(ceil_div(product.a.rows, Tile::rows) * across, [&](std::int64_t i) {
    const Product part =
        product.block(i / across * Tile::rows, i % across * Block::columns, Tile::rows, Block::columns);
    compiled_for<Set>([&](auto /*set*/) {
      Tile tile;
      tile.multiply(part, blocks.data() + i % across * depth, magnitude);
    });
  });
  return true;
}

}  // namespace

bool multiply_by_signs(const Product& product) {
  const Matrix& b = product.b;
  if (product.out.dtype == float64 || product.out.column_stride != 1 || product.a.column_stride != 1) return false;
  if (std::min({product.a.rows, b.rows, b.columns}) < 64) return false;
  // An ordinary matrix shows itself at once.
  const auto magnitude_at = [&](std::int64_t i) { return std::abs(detail::load<float>(b.row(i).data(), b.dtype, 0)); };
  const float magnitude = magnitude_at(0);
  if (magnitude == 0 || std::isinf(magnitude) || magnitude_at(1) != magnitude) return false;
#ifdef __x86_64__
  if (Probing::is_on() && product.out.dtype == bfloat16 && isa() == Isa::avx512 &&
      __builtin_cpu_supports("avx512vnni")) {
    return multiply_in_tiles<Isa::avx512, sign_words::SignTile>(product, magnitude);
  }
  if (isa() == Isa::avx512) return multiply_in_tiles<Isa::avx512, sign_registers::SignTile>(product, magnitude);
  if (isa() == Isa::avx2) return multiply_in_tiles<Isa::avx2, sign_tables::SignTile<Isa::avx2>>(product, magnitude);
#endif
  return multiply_in_tiles<Isa::portable, sign_tables::SignTile<Isa::portable>>(product, magnitude);
}

}  // namespace halfstep::kernels::cpu
