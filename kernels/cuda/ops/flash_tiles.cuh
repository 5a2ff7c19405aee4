// What the kernels of flash_attention.cu bring into shared memory. A block owns 64 queries of a head, or 64 keys, with
// 16 for each warp, and meets the other kind 32 at a time.
#pragma once

#include "halfstep/kernels/cuda/ops/tensor_cores.cuh"
#include "halfstep/kernels/shared/attention.h"

namespace halfstep::kernels::cuda::flash {

inline constexpr int threads = 4 * warp_threads;
inline constexpr int own_rows = 4 * warp_rows;
inline constexpr int other_rows = 32;

/// The head of a block, and the first of its own rows.
struct Place {
  __device__ Place(const Attention& job, unsigned tiles)
      : head(blockIdx.x / tiles),
        b(head / job.heads),
        h(head % job.heads),
        first(std::int64_t{blockIdx.x % tiles} * own_rows) {}

  /// Within the block, one of this lane's two rows.
  __device__ static int row(int half) {
    return static_cast<int>(threadIdx.x) / warp_threads * warp_rows + Sums<8>::row_of(half);
  }

  std::int64_t head;
  std::int64_t b;
  std::int64_t h;
  std::int64_t first;
};

/// One head's q, k, v or the like.
template <class Stored, int Depth>
class Matrix {
 public:
  using Row = SharedRow<Stored, Depth>;

  __device__ Matrix(const Heads& heads, const Place& place, std::int64_t rows, std::int64_t columns)
      : data_(static_cast<Stored*>(heads.data) + heads.offset(place.b, place.h)),
        row_stride_(heads.strides[2]),
        column_stride_(heads.strides[3]),
        rows_(rows),
        columns_(static_cast<int>(columns)),
        is_packed_(column_stride_ == 1 && (row_stride_ | columns) % 8 == 0 &&
                   reinterpret_cast<std::uintptr_t>(data_) % 16 == 0) {}

  /// With zeros beyond its edges.
  __device__ void fetch(Row* to, std::int64_t first, int count = other_rows) const {
    for (int pack = static_cast<int>(threadIdx.x); pack < count * (Depth / 8); pack += threads) {
      const int row = pack / (Depth / 8);
      const int column = pack % (Depth / 8) * 8;
      const Stored* from = data_ + (first + row) * row_stride_ + column * column_stride_;
      const int present = first + row < rows_ ? columns_ - column : 0;
      Stored* place = to[row].values + column;
      *reinterpret_cast<int4*>(place) = is_packed_ && present > 0 ? *reinterpret_cast<const int4*>(from) : int4{};
      for (int i = 0; !is_packed_ && i < min(present, 8); ++i) place[i] = from[i * column_stride_];
    }
  }

  /// This warp's own rows, by way of `spare`, which has room for the block's.
  __device__ Operand<Depth> own(const Place& place, Row* spare) const {
    fetch(spare, place.first, own_rows);
    __syncthreads();
    const Operand<Depth> operand = load_operand(spare + threadIdx.x / warp_threads * warp_rows);
    __syncthreads();
    return operand;
  }

  __device__ void store(const Place& place, const Sums<Depth>& sums, float factor) const {
#pragma unroll
    for (int slot = 0; slot < sums.size; slot += 2) {
      const std::int64_t row = place.first + place.row(sums.half_of(slot));
      const int column = sums.column_of(slot);
      if (row >= rows_ || column >= columns_) continue;
      Stored* to = data_ + row * row_stride_ + column * column_stride_;
      const Stored low = Stored::round(factor * sums.values[slot]);
      const Stored high = Stored::round(factor * sums.values[slot + 1]);
      if (is_packed_) {
        *reinterpret_cast<std::uint32_t*>(to) = low.bits | std::uint32_t{high.bits} << 16;
      } else {
        *to = low;
        if (column + 1 < columns_) to[column_stride_] = high;
      }
    }
  }

 private:
  Stored* data_;
  std::int64_t row_stride_;
  std::int64_t column_stride_;
  std::int64_t rows_;
  int columns_;
  bool is_packed_;
};

/// What is known of a tile's scores before its matmul: the bias, the masks and, for a second derivative, us. A thread
/// fetches eight keys of a query at a time, since that is what one Philox block serves.
template <int Queries, int Keys, int Order>
class Masks {
 public:
  __device__ void fetch(const Attention& job, const Place& place, std::int64_t first_query, std::int64_t first_key) {
    for (int pack = static_cast<int>(threadIdx.x); pack < Queries * Keys / 8; pack += threads) {
      const int row = pack / (Keys / 8);
      const int column = pack % (Keys / 8) * 8;
      const std::int64_t query = first_query + row;
      const std::int64_t key = first_key + column;
      const int count =
          query < job.queries ? static_cast<int>(std::clamp<std::int64_t>(job.keys_seen_by(query) - key, 0, 8)) : 0;
      const auto read = [&](const Heads& heads, const auto& use) {
        detail::visit_dtype(heads.dtype, [&](auto stored) {
          const auto* from = static_cast<const decltype(stored)*>(heads.data) + heads.offset(place.b, place.h, query);
          for (int i = 0; i < count; ++i) use(i, detail::convert<float>(from[(key + i) * heads.strides[3]]));
        });
      };
      unsigned seen = (1U << count) - 1;
      if (job.visible.data != nullptr)
        read(job.visible, [&](int i, float value) { seen &= ~((value == 0 ? 1U : 0U) << i); });
      if (job.bias.data != nullptr) read(job.bias, [&](int i, float value) { added_[0][row][column + i] = value; });
      if (Order == 2 && job.us.data != nullptr)
        read(job.us, [&](int i, float value) { added_[Order / 2][row][column + i] = value; });
      const std::int64_t index = (place.head * job.queries + query) * job.keys + key;
      bits_[row][column / 8] = seen | (count > 0 ? kept_from(job.dropout, index) : 0) << 8;
    }
  }

  __device__ bool is_seen(int query, int key) const { return (bits_[query][key / 8] >> key % 8 & 1) != 0; }
  __device__ bool is_kept(int query, int key) const { return (bits_[query][key / 8] >> key % 8 & 0x100) != 0; }
  __device__ float bias(int query, int key) const { return added_[0][query][key]; }
  __device__ float us(int query, int key) const { return added_[Order / 2][query][key]; }

 private:
  /// A bit for each of eight elements, which may lie in two blocks.
  __device__ static unsigned kept_from(const DropoutMask& mask, std::int64_t index) {
    if (!mask.is_on()) return 0xff;
    unsigned kept = 0;
    for (int block = 0; block < (index % 8 == 0 ? 1 : 2); ++block) {
      const detail::Philox::Block words = mask.philox(index / 8 + block);
#pragma unroll
      for (int i = 0; i < 8; ++i) kept |= (mask.keeps(words, i) ? 1U : 0U) << (8 * block + i);
    }
    return kept >> index % 8 & 0xff;
  }

  float added_[Order / 2 + 1][Queries][Keys + 1];
  std::uint16_t bits_[Queries][Keys / 8];
};

}  // namespace halfstep::kernels::cuda::flash
