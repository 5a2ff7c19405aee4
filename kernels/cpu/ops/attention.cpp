// A thread takes one head at a time, and of that a strip of queries, whose scores stay in its cache. So memory is
// linear in the length, and the keys beyond a causal diagonal are never touched. The formulas are in
// shared/attention.h.
#include <algorithm>
#include <limits>
#include <vector>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/matmul/in_place.h"
#include "halfstep/kernels/cpu/ops/per_item.h"
#include "halfstep/kernels/cpu/simd/eigen.h"
#include "halfstep/kernels/cpu/simd/tile.h"

namespace halfstep::kernels::cpu {
namespace {

constexpr std::int64_t strip_queries = 48;

std::int64_t padded(std::int64_t count) { return ceil_div(count, in_place_multiple) * in_place_multiple; }

/// Between any layouts and dtypes, by way of T.
template <class T>
void copy_tiles(const Matrix& to, const Matrix& from) {
  const std::int64_t side = from.column_stride == 1 && from.columns <= run_length ? from.columns : tile_side;
  alignas(64) T buffer[run_length];
  for (std::int64_t top = 0; top < from.rows; top += run_length / side) {
    for (std::int64_t left = 0; left < from.columns; left += side) {
      const Matrix a = from.block(top, left, run_length / side, side);
      const Tile target{to.block(top, left, a.rows, a.columns).row(0), to.row_stride, a.rows, a.columns};
      target.write(Tile{a.row(0), a.row_stride, a.rows, a.columns}.read(target.target(buffer)));
    }
  }
}

template <class T>
class AttentionWorker {
 public:
  explicit AttentionWorker(const Attention& job) : job_(job), widens_(job.queries >= 8) {}

  void run(std::int64_t head) {
    head_ = head;
    used_ = 0;
    if (job_.g.data == nullptr) return forward();
    job_.uq.data == nullptr ? backward() : second_derivative();
  }

 private:
  static constexpr T hidden = -std::numeric_limits<T>::infinity();

  /// The queries from `first` on, and the keys that they may see.
  struct Strip {
    Matrix own(const Matrix& m) const { return m.block(first, 0, queries, m.columns); }
    Matrix seen(const Matrix& m) const { return m.block(0, 0, keys, m.columns); }
    Matrix seen_across(const Matrix& m) const { return m.block(0, 0, m.rows, keys); }
    Matrix scores(const Matrix& m) const { return m.block(0, 0, queries, keys); }

    std::int64_t first;
    std::int64_t queries;
    std::int64_t keys;
  };

  template <class Body>
  void for_each_strip(const Body& body) const {
    const std::int64_t size = job_.queries <= 2 * strip_queries ? job_.queries : strip_queries;
    for (std::int64_t first = 0; first < job_.queries; first += size) {
      const std::int64_t end = std::min(first + size, job_.queries);
      body(Strip{first, end - first, std::min(padded(job_.keys_seen_by(end - 1)), job_.keys)});
    }
  }

  void forward() {
    const Matrix q = widened(of_queries(job_.q, job_.depth));
    const Matrix kt = widened(of_keys(job_.k, job_.depth).transposed());
    const Matrix v = widened(of_keys(job_.v, job_.value_depth));
    const Matrix out = new_matrix(job_.queries, job_.value_depth);
    const Matrix all_p = new_scores();
    for_each_strip([&](const Strip& strip) {
      const Matrix p = strip.scores(all_p);
      multiply({p, strip.own(q), strip.seen_across(kt), false, job_.scale});
      for (std::int64_t r = 0; r < p.rows; ++r) {
        find_weights(row(p, r), strip, r);
        drop(row(p, r), strip, r);
      }
      multiply({strip.own(out), p, strip.seen(v)});
    });
    copy_tiles<T>(of_queries(job_.out, job_.value_depth), out);
  }

  void backward() {
    const Matrix q = widened(of_queries(job_.q, job_.depth));
    const Matrix k = widened(of_keys(job_.k, job_.depth));
    const Matrix kt = widened(k.transposed());
    const Matrix vt = widened(of_keys(job_.v, job_.value_depth).transposed());
    const Matrix g = widened(of_queries(job_.g, job_.value_depth));
    const Gradients d = new_gradients();
    const Matrix all_p = new_scores();
    const Matrix all_ds = new_scores();
    for_each_strip([&](const Strip& strip) {
      const Matrix p = strip.scores(all_p);
      const Matrix ds = strip.scores(all_ds);
      multiply({p, strip.own(q), strip.seen_across(kt), false, job_.scale});
      multiply({ds, strip.own(g), strip.seen_across(vt)});
      for (std::int64_t r = 0; r < p.rows; ++r) {
        T* weights = row(p, r);
        T* line = row(ds, r);
        find_weights(weights, strip, r);
        drop(line, strip, r);
        const T total = sum(strip.keys, [=](std::int64_t j) { return weights[j] * line[j]; });
        vector_for(0, strip.keys, [=](std::int64_t j) { line[j] = weights[j] * (line[j] - total); });
        drop(weights, strip, r);
        give_ds(line, strip, r);
      }
      multiply({strip.seen(d.v), p.transposed(), strip.own(g), true});
      multiply({strip.own(d.q), ds, strip.seen(k), false, job_.scale});
      multiply({strip.seen(d.k), ds.transposed(), strip.own(q), true, job_.scale});
    });
    give(d);
  }

  void second_derivative() {
    const Matrix q = widened(of_queries(job_.q, job_.depth));
    const Matrix k = widened(of_keys(job_.k, job_.depth));
    const Matrix v = widened(of_keys(job_.v, job_.value_depth));
    const Matrix g = widened(of_queries(job_.g, job_.value_depth));
    const Matrix uq = widened(of_queries(job_.uq, job_.depth));
    const Matrix uk = widened(of_keys(job_.uk, job_.depth));
    const Matrix uv = widened(of_keys(job_.uv, job_.value_depth));
    const Matrix kt = widened(k.transposed());
    const Matrix vt = widened(v.transposed());
    const Matrix ukt = widened(uk.transposed());
    const Matrix uvt = widened(uv.transposed());
    const Matrix out = new_matrix(job_.queries, job_.value_depth);
    const Gradients d = new_gradients();
    const Matrix all[] = {new_scores(), new_scores(), new_scores(), new_scores()};
    T* mask = row(new_matrix(1, job_.keys), 0);
    const bool has_us = job_.us.data != nullptr;
    for_each_strip([&](const Strip& strip) {
      const Matrix p = strip.scores(all[0]);
      const Matrix p_rate = strip.scores(all[1]);
      const Matrix ds = strip.scores(all[2]);
      const Matrix ds_rate = strip.scores(all[3]);
      if (has_us) copy_tiles<T>(p_rate, strip.own(of_queries(job_.us, strip.keys)));
      multiply({p, strip.own(q), strip.seen_across(kt), false, job_.scale});
      multiply({p_rate, strip.own(uq), strip.seen_across(kt), has_us, job_.scale});
      multiply({p_rate, strip.own(q), strip.seen_across(ukt), true, job_.scale});
      multiply({ds, strip.own(g), strip.seen_across(vt)});
      multiply({ds_rate, strip.own(g), strip.seen_across(uvt)});
      for (std::int64_t r = 0; r < p.rows; ++r) {
        find_weights(row(p, r), strip, r);
        std::fill_n(mask, strip.keys, T(1));
        drop(mask, strip, r);
        through_softmax(strip.keys, mask, row(p, r), row(p_rate, r), row(ds, r), row(ds_rate, r));
        give_ds(row(ds_rate, r), strip, r);
      }
      multiply({strip.seen(d.v), p_rate.transposed(), strip.own(g), true});
      multiply({strip.own(out), p_rate, strip.seen(v)});
      multiply({strip.own(out), p, strip.seen(uv), true});
      multiply({strip.own(d.q), ds_rate, strip.seen(k), false, job_.scale});
      multiply({strip.own(d.q), ds, strip.seen(uk), true, job_.scale});
      multiply({strip.seen(d.k), ds_rate.transposed(), strip.own(q), true, job_.scale});
      multiply({strip.seen(d.k), ds.transposed(), strip.own(uq), true, job_.scale});
    });
    give(d);
    copy_tiles<T>(of_queries(job_.out, job_.value_depth), out);
  }

  /// One query's rows. (p, ~s, g v', g uv') become (p m, ~p m, ds, ~ds).
  static void through_softmax(std::int64_t keys, const T* m, T* p, T* p_rate, T* ds, T* ds_rate) {
    const T mean_rate = sum(keys, [=](std::int64_t j) { return p[j] * p_rate[j]; });
    vector_for(0, keys, [=](std::int64_t j) { p_rate[j] = p[j] * (p_rate[j] - mean_rate); });
    const T total = sum(keys, [=](std::int64_t j) { return p[j] * ds[j] * m[j]; });
    const T total_rate = sum(keys, [=](std::int64_t j) { return (p_rate[j] * ds[j] + p[j] * ds_rate[j]) * m[j]; });
    vector_for(0, keys, [=](std::int64_t j) {
      const T centred = ds[j] * m[j] - total;
      ds_rate[j] = p_rate[j] * centred + p[j] * (ds_rate[j] * m[j] - total_rate);
      ds[j] = p[j] * centred;
      p[j] *= m[j];
      p_rate[j] *= m[j];
    });
  }

  /// Turns the products of query r of a strip into its weights.
  void find_weights(T* s, const Strip& strip, std::int64_t r) {
    const std::int64_t query = strip.first + r;
    const auto read = [&](const Heads& heads, const T*& values, std::vector<T>& buffer) {
      // One row often serves every query, as when padding is hidden.
      if (r > 0 && heads.strides[2] == 0) return values;
      buffer.resize(job_.keys);
      return values = of_queries(heads, job_.keys).row(query).read(strip.keys, buffer.data());
    };
    if (job_.bias.data != nullptr) {
      vector_for(0, strip.keys, [=, bias = read(job_.bias, bias_, buffers_[0])](std::int64_t j) { s[j] += bias[j]; });
    }
    if (job_.visible.data != nullptr) {
      vector_for(0, strip.keys, [=, visible = read(job_.visible, visible_, buffers_[1])](std::int64_t j) {
        s[j] = visible[j] != 0 ? s[j] : hidden;
      });
    }
    const std::int64_t seen = job_.keys_seen_by(query);
    const auto larger = [](T a, T b) { return a > b ? a : b; };  // A NaN that it misses still spoils the row's sum.
    std::fill(s + seen, s + strip.keys, hidden);
    const T largest = vector_fold(strip.keys, hidden, larger, [=](std::int64_t j) { return s[j]; });
    if (largest != hidden) vector_for(0, strip.keys, [=](std::int64_t j) { s[j] -= largest; });
    exponentiate(s, strip.keys);
    const T total = sum(strip.keys, [=](std::int64_t j) { return s[j]; });
    if (total != 0) vector_for(0, strip.keys, [=, share = 1 / total](std::int64_t j) { s[j] *= share; });
  }

  /// Where a query's scores start, among those of all heads.
  std::int64_t place_of(const Strip& strip, std::int64_t r) const {
    return (head_ * job_.queries + strip.first + r) * job_.keys;
  }

  void drop(T* values, const Strip& strip, std::int64_t r) const {
    if (job_.dropout.is_on()) apply_mask(values, values, job_.dropout, place_of(strip, r), strip.keys);
  }

  void give_ds(const T* ds, const Strip& strip, std::int64_t r) const {
    if (job_.ds == nullptr) return;
    std::fill_n(std::copy_n(ds, strip.keys, static_cast<T*>(job_.ds) + place_of(strip, r)), job_.keys - strip.keys,
                T(0));
  }

  struct Gradients {
    Matrix q;
    Matrix k;
    Matrix v;
  };

  Gradients new_gradients() {
    const Gradients d{new_matrix(job_.queries, job_.depth), new_matrix(job_.keys, job_.depth),
                      new_matrix(job_.keys, job_.value_depth)};
    for (const Matrix& m : {d.k, d.v}) std::fill_n(row(m, 0), m.rows * m.row_stride, T(0));
    return d;
  }

  void give(const Gradients& d) const {
    copy_tiles<T>(of_queries(job_.dq, job_.depth), d.q);
    copy_tiles<T>(of_keys(job_.dk, job_.depth), d.k);
    copy_tiles<T>(of_keys(job_.dv, job_.value_depth), d.v);
  }

  /// Each head asks for the same ones in the same order, so they are allocated once.
  Matrix new_matrix(std::int64_t rows, std::int64_t columns) {
    // Rows that lie a large power of two apart would all fall into a few sets of the cache.
    const std::int64_t stride = padded(columns) % 128 == 0 ? padded(columns) + in_place_multiple : padded(columns);
    if (used_ == memory_.size()) {
      memory_.push_back(std::make_unique<Workspace<T>>(rows * stride));
      if (columns != padded(columns)) std::fill_n(memory_.back()->data(), rows * stride, T(0));
    }
    return {memory_[used_++]->data(), detail::dtype_of<T>(), rows, columns, stride};
  }
  Matrix new_scores() { return new_matrix(std::min(job_.queries, 2 * strip_queries), job_.keys); }

  /// A few queries, as in generation, would not repay the copies.
  Matrix widened(const Matrix& m) {
    if (!widens_) return m;
    const Matrix copy = new_matrix(m.rows, m.columns);
    copy_tiles<T>(copy, m);
    return copy;
  }
  void multiply(const Matmul& matmul) const { widens_ ? multiply_in_place(matmul) : matmul.run_on_this_thread(); }

  template <class Term>
  static T sum(std::int64_t count, const Term& term) {
    return vector_fold(count, T(0), formula::Add(), term);
  }
  static T* row(const Matrix& m, std::int64_t r) { return static_cast<T*>(m.data) + r * m.row_stride; }

  Matrix matrix(const Heads& heads, std::int64_t rows, std::int64_t columns) const {
    void* data = StridedRun(heads.data, heads.dtype).from(heads.offset(head_ / job_.heads, head_ % job_.heads)).data();
    return {data, heads.dtype, rows, columns, heads.strides[2], heads.strides[3]};
  }
  Matrix of_queries(const Heads& heads, std::int64_t columns) const { return matrix(heads, job_.queries, columns); }
  Matrix of_keys(const Heads& heads, std::int64_t columns) const { return matrix(heads, job_.keys, columns); }

  const Attention& job_;
  bool widens_;
  std::int64_t head_ = 0;
  std::vector<std::unique_ptr<Workspace<T>>> memory_;
  std::size_t used_ = 0;
  std::vector<T> buffers_[2];
  const T* bias_ = nullptr;
  const T* visible_ = nullptr;
};

template <class T>
void attend_with(const Attention& job) {
  const std::int64_t scores = job.queries * job.keys;
  parallel_for(job.batch * job.heads, ceil_div(thread_grain / 64, scores), [&](std::int64_t begin, std::int64_t end) {
    AttentionWorker<T> worker(job);
    for (std::int64_t head = begin; head < end; ++head) worker.run(head);
  });
}

}  // namespace

void CpuBackend::attend(const Attention& job) {
  job.q.dtype == float64 ? attend_with<double>(job) : attend_with<float>(job);
}

}  // namespace halfstep::kernels::cpu
