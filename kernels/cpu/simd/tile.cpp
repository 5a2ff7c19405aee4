#include "halfstep/kernels/cpu/simd/tile.h"

#include "halfstep/kernels/cpu/simd/lanes.h"

namespace halfstep::kernels::cpu {
namespace {

template <Isa Set, class To, class From>
void convert_line(To* out, const From* in, std::int64_t count) {
  std::int64_t at = 0;
  for (; at + tile_side <= count; at += tile_side) convert_lanes<Set, tile_side>(out + at, in + at);
  for (; at + 8 <= count; at += 8) convert_lanes<Set, 8>(out + at, in + at);
  for (; at < count; ++at) out[at] = detail::convert<To>(in[at]);
}

/// Whether conversions can be inlined for all rows at once. Other tiles are rare.
template <class T>
bool has_dense_reals(const Tile& tile) {
  return std::is_same_v<T, float> && tile.first_row.is_dense() && detail::widened(tile.first_row.dtype()) == float32;
}

template <class Visitor>
void for_each_dense_row(const Tile& tile, const Visitor& visitor) {
  const auto walk = [&]<class Stored>(Stored /*stored*/) {
    with_isa([=, data = static_cast<Stored*>(tile.first_row.data())](auto set) {
      for (std::int64_t r = 0; r < tile.rows; ++r) visitor(set, data + r * tile.row_stride, r * tile.columns);
    });
  };
  const DType dtype = tile.first_row.dtype();
  dtype == float32 ? walk(float()) : (dtype == float16 ? walk(detail::Half()) : walk(detail::BFloat16()));
}

/// Each pass deals the two halves together like cards. Five passes turn a position's ten bits round by half.
template <class T>
void transpose_square(T* out, const T* in) {
  constexpr std::int64_t half = tile_side * tile_side / 2;
  static_assert(tile_side == 32);
  alignas(64) T spare[2 * half];
  for (T* to : {out, +spare, out, +spare, out}) {
    vector_for(0, half, [=](std::int64_t i) {
      to[2 * i] = in[i];
      to[2 * i + 1] = in[half + i];
    });
    in = to;
  }
}

}  // namespace

template <class T>
const T* Tile::read(T* buffer) const {
  if (is_one_run()) return first_row.read(rows * columns, buffer);
  if (row_stride == 1 && first_row.stride() > 1 && rows == tile_side && columns == tile_side) {
    alignas(64) T turned[tile_side * tile_side];
    transpose_square(
        buffer, Tile{StridedRun(first_row.data(), first_row.dtype()), first_row.stride(), rows, columns}.read(turned));
  } else if (has_dense_reals<T>(*this)) {
    for_each_dense_row(
        *this, [out = reinterpret_cast<float*>(buffer), count = columns](auto set, const auto* row, std::int64_t at) {
          convert_line<set>(out + at, row, count);
        });
  } else {
    for (T *row = buffer, *end = buffer + rows * columns; row < end; row += columns) {
      const T* values = first_row.from((row - buffer) / columns * row_stride).read(columns, row);
      if (values != row) std::copy_n(values, columns, row);
    }
  }
  return buffer;
}

template <class T>
void Tile::write(const T* values) const {
  if (is_one_run()) return first_row.write(rows * columns, values);
  if (has_dense_reals<T>(*this)) {
    return for_each_dense_row(
        *this, [in = reinterpret_cast<const float*>(values), count = columns](auto set, auto* row, std::int64_t at) {
          convert_line<set>(row, in + at, count);
        });
  }
  for (std::int64_t r = 0; r < rows; ++r) first_row.from(r * row_stride).write(columns, values + r * columns);
}

template const float* Tile::read(float*) const;
template const double* Tile::read(double*) const;
template const std::int64_t* Tile::read(std::int64_t*) const;
template void Tile::write(const float*) const;
template void Tile::write(const double*) const;
template void Tile::write(const std::int64_t*) const;

}  // namespace halfstep::kernels::cpu
