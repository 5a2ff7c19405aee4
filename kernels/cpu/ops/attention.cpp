// A thread takes one head at a time, whose scores stay in its cache. The formulas are in shared/attention.h.
#include <algorithm>
#include <limits>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/matmul/gemm.h"
#include "halfstep/kernels/cpu/ops/per_item.h"
#include "halfstep/kernels/cpu/simd/eigen.h"

namespace halfstep::kernels::cpu {
namespace {

template <class T>
class AttentionHead {
 public:
  /// Elements of memory that a head works in.
  static std::int64_t room(const Attention& job) {
    if (job.uq.data == nullptr) return 3 * job.queries * job.keys;
    return 5 * job.queries * job.keys + std::max(job.queries, job.keys) * std::max(job.depth, job.value_depth);
  }

  AttentionHead(const Attention& job, std::int64_t index, T* memory)
      : job_(job), index_(index), keys_(job.keys), size_(job.queries * job.keys), p_(memory), spare_(memory + size_) {}

  void forward() const {
    find_weights();
    drop(p_, p_);
    Matmul{of_queries(job_.out, job_.value_depth), scores(p_), of_keys(job_.v, job_.value_depth)}.run_on_this_thread();
  }

  void backward() const {
    const Matrix g = of_queries(job_.g, job_.value_depth);
    T* ds = place_of_ds();
    find_weights();
    Matmul{scores(ds), g, of_keys(job_.v, job_.value_depth).transposed()}.run_on_this_thread();
    T* kept = drop(spare_, p_);
    for (std::int64_t at = 0; at < size_; at += keys_) {
      T* row = ds + at;
      const T* row_kept = kept + at;
      const T total = row_sum([=](std::int64_t j) { return row_kept[j] * row[j]; });
      vector_for(0, keys_, [=, p = p_ + at](std::int64_t j) { row[j] = row_kept[j] * row[j] - p[j] * total; });
    }
    const std::int64_t depth = job_.depth;
    Matmul{of_keys(job_.dv, job_.value_depth), scores(kept).transposed(), g}.run_on_this_thread();
    Matmul{of_queries(job_.dq, depth), scores(ds), of_keys(job_.k, depth), false, job_.scale}.run_on_this_thread();
    Matmul{of_keys(job_.dk, depth), scores(ds).transposed(), of_queries(job_.q, depth), false, job_.scale}
        .run_on_this_thread();
  }

  void second_derivative() const {
    const Matrix q = of_queries(job_.q, job_.depth);
    const Matrix k = of_keys(job_.k, job_.depth);
    const Matrix v = of_keys(job_.v, job_.value_depth);
    const Matrix g = of_queries(job_.g, job_.value_depth);
    const Matrix uq = of_queries(job_.uq, job_.depth);
    const Matrix uk = of_keys(job_.uk, job_.depth);
    const Matrix uv = of_keys(job_.uv, job_.value_depth);
    T* mask = spare_;
    T* ds_rate = place_of_ds();
    T* ds = spare_ + 2 * size_;
    T* p_rate = spare_ + 3 * size_;

    find_weights();
    std::fill_n(mask, size_, T(1));
    drop(mask, mask);
    const bool has_us = job_.us.data != nullptr;
    for (std::int64_t query = 0; has_us && query < job_.queries; ++query) {
      scores(p_rate).row(query).write(keys_, of_queries(job_.us, keys_).row(query).read(keys_, ds));
    }
    Matmul{scores(p_rate), uq, k.transposed(), has_us, job_.scale}.run_on_this_thread();
    Matmul{scores(p_rate), q, uk.transposed(), true, job_.scale}.run_on_this_thread();
    Matmul{scores(ds), g, v.transposed()}.run_on_this_thread();
    Matmul{scores(ds_rate), g, uv.transposed()}.run_on_this_thread();
    for (std::int64_t at = 0; at < size_; at += keys_) {
      through_softmax(mask + at, p_ + at, p_rate + at, ds + at, ds_rate + at);
    }

    Matmul{of_keys(job_.dv, job_.value_depth), scores(p_rate).transposed(), g}.run_on_this_thread();
    run_with({of_queries(job_.out, job_.value_depth), scores(p_rate), v}, scores(p_), uv);
    run_with({of_queries(job_.dq, job_.depth), scores(ds_rate), k, false, job_.scale}, scores(ds), uk);
    run_with({of_keys(job_.dk, job_.depth), scores(ds_rate).transposed(), q, false, job_.scale},
             scores(ds).transposed(), uq);
  }

 private:
  static constexpr T hidden = -std::numeric_limits<T>::infinity();

  template <class Term>
  T row_sum(const Term& term) const {
    return vector_fold(keys_, T(0), formula::Add(), term);
  }

  /// One query's rows. (p, ~s, g v', g uv') become (p m, ~p m, ds, ~ds).
  void through_softmax(const T* m, T* p, T* p_rate, T* ds, T* ds_rate) const {
    const T mean_rate = row_sum([=](std::int64_t j) { return p[j] * p_rate[j]; });
    vector_for(0, keys_, [=](std::int64_t j) { p_rate[j] = p[j] * (p_rate[j] - mean_rate); });
    const T total = row_sum([=](std::int64_t j) { return p[j] * ds[j] * m[j]; });
    const T total_rate = row_sum([=](std::int64_t j) { return (p_rate[j] * ds[j] + p[j] * ds_rate[j]) * m[j]; });
    vector_for(0, keys_, [=](std::int64_t j) {
      const T centred = ds[j] * m[j] - total;
      ds_rate[j] = p_rate[j] * centred + p[j] * (ds_rate[j] * m[j] - total_rate);
      ds[j] = p[j] * centred;
      p[j] *= m[j];
      p_rate[j] *= m[j];
    });
  }

  /// Runs `first` with a b added to its product, and rounds the sum once.
  void run_with(const Matmul& first, const Matrix& a, const Matrix& b) const {
    const Matrix& out = first.out;
    T* sums = spare_ + 4 * size_;
    const Matrix wide{sums, detail::dtype_of<T>(), out.rows, out.columns, out.columns};
    Matmul{wide, first.a, first.b, false, first.factor}.run_on_this_thread();
    Matmul{wide, a, b, true, first.factor}.run_on_this_thread();
    for (std::int64_t r = 0; r < out.rows; ++r) out.row(r).write<T>(out.columns, sums + r * out.columns);
  }

  T* place_of_ds() const { return job_.ds != nullptr ? static_cast<T*>(job_.ds) + index_ * size_ : spare_ + size_; }

  Matrix matrix(const Heads& heads, std::int64_t rows, std::int64_t columns) const {
    void* data =
        StridedRun(heads.data, heads.dtype).from(heads.offset(index_ / job_.heads, index_ % job_.heads)).data();
    return {data, heads.dtype, rows, columns, heads.strides[2], heads.strides[3]};
  }
  Matrix of_queries(const Heads& heads, std::int64_t columns) const { return matrix(heads, job_.queries, columns); }
  Matrix of_keys(const Heads& heads, std::int64_t columns) const { return matrix(heads, keys_, columns); }
  Matrix scores(T* data) const { return {data, detail::dtype_of<T>(), job_.queries, keys_, keys_}; }

  /// Returns p m: in `out`, or p itself if there is no dropout.
  T* drop(T* out, T* p) const {
    if (!job_.dropout.is_on()) return p;
    apply_mask(out, p, job_.dropout, index_ * size_, size_);
    return out;
  }

  /// Adds the bias to a query's scores, hides keys, and subtracts the largest.
  void shift_scores(T* row, std::int64_t query, const T* bias, const T* visible) const {
    if (bias != nullptr) vector_for(0, keys_, [=](std::int64_t j) { row[j] += bias[j]; });
    if (visible != nullptr) vector_for(0, keys_, [=](std::int64_t j) { row[j] = visible[j] != 0 ? row[j] : hidden; });
    if (job_.causal && query < keys_) std::fill(row + query + 1, row + keys_, hidden);
    const auto larger = [](T a, T b) { return a > b ? a : b; };  // A NaN that it misses still spoils the row's sum.
    const T largest = vector_fold(keys_, hidden, larger, [=](std::int64_t j) { return row[j]; });
    if (largest != hidden) vector_for(0, keys_, [=](std::int64_t j) { row[j] -= largest; });
  }

  void find_weights() const {
    Matmul{scores(p_), of_queries(job_.q, job_.depth), of_keys(job_.k, job_.depth).transposed(), false, job_.scale}
        .run_on_this_thread();
    const T* bias = nullptr;
    const T* visible = nullptr;
    for (std::int64_t query = 0; query < job_.queries; ++query) {
      const auto read = [&](const Heads& heads, const T*& values, T* buffer) {
        // One row often serves every query, as when padding is hidden.
        const bool is_new = heads.data != nullptr && (query == 0 || heads.strides[2] != 0);
        if (is_new) values = of_queries(heads, keys_).row(query).read(keys_, buffer);
      };
      read(job_.bias, bias, spare_);
      read(job_.visible, visible, spare_ + keys_);
      shift_scores(p_ + query * keys_, query, bias, visible);
    }
    exponentiate(p_, size_);
    for (T* row = p_; row < p_ + size_; row += keys_) {
      const T total = row_sum([=](std::int64_t j) { return row[j]; });
      if (total != 0) vector_for(0, keys_, [=](std::int64_t j) { row[j] /= total; });
    }
  }

  const Attention& job_;
  std::int64_t index_;
  std::int64_t keys_;
  std::int64_t size_;
  T* p_;
  T* spare_;
};

template <class T>
void attend_with(const Attention& job) {
  const std::int64_t scores = job.queries * job.keys;
  parallel_for(job.batch * job.heads, ceil_div(thread_grain / 64, scores), [&](std::int64_t begin, std::int64_t end) {
    const Workspace<T> memory(AttentionHead<T>::room(job));
    for (std::int64_t index = begin; index < end; ++index) {
      const AttentionHead<T> head(job, index, memory.data());
      if (job.g.data == nullptr) {
        head.forward();
      } else {
        job.uq.data == nullptr ? head.backward() : head.second_derivative();
      }
    }
  });
}

}  // namespace

void CpuBackend::attend(const Attention& job) {
  job.q.dtype == float64 ? attend_with<double>(job) : attend_with<float>(job);
}

}  // namespace halfstep::kernels::cpu
