// A thread takes one head at a time, whose scores stay in its cache. The formulas are in shared/attention.h.
#include <algorithm>
#include <limits>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/eigen.h"
#include "halfstep/kernels/cpu/gemm.h"
#include "halfstep/kernels/cpu/jobs.h"

namespace halfstep::kernels::cpu {
namespace {

template <class T>
class AttentionHead {
 public:
  /// `memory` has room for three matrices of scores.
  AttentionHead(const Attention& job, std::int64_t index, T* memory)
      : job_(job), index_(index), keys_(job.keys), size_(job.queries * job.keys), p_(memory), spare_(memory + size_) {}

  void forward() const {
    find_weights();
    drop(p_, p_);
    Product{of_queries(job_.out, job_.value_depth), scores(p_), of_keys(job_.v, job_.value_depth)}.run_on_this_thread();
  }

  void backward() const {
    const Matrix g = of_queries(job_.g, job_.value_depth);
    T* ds = job_.ds != nullptr ? static_cast<T*>(job_.ds) + index_ * size_ : spare_ + size_;
    find_weights();
    Product{scores(ds), g, of_keys(job_.v, job_.value_depth).transposed()}.run_on_this_thread();
    T* kept = drop(spare_, p_);
    for (std::int64_t at = 0; at < size_; at += keys_) {
      T* row = ds + at;
      const T* row_kept = kept + at;
      const T total = vector_fold(keys_, T(0), formula::Add(), [=](std::int64_t j) { return row_kept[j] * row[j]; });
      vector_for(0, keys_, [=, p = p_ + at](std::int64_t j) { row[j] = row_kept[j] * row[j] - p[j] * total; });
    }
    const std::int64_t depth = job_.depth;
    Product{of_keys(job_.dv, job_.value_depth), scores(kept).transposed(), g}.run_on_this_thread();
    Product{of_queries(job_.dq, depth), scores(ds), of_keys(job_.k, depth), false, job_.scale}.run_on_this_thread();
    Product{of_keys(job_.dk, depth), scores(ds).transposed(), of_queries(job_.q, depth), false, job_.scale}
        .run_on_this_thread();
  }

 private:
  static constexpr T hidden = -std::numeric_limits<T>::infinity();

  Matrix matrix(const Heads& heads, std::int64_t rows, std::int64_t columns) const {
    void* data = Line(heads.data, heads.dtype).from(heads.offset(index_ / job_.heads, index_ % job_.heads)).data();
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
  void shift_scores(T* row, std::int64_t query) const {
    if (job_.bias.data != nullptr) {
      const T* bias = of_queries(job_.bias, keys_).row(query).read(keys_, spare_);
      vector_for(0, keys_, [=](std::int64_t j) { row[j] += bias[j]; });
    }
    if (job_.visible.data != nullptr) {
      const T* visible = of_queries(job_.visible, keys_).row(query).read(keys_, spare_);
      vector_for(0, keys_, [=](std::int64_t j) { row[j] = visible[j] != 0 ? row[j] : hidden; });
    }
    if (job_.causal && query < keys_) std::fill(row + query + 1, row + keys_, hidden);
    const T largest = vector_fold(keys_, hidden, formula::Maximum(), [=](std::int64_t j) { return row[j]; });
    if (largest != hidden) vector_for(0, keys_, [=](std::int64_t j) { row[j] -= largest; });
  }

  void find_weights() const {
    Product{scores(p_), of_queries(job_.q, job_.depth), of_keys(job_.k, job_.depth).transposed(), false, job_.scale}
        .run_on_this_thread();
    for (std::int64_t query = 0; query < job_.queries; ++query) shift_scores(p_ + query * keys_, query);
    exponentiate(p_, size_);
    for (T* row = p_; row < p_ + size_; row += keys_) {
      const T total = vector_fold(keys_, T(0), formula::Add(), [=](std::int64_t j) { return row[j]; });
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
    const Workspace<T> memory(3 * scores);
    for (std::int64_t index = begin; index < end; ++index) {
      const AttentionHead<T> head(job, index, memory.data());
      job.g.data == nullptr ? head.forward() : head.backward();
    }
  });
}

}  // namespace

void CpuBackend::attend(const Attention& job) {
  job.q.dtype == float64 ? attend_with<double>(job) : attend_with<float>(job);
}

}  // namespace halfstep::kernels::cpu
