// Attention without tensor cores: for FP32, very deep heads and older cards.
//
// A block takes 32 queries of a head or, for dk and dv, 32 keys. The scores pass through a workspace that stays in the
// cache. The formulas are in shared/attention.h.
#include "halfstep/kernels/cuda/ops/tile.cuh"

namespace halfstep::kernels::cuda {
namespace {

/// A block's head, and the first of its rows.
template <class Stored>
struct Place {
  __device__ Place(const Attention& job, unsigned tiles)
      : head(blockIdx.x / tiles),
        b(head / job.heads),
        h(head % job.heads),
        first(std::int64_t{blockIdx.x % tiles} * tile_rows) {}

  __device__ Matrix<Stored> whole(const Heads& heads, std::int64_t rows, std::int64_t columns) const {
    return {static_cast<Stored*>(heads.data) + heads.offset(b, h), rows, columns, heads.strides[2], heads.strides[3]};
  }
  template <class T>
  __device__ Matrix<T> scores(const Attention& job, T* all) const {
    return {all + head * job.queries * job.keys, job.queries, job.keys, job.keys, 1};
  }
  template <class T>
  __device__ Matrix<T> own_rows(const Matrix<T>& matrix) const {
    return matrix.part(first, 0, tile_rows, matrix.columns);
  }

  std::int64_t head;
  std::int64_t b;
  std::int64_t h;
  std::int64_t first;
};

/// The keys of one query are shared out among eight threads, a pack at a time.
template <class T>
class Query {
 public:
  template <class Stored>
  __device__ Query(const Attention& job, const Place<Stored>& place)
      : job_(job),
        b_(place.b),
        h_(place.h),
        row_(place.first + threadIdx.x / lanes),
        start_((place.head * job.queries + row_) * job.keys),
        end_(row_ < job.queries ? job.keys : 0) {}

  /// Turns scale q k' into p m and, in the backward pass, g v' into ds.
  __device__ void weigh(T* all_p, T* all_ds) const {
    T largest = -INFINITY;
    for (std::int64_t key = first_key(); key < end_; key += step) {
      for (const T s : scores(all_p, key).values) largest = formula::Maximum()(largest, s);
    }
    largest = fold_warp<lanes>(largest, formula::Maximum());
    if (largest == -INFINITY) largest = 0;

    T total = 0;
    T weighted = 0;
    for (std::int64_t key = first_key(); key < end_; key += step) {
      const Pack<T> s = scores(all_p, key);
      const Pack<T> dp = all_ds != nullptr ? dropped(load(all_ds, key), key) : Pack<T>{};
      Pack<T> e;
      for (int i = 0; i < size; ++i) {
        e.values[i] = std::exp(s.values[i] - largest);
        total += e.values[i];
        weighted += e.values[i] * dp.values[i];
      }
      store(all_p, key, e);
      if (all_ds != nullptr) store(all_ds, key, dp);
    }
    total = fold_warp<lanes>(total, formula::Add());
    const T inverse = total != 0 ? 1 / total : 0;
    const T expected = fold_warp<lanes>(weighted, formula::Add()) * inverse;

    for (std::int64_t key = first_key(); key < end_; key += step) {
      Pack<T> p = load(all_p, key);
      Pack<T> ds = all_ds != nullptr ? load(all_ds, key) : Pack<T>{};
      for (int i = 0; i < size; ++i) {
        p.values[i] *= inverse;
        ds.values[i] = p.values[i] * (ds.values[i] - expected);
      }
      store(all_p, key, dropped(p, key));
      if (all_ds != nullptr) store(all_ds, key, ds);
    }
  }

 private:
  static constexpr int lanes = block_threads / tile_rows;
  static constexpr int size = Pack<T>::size;
  static constexpr int step = lanes * size;
  static constexpr DType dtype = sizeof(T) == 8 ? DType::float64 : DType::float32;

  __device__ static std::int64_t first_key() { return threadIdx.x % lanes * size; }
  __device__ Pack<T> load(T* all, std::int64_t key) const {
    return Pack<T>::load({all, dtype}, start_ + key, end_ - key);
  }
  __device__ void store(T* all, std::int64_t key, const Pack<T>& pack) const {
    pack.store({all, dtype}, start_ + key, end_ - key);
  }

  __device__ Pack<T> elements(const Heads& heads, std::int64_t key, T absent) const {
    Pack<T> pack;
    for (T& value : pack.values) value = absent;
    if (heads.data == nullptr) return pack;
    detail::visit_dtype(heads.dtype, [&](auto stored) {
      const auto* row = static_cast<const decltype(stored)*>(heads.data) + heads.offset(b_, h_, row_);
      for (int i = 0; i < size; ++i) {
        pack.values[i] = detail::convert<T>(row[std::min(key + i, end_ - 1) * heads.strides[3]]);
      }
    });
    return pack;
  }

  __device__ Pack<T> scores(T* all_p, std::int64_t key) const {
    Pack<T> s = load(all_p, key);
    const Pack<T> bias = elements(job_.bias, key, 0);
    const Pack<T> visible = elements(job_.visible, key, 1);
    const std::int64_t seen = std::min(job_.keys_seen_by(row_), end_) - key;
    for (int i = 0; i < size; ++i) {
      s.values[i] = i < seen && visible.values[i] != 0 ? s.values[i] + bias.values[i] : -INFINITY;
    }
    return s;
  }

  __device__ Pack<T> dropped(Pack<T> pack, std::int64_t key) const {
    const DropoutMask& mask = job_.dropout;
    if (!mask.is_on()) return pack;
    if ((start_ + key) % size == 0) {
      const detail::Philox::Block bits = mask.philox((start_ + key) / size);
      for (int i = 0; i < size; ++i) pack.values[i] *= mask.factor_in<T>(bits, i);
    } else {
      for (int i = 0; i < size; ++i) pack.values[i] *= mask.factor_at<T>(start_ + key + i);
    }
    return pack;
  }

  const Attention& job_;
  std::int64_t b_;
  std::int64_t h_;
  std::int64_t row_;
  std::int64_t start_;
  std::int64_t end_;
};

/// Gives `out` or dq. It leaves p m in `all_p` and, in the backward pass, ds in `all_ds`.
template <class Stored, class T>
__global__ void __launch_bounds__(block_threads, 2)
    queries_kernel(const __grid_constant__ Attention job, unsigned tiles, T* all_p, T* all_ds) {
  __shared__ Stage<T> stage;
  const Place<Stored> my(job, tiles);
  const auto of_queries = [&](const Heads& heads, std::int64_t depth) {
    return my.own_rows(my.whole(heads, job.queries, depth));
  };
  const Matrix<Stored> k = my.whole(job.k, job.keys, job.depth);
  const Matrix<Stored> v = my.whole(job.v, job.keys, job.value_depth);
  const Matrix<T> p = my.own_rows(my.scores(job, all_p));
  const Matrix<T> ds = all_ds != nullptr ? my.own_rows(my.scores(job, all_ds)) : p;
  const auto scale = static_cast<T>(job.scale);

  multiply(stage, p, of_queries(job.q, job.depth), k.transposed(), scale);
  if (all_ds != nullptr) multiply(stage, ds, of_queries(job.g, job.value_depth), v.transposed(), T(1));
  Query<T>(job, my).weigh(all_p, all_ds);
  __syncthreads();
  if (all_ds != nullptr) {
    multiply(stage, of_queries(job.dq, job.depth), ds, k, scale);
  } else {
    multiply(stage, of_queries(job.out, job.value_depth), p, v, T(1));
  }
}

/// The grid's first row gives dv, and its second dk.
template <class Stored, class T>
__global__ void __launch_bounds__(block_threads)
    keys_kernel(const __grid_constant__ Attention job, unsigned tiles, T* all_p, T* all_ds) {
  __shared__ Stage<T> stage;
  const Place<Stored> my(job, tiles);
  const bool is_dv = blockIdx.y == 0;
  const std::int64_t depth = is_dv ? job.value_depth : job.depth;
  multiply(stage, my.own_rows(my.whole(is_dv ? job.dv : job.dk, job.keys, depth)),
           my.own_rows(my.scores(job, is_dv ? all_p : all_ds).transposed()),
           my.whole(is_dv ? job.g : job.q, job.queries, depth), static_cast<T>(is_dv ? 1 : job.scale));
}

}  // namespace

void CudaBackend::attend(const Attention& job) {
  if (has_flash_attention(job.q.dtype, std::max(job.depth, job.value_depth), job.order())) return flash_attention(job);
  detail::visit_floating(job.q.dtype, [&]<class Stored>(Stored /*stored*/) {
    using T = detail::Wide<Stored>;
    const bool is_backward = job.g.data != nullptr;
    const std::int64_t heads = job.batch * job.heads;
    const std::int64_t scores = heads * job.queries * job.keys;
    const std::shared_ptr<void> memory = scratch((is_backward && job.ds == nullptr ? 2 : 1) * scores * sizeof(T));
    T* p = static_cast<T*>(memory.get());
    T* ds = is_backward && job.ds == nullptr ? p + scores : static_cast<T*>(job.ds);
    auto tiles = static_cast<unsigned>(ceil_div(job.queries, tile_rows));
    launch(*this, queries_kernel<Stored, T>, heads * tiles, block_threads, job, tiles, p, ds);
    tiles = static_cast<unsigned>(ceil_div(job.keys, tile_rows));
    if (is_backward) launch(*this, keys_kernel<Stored, T>, dim3(heads * tiles, 2), block_threads, job, tiles, p, ds);
  });
}

}  // namespace halfstep::kernels::cuda
