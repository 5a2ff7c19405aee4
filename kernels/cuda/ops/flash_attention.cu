// Attention and its first two derivatives on tensor cores, after FlashAttention-2 (Dao, arXiv 2307.08691). The scores
// exist only a tile at a time, in registers, so memory is linear in the length. The formulas are in shared/attention.h.
//
// A derivative takes two launches. Blocks that own queries sum over the keys, and blocks that own keys sum over the
// queries. Both compute the scores, and in return nothing is added with atomics, and every run has the same bits.
#include "halfstep/kernels/cuda/ops/flash_tiles.cuh"

namespace halfstep::kernels::cuda {
namespace flash {
namespace {

using Tile = Sums<other_rows>;

/// A softmax that sees its row a tile at a time. It keeps sums of e = exp(s - largest) times other values, which are
/// rescaled whenever a larger score turns up. Four lanes share a row.
template <int Count>
struct OnlineSoftmax {
  /// It returns the factor for whatever else has been summed so far.
  __device__ float meet(const Tile& scores, int half) {
    float top = largest;
#pragma unroll
    for (int slot = 0; slot < Tile::size; ++slot) {
      if (Tile::half_of(slot) == half) top = fmaxf(top, scores.values[slot]);  // A NaN spoils the sums instead.
    }
    top = fold_warp<4>(top, [](float a, float b) { return fmaxf(a, b); });
    const float factor = largest == top ? 1 : std::exp(largest - top);
    largest = top;
    for (float& sum : sums) sum *= factor;
    return factor;
  }

  __device__ float shift() const { return largest == -INFINITY ? 0 : largest; }
  __device__ float total(int k) const { return fold_warp<4>(sums[k], formula::Add()); }
  /// A query that sees no key gets zeros.
  __device__ float inverse() const {
    const float all = total(0);
    return all != 0 ? 1 / all : 0;
  }

  float largest = -INFINITY;
  float sums[Count] = {};
};

template <class SomeMasks>
__device__ float score_of(const Attention& job, const SomeMasks& masks, int query, int key, float dot) {
  if (!masks.is_seen(query, key)) return -INFINITY;
  return static_cast<float>(job.scale) * dot + (job.bias.data != nullptr ? masks.bias(query, key) : 0);
}

template <class SomeMasks>
__device__ float dropout_of(const Attention& job, const SomeMasks& masks, int query, int key) {
  return masks.is_kept(query, key) ? static_cast<float>(job.dropout.factor) : 0;
}

template <class Stored, int Depth>
__global__ void __launch_bounds__(threads) forward_kernel(const __grid_constant__ Attention job, unsigned tiles) {
  using Of = Matrix<Stored, Depth>;
  __shared__ typename Of::Row rows[2 * other_rows];
  __shared__ Masks<own_rows, other_rows, 0> masks;
  auto* const k = rows;
  auto* const v = rows + other_rows;
  const Place my(job, tiles);
  const Of all_k(job.k, my, job.keys, job.depth);
  const Of all_v(job.v, my, job.keys, job.value_depth);
  const Operand<Depth> q = Of(job.q, my, job.queries, job.depth).own(my, rows);

  constexpr bool is_fp16 = std::is_same_v<Stored, detail::Half>;
  constexpr float lift = is_fp16 ? 0x1p14 : 1;  // It keeps small weights out of the subnormals.
  Sums<Depth> out;
  OnlineSoftmax<1> softmax[2];
  for (std::int64_t key = 0; key < job.keys_seen_by(my.first + own_rows - 1); key += other_rows) {
    all_k.fetch(k, key);
    all_v.fetch(v, key);
    masks.fetch(job, my, my.first, key);
    __syncthreads();
    Tile s;
    add_dots(s, q, k);
    s.for_each([&](float& value, int half, int column) { value = score_of(job, masks, my.row(half), column, value); });
    const float factors[2] = {softmax[0].meet(s, 0), softmax[1].meet(s, 1)};
    out.for_each([&](float& value, int half, int /*column*/) { value *= factors[half]; });
    s.for_each([&](float& value, int half, int column) {
      const float e = std::exp(value - softmax[half].shift());
      softmax[half].sums[0] += e;
      value = e * (masks.is_kept(my.row(half), column) ? lift : 0);
    });
    add_product<is_fp16 ? 2 : 3>(out, s, v);
    __syncthreads();
  }
  const float inverses[2] = {softmax[0].inverse(), softmax[1].inverse()};
  out.for_each([&](float& value, int half, int /*column*/) { value *= inverses[half]; });
  Of(job.out, my, job.queries, job.value_depth).store(my, out, static_cast<float>(job.dropout.factor) / lift);
}

/// What a derivative needs of a query's whole row. The blocks that own keys get it from those that own queries.
struct RowSums {
  float shift;
  float inverse;
  float dp;       ///< sum(p dp)
  float s_rate;   ///< sum(p ~s)
  float dp_rate;  ///< sum(~p dp + p ~dp)
};

/// A tile of each quantity. The rates, with ~ in the formulas, are for the second derivative.
template <int Order>
struct Tiles {
  /// From the matmuls' results to s, dp, ~s and ~dp. The tiles' rows are queries or, if `Turned`, keys.
  template <bool Turned, class SomeMasks>
  __device__ void apply_masks(const Attention& job, const SomeMasks& masks) {
#pragma unroll
    for (int i = 0; i < Tile::size; ++i) {
      const int query = Turned ? Tile::column_of(i) : Place::row(Tile::half_of(i));
      const int key = Turned ? Place::row(Tile::half_of(i)) : Tile::column_of(i);
      m.values[i] = dropout_of(job, masks, query, key);
      s.values[i] = score_of(job, masks, query, key, s.values[i]);
      dp.values[i] *= m.values[i];
      if (Order == 1) continue;
      const float moved =
          static_cast<float>(job.scale) * s_rate.values[i] + (job.us.data != nullptr ? masks.us(query, key) : 0);
      s_rate.values[i] = masks.is_seen(query, key) ? moved : 0;
      dp_rate.values[i] *= m.values[i];
    }
  }

  /// From those to p m, ds, ~p m and ~ds, in the same places. `row_of(slot)` gives an element's `RowSums`.
  template <class RowOf>
  __device__ void weigh(const RowOf& row_of) {
#pragma unroll
    for (int i = 0; i < Tile::size; ++i) {
      const RowSums& row = row_of(i);
      const float p = std::exp(s.values[i] - row.shift) * row.inverse;
      const float excess = dp.values[i] - row.dp;
      const float p_rate = p * (s_rate.values[i] - row.s_rate);
      s.values[i] = p * m.values[i];
      dp.values[i] = p * excess;
      s_rate.values[i] = p_rate * m.values[i];
      dp_rate.values[i] = p_rate * excess + p * (dp_rate.values[i] - row.dp_rate);
    }
  }

  __device__ Tile& pm() { return s; }
  __device__ Tile& ds() { return dp; }
  __device__ Tile& pm_rate() { return s_rate; }
  __device__ Tile& ds_rate() { return dp_rate; }

  Tile s;
  Tile dp;
  Tile s_rate;
  Tile dp_rate;
  Tile m;
};

/// Gives dq and ds or, in the second derivative, their rates and that of `out`. It goes over the keys twice, first for
/// the sums of each row.
template <class Stored, int Depth, int Order>
__global__ void __launch_bounds__(threads)
    queries_kernel(const __grid_constant__ Attention job, unsigned tiles, RowSums* all_sums) {
  using Of = Matrix<Stored, Depth>;
  __shared__ typename Of::Row rows[2 * Order * other_rows];
  __shared__ Masks<own_rows, other_rows, Order> masks;
  auto* const k = rows;
  auto* const v = rows + other_rows;
  auto* const uk = rows + 2 * (Order - 1) * other_rows;
  auto* const uv = uk + other_rows;
  const Place my(job, tiles);
  const Operand<Depth> q = Of(job.q, my, job.queries, job.depth).own(my, rows);
  const Operand<Depth> g = Of(job.g, my, job.queries, job.value_depth).own(my, rows);
  const Operand<Depth> uq = Order == 2 ? Of(job.uq, my, job.queries, job.depth).own(my, rows) : q;

  const auto tiles_at = [&](std::int64_t key) {
    __syncthreads();
    Of(job.k, my, job.keys, job.depth).fetch(k, key);
    Of(job.v, my, job.keys, job.value_depth).fetch(v, key);
    if (Order == 2) Of(job.uk, my, job.keys, job.depth).fetch(uk, key);
    if (Order == 2) Of(job.uv, my, job.keys, job.value_depth).fetch(uv, key);
    masks.fetch(job, my, my.first, key);
    __syncthreads();
    Tiles<Order> t;
    add_dots(t.s, q, k);
    add_dots(t.dp, g, v);
    if (Order == 2) {
      add_dots(t.s_rate, uq, k);
      add_dots(t.s_rate, q, uk);
      add_dots(t.dp_rate, g, uv);
    }
    t.template apply_masks<false>(job, masks);
    return t;
  };

  const std::int64_t seen = job.keys_seen_by(my.first + own_rows - 1);
  OnlineSoftmax<2 * Order> softmax[2];
  for (std::int64_t key = 0; key < seen; key += other_rows) {
    const Tiles<Order> t = tiles_at(key);
    softmax[0].meet(t.s, 0);
    softmax[1].meet(t.s, 1);
#pragma unroll
    for (int i = 0; i < Tile::size; ++i) {
      auto& row = softmax[Tile::half_of(i)];
      const float e = std::exp(t.s.values[i] - row.shift());
      const float terms[] = {1, t.dp.values[i], t.s_rate.values[i],
                             t.s_rate.values[i] * t.dp.values[i] + t.dp_rate.values[i]};
      for (int n = 0; n < 2 * Order; ++n) row.sums[n] += e * terms[n];
    }
  }
  RowSums sums[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float inverse = softmax[half].inverse();
    const auto mean = [&](int n) { return n < 2 * Order ? softmax[half].total(n % (2 * Order)) * inverse : 0; };
    sums[half] = {softmax[half].shift(), inverse, mean(1), mean(2), mean(3)};
    sums[half].dp_rate -= sums[half].s_rate * sums[half].dp;
    const std::int64_t query = my.first + my.row(half);
    if (query < job.queries && lane() % 4 == 0) all_sums[my.head * job.queries + query] = sums[half];
  }

  Sums<Depth> dq;
  Sums<Depth> out;
  for (std::int64_t key = 0; key < (job.ds != nullptr ? job.keys : seen); key += other_rows) {
    Tiles<Order> t = tiles_at(key);
    t.weigh([&](int slot) -> const RowSums& { return sums[Tile::half_of(slot)]; });
    Tile& of_bias = Order == 1 ? t.ds() : t.ds_rate();
    if (job.ds != nullptr) {
      of_bias.for_each([&](float value, int half, int column) {
        const std::int64_t query = my.first + my.row(half);
        if (query >= job.queries || key + column >= job.keys) return;
        static_cast<float*>(job.ds)[(my.head * job.queries + query) * job.keys + key + column] = value;
      });
    }
    add_product(dq, of_bias, k);
    if (Order == 1) continue;
    add_product(dq, t.ds(), uk);
    add_product(out, t.pm_rate(), v);
    add_product(out, t.pm(), uv);
  }
  Of(job.dq, my, job.queries, job.depth).store(my, dq, static_cast<float>(job.scale));
  if (Order == 2) Of(job.out, my, job.queries, job.value_depth).store(my, out, 1);
}

/// Gives dk and dv, or their rates. Its tiles are the transposes of those above.
template <class Stored, int Depth, int Order>
__global__ void __launch_bounds__(threads)
    keys_kernel(const __grid_constant__ Attention job, unsigned tiles, const RowSums* all_sums) {
  using Of = Matrix<Stored, Depth>;
  __shared__ typename Of::Row rows[(Order + 1) * other_rows];
  __shared__ Masks<other_rows, own_rows, Order> masks;
  __shared__ RowSums sums[other_rows];
  auto* const q = rows;
  auto* const g = rows + other_rows;
  auto* const uq = rows + Order * other_rows;
  const Place my(job, tiles);
  const Operand<Depth> k = Of(job.k, my, job.keys, job.depth).own(my, rows);
  const Operand<Depth> v = Of(job.v, my, job.keys, job.value_depth).own(my, rows);
  const Operand<Depth> uk = Order == 2 ? Of(job.uk, my, job.keys, job.depth).own(my, rows) : k;
  const Operand<Depth> uv = Order == 2 ? Of(job.uv, my, job.keys, job.value_depth).own(my, rows) : v;

  Sums<Depth> dk;
  Sums<Depth> dv;
  for (std::int64_t query = std::max<std::int64_t>(my.first - job.lookahead, 0); query < job.queries;
       query += other_rows) {
    Of(job.q, my, job.queries, job.depth).fetch(q, query);
    Of(job.g, my, job.queries, job.value_depth).fetch(g, query);
    if (Order == 2) Of(job.uq, my, job.queries, job.depth).fetch(uq, query);
    masks.fetch(job, my, query, my.first);
    if (const std::int64_t own = query + threadIdx.x; threadIdx.x < other_rows) {
      sums[threadIdx.x] = own < job.queries ? all_sums[my.head * job.queries + own] : RowSums{};
    }
    __syncthreads();
    Tiles<Order> t;
    add_dots(t.s, k, q);
    add_dots(t.dp, v, g);
    if (Order == 2) {
      add_dots(t.s_rate, k, uq);
      add_dots(t.s_rate, uk, q);
      add_dots(t.dp_rate, uv, g);
    }
    t.template apply_masks<true>(job, masks);
    t.weigh([&](int slot) -> const RowSums& { return sums[Tile::column_of(slot)]; });
    add_product(dk, Order == 1 ? t.ds() : t.ds_rate(), q);
    add_product(dv, Order == 1 ? t.pm() : t.pm_rate(), g);
    if (Order == 2) add_product(dk, t.ds(), uq);
    __syncthreads();
  }
  Of(job.dk, my, job.keys, job.depth).store(my, dk, static_cast<float>(job.scale));
  Of(job.dv, my, job.keys, job.value_depth).store(my, dv, 1);
}

template <class Stored, int Depth, int Order>
void launch_order(const CudaBackend& backend, const Attention& job) {
  const std::int64_t heads = job.batch * job.heads;
  auto tiles = static_cast<unsigned>(ceil_div(job.queries, own_rows));
  if constexpr (Order == 0) {
    launch(backend, forward_kernel<Stored, Depth>, heads * tiles, threads, job, tiles);
  } else {
    const std::shared_ptr<void> memory = backend.scratch(heads * job.queries * sizeof(RowSums));
    auto* sums = static_cast<RowSums*>(memory.get());
    launch(backend, queries_kernel<Stored, Depth, Order>, heads * tiles, threads, job, tiles, sums);
    tiles = static_cast<unsigned>(ceil_div(job.keys, own_rows));
    launch(backend, keys_kernel<Stored, Depth, Order>, heads * tiles, threads, job, tiles, sums);
  }
}

template <class Stored>
void launch_flash(const CudaBackend& backend, const Attention& job) {
  const bool is_narrow = std::max(job.depth, job.value_depth) <= 64;
  if (job.order() == 0)
    return is_narrow ? launch_order<Stored, 64, 0>(backend, job) : launch_order<Stored, 128, 0>(backend, job);
  if (job.order() == 1)
    return is_narrow ? launch_order<Stored, 64, 1>(backend, job) : launch_order<Stored, 128, 1>(backend, job);
  launch_order<Stored, 64, 2>(backend, job);
}

}  // namespace
}  // namespace flash

// A deeper head's operands and sums would not fit the registers.
bool CudaBackend::has_flash_attention(DType dtype, std::int64_t depth, int order) const {
  if (!is_16_bit(dtype) || depth > (order == 2 ? 64 : 128)) return false;
  const OnDevice current(index_);
  std::call_once(tensor_cores_asked_,
                 [&] { has_tensor_cores_ = has_tensor_cores(flash::forward_kernel<detail::Half, 64>); });
  return has_tensor_cores_;
}

void CudaBackend::flash_attention(const Attention& job) const {
  job.q.dtype == float16 ? flash::launch_flash<detail::Half>(*this, job)
                         : flash::launch_flash<detail::BFloat16>(*this, job);
}

}  // namespace halfstep::kernels::cuda
