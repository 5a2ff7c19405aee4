#include <limits>

#include "halfstep/kernels/cpu/cpu_backend.h"
#include "halfstep/kernels/cpu/eigen.h"
#include "halfstep/kernels/cpu/line.h"

namespace halfstep::kernels::cpu {
namespace {

void exponentiate(float* values, std::int64_t count) { eigen().exp(values, values, count); }

void exponentiate(double* values, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) values[i] = std::exp(values[i]);
}

template <class T>
void cross_entropy_rows(const CrossEntropy& job, std::int64_t begin, std::int64_t end) {
  const std::int64_t classes = job.classes;
  const Workspace<T> buffer(classes);
  T* work = buffer.data();
  const auto sum_of_work = [=] {
    return vector_fold(classes, T(0), formula::Add(), [=](std::int64_t c) { return work[c]; });
  };

  for (std::int64_t row = begin; row < end; ++row) {
    const T* x = Line(job.logits, job.dtype).from(row * classes).read(classes, work);
    const T largest = vector_fold(classes, -std::numeric_limits<T>::infinity(), formula::Maximum(),
                                  [=](std::int64_t c) { return x[c]; });
    vector_for(0, classes, [=](std::int64_t c) { work[c] = x[c] - largest; });
    const T sum = sum_of_work();
    exponentiate(work, classes);
    const T sum_exp = sum_of_work();

    if (job.g == nullptr) {
      static_cast<T*>(job.losses)[row] = job.loss<T>(row, {largest, sum_exp, sum});
      continue;
    }
    vector_for(0, classes, [=, label = job.labels[row], g = static_cast<const T*>(job.g)[row]](std::int64_t c) {
      work[c] = job.derivative(label, c, work[c], sum_exp, g);
    });
    Line(job.gradient, job.dtype).from(row * classes).write<T>(classes, work);
  }
}

}  // namespace

void CpuBackend::cross_entropy(const CrossEntropy& job) {
  parallel_for(job.rows, ceil_div(thread_grain / 4, job.classes), [&](std::int64_t begin, std::int64_t end) {
    job.dtype == float64 ? cross_entropy_rows<double>(job, begin, end) : cross_entropy_rows<float>(job, begin, end);
  });
  raise_fault();
}

}  // namespace halfstep::kernels::cpu
