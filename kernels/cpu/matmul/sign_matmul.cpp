// The method of the four Russians (Arlazarov et al., 1970). Four elements of a have only 16 signed sums. Once those are
// in a table, four signs of b choose one of them, so that one addition does the work of four multiply-adds.
#include "halfstep/kernels/cpu/matmul/sign_matmul.h"

#include <atomic>
#include <cmath>

#include "halfstep/kernels/cpu/matmul/sign_tables.h"

namespace halfstep::kernels::cpu {
namespace {

/// Packs all of b, and then makes the result a tile at a time. It gives up if b has another magnitude anywhere.
template <Isa Set>
bool multiply_in_tiles(const Matmul& matmul, float magnitude) {
  using Tile = sign_tables::SignTile<Set>;
  using Block = sign_tables::SignBlock;
  const Matrix& b = matmul.b;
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

  share_out(ceil_div(matmul.a.rows, Tile::rows) * across, [&](std::int64_t i) {
    const Matmul part = matmul.block(i / across * Tile::rows, i % across * Block::columns, Tile::rows, Block::columns);
    compiled_for<Set>([&](auto /*set*/) {
      Tile tile;
      tile.multiply(part, blocks.data() + i % across * depth, magnitude);
    });
  });
  return true;
}

}  // namespace

bool multiply_by_signs(const Matmul& matmul) {
  const Matrix& b = matmul.b;
  if (matmul.out.dtype == float64 || matmul.out.column_stride != 1 || matmul.a.column_stride != 1) return false;
  if (std::min({matmul.a.rows, b.rows, b.columns}) < 64) return false;
  // An ordinary matrix shows itself at once.
  const auto magnitude_at = [&](std::int64_t i) { return std::abs(detail::load<float>(b.row(i).data(), b.dtype, 0)); };
  const float magnitude = magnitude_at(0);
  if (magnitude == 0 || std::isinf(magnitude) || magnitude_at(1) != magnitude) return false;
#ifdef __x86_64__
  if (isa() == Isa::avx512) return multiply_in_tiles<Isa::avx512>(matmul, magnitude);
  if (isa() == Isa::avx2) return multiply_in_tiles<Isa::avx2>(matmul, magnitude);
#endif
  return multiply_in_tiles<Isa::portable>(matmul, magnitude);
}

}  // namespace halfstep::kernels::cpu
