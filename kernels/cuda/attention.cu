// A warp takes one query or, for dk and dv, one key. Its lanes share out the keys to find the scores, which pass
// through a workspace, and then the columns to combine rows by them. The formulas are in shared/attention.h.
#include "halfstep/kernels/cuda/launch.cuh"

namespace halfstep::kernels::cuda {
namespace {

using detail::convert;

/// Row `row` of a head's matrices, which have `rows` each.
template <class Stored, class T = detail::Wide<Stored>>
struct Warp {
  __device__ Warp(const Attention& job, std::int64_t rows)
      : index(first_item() / warp_threads),
        head(index / rows),
        row(index % rows),
        b(head / job.heads),
        h(head % job.heads) {}

  __device__ Stored* at(const Heads& heads, std::int64_t r) const {
    return static_cast<Stored*>(heads.data) + heads.offset(b, h, r);
  }

  /// This row of `own` with row `other` of `others`.
  __device__ T dot(const Heads& own, const Heads& others, std::int64_t other, std::int64_t depth) const {
    const Stored* x = at(own, row);
    const Stored* y = at(others, other);
    T total = 0;
    for (; depth > 0; --depth, x += own.strides[3], y += others.strides[3]) total += convert<T>(*x) * convert<T>(*y);
    return total;
  }

  /// This row of `out` = factor times the sum of `count` rows of `source`, with weights that lie `stride` apart.
  __device__ void combine(const Heads& out, const Heads& source, std::int64_t depth, const T* weights,
                          std::int64_t stride, std::int64_t count, T factor) const {
    for (std::int64_t d = lane; d < depth; d += warp_threads) {
      const Stored* x = at(source, 0) + d * source.strides[3];
      T total = 0;
      for (std::int64_t j = 0; j < count; ++j, x += source.strides[2]) total += weights[j * stride] * convert<T>(*x);
      at(out, row)[d * out.strides[3]] = convert<Stored>(factor * total);
    }
  }

  __device__ T score(const Attention& job, std::int64_t key) const {
    const auto element = [&](const Heads& heads) {
      return detail::load<T>(heads.data, heads.dtype, heads.offset(b, h, row) + key * heads.strides[3]);
    };
    if ((job.causal && key > row) || (job.visible.data != nullptr && element(job.visible) == 0)) return -INFINITY;
    return static_cast<T>(job.scale) * dot(job.q, job.k, key, job.depth) +
           (job.bias.data != nullptr ? element(job.bias) : 0);
  }

  __device__ void find_weights(const Attention& job, T* p) const {
    T largest = -INFINITY;
    for (std::int64_t j = lane; j < job.keys; j += warp_threads) {
      p[j] = score(job, j);
      largest = formula::Maximum()(largest, p[j]);
    }
    largest = fold_warp(largest, formula::Maximum());
    T total = 0;
    for (std::int64_t j = lane; j < job.keys; j += warp_threads) {
      p[j] = largest == -INFINITY ? 0 : std::exp(p[j] - largest);
      total += p[j];
    }
    total = fold_warp(total, formula::Add());
    for (std::int64_t j = lane; j < job.keys && total != 0; j += warp_threads) p[j] /= total;
  }

  std::int64_t index;
  std::int64_t head;
  std::int64_t row;
  std::int64_t b;
  std::int64_t h;
  int lane = static_cast<int>(threadIdx.x) % warp_threads;
};

/// Gives `out` or dq. It leaves p m in `all_p` and, in the backward pass, ds in `all_ds`.
template <class Stored, class T>
__global__ void queries_kernel(const __grid_constant__ Attention job, T* all_p, T* all_ds) {
  const Warp<Stored> warp(job, job.queries);
  if (warp.b >= job.batch) return;
  const std::int64_t first = warp.index * job.keys;
  T* p = all_p + first;
  warp.find_weights(job, p);
  if (job.g.data == nullptr) {
    for (std::int64_t j = warp.lane; j < job.keys; j += warp_threads) p[j] *= job.dropout.factor_at<T>(first + j);
    __syncwarp();
    return warp.combine(job.out, job.v, job.value_depth, p, 1, job.keys, 1);
  }

  T* ds = all_ds + first;
  T total = 0;
  for (std::int64_t j = warp.lane; j < job.keys; j += warp_threads) {
    ds[j] = warp.dot(job.g, job.v, j, job.value_depth);
    total += p[j] * job.dropout.factor_at<T>(first + j) * ds[j];
  }
  total = fold_warp(total, formula::Add());
  for (std::int64_t j = warp.lane; j < job.keys; j += warp_threads) {
    const T kept = p[j] * job.dropout.factor_at<T>(first + j);
    ds[j] = kept * ds[j] - p[j] * total;
    p[j] = kept;
  }
  __syncwarp();
  warp.combine(job.dq, job.k, job.depth, ds, 1, job.keys, static_cast<T>(job.scale));
}

template <class Stored, class T>
__global__ void keys_kernel(const __grid_constant__ Attention job, const T* all_p, const T* all_ds) {
  const Warp<Stored> warp(job, job.keys);
  if (warp.b >= job.batch) return;
  const std::int64_t first = warp.head * job.queries * job.keys + warp.row;
  warp.combine(job.dv, job.g, job.value_depth, all_p + first, job.keys, job.queries, 1);
  warp.combine(job.dk, job.q, job.depth, all_ds + first, job.keys, job.queries, static_cast<T>(job.scale));
}

}  // namespace

void CudaBackend::attend(const Attention& job) {
  detail::visit_floating(job.q.dtype, [&]<class Stored>(Stored /*stored*/) {
    using T = detail::Wide<Stored>;
    const bool is_backward = job.g.data != nullptr;
    const std::int64_t scores = job.batch * job.heads * job.queries * job.keys;
    const std::shared_ptr<void> memory = scratch((is_backward && job.ds == nullptr ? 2 : 1) * scores * sizeof(T));
    T* p = static_cast<T*>(memory.get());
    T* ds = job.ds != nullptr ? static_cast<T*>(job.ds) : p + scores;
    const auto blocks = [&](std::int64_t rows) {
      return ceil_div(job.batch * job.heads * rows * warp_threads, block_threads);
    };
    launch(*this, queries_kernel<Stored, T>, blocks(job.queries), block_threads, job, p, ds);
    if (is_backward) launch(*this, keys_kernel<Stored, T>, blocks(job.keys), block_threads, job, p, ds);
  });
}

}  // namespace halfstep::kernels::cuda
