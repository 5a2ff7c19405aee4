#include "halfstep/kernels/cpu/simd/strided_run.h"

#include <algorithm>

#include "halfstep/kernels/cpu/simd/lanes.h"

namespace halfstep::kernels::cpu {
namespace {

template <class To, class From>
void convert_run(To* out, std::int64_t out_stride, const From* in, std::int64_t in_stride, std::int64_t count) {
  if (out_stride == 1 && in_stride == 1) {
    const std::int64_t done = isa() == Isa::portable ? 0 : convert_natively(out, in, count);
    if (done < count) vector_for(done, count, [=](std::int64_t i) { out[i] = detail::convert<To>(in[i]); });
  } else if (out_stride == 1 && in_stride == 0) {
    std::fill_n(out, count, detail::convert<To>(*in));
  } else {
    for (std::int64_t i = 0; i < count; ++i) out[i * out_stride] = detail::convert<To>(in[i * in_stride]);
  }
}

}  // namespace

template <class T>
const T* StridedRun::read(std::int64_t count, T* buffer) const {
  if (holds<T>()) return reinterpret_cast<const T*>(data_);
  detail::visit_dtype(dtype_, [&](auto stored) {
    convert_run(buffer, 1, reinterpret_cast<const decltype(stored)*>(data_), stride_, count);
  });
  return buffer;
}

template <class T>
void StridedRun::write(std::int64_t count, const T* values) const {
  if (holds<T>() && values == reinterpret_cast<const T*>(data_)) return;
  detail::visit_dtype(
      dtype_, [&](auto stored) { convert_run(reinterpret_cast<decltype(stored)*>(data_), stride_, values, 1, count); });
}

template const float* StridedRun::read(std::int64_t, float*) const;
template const double* StridedRun::read(std::int64_t, double*) const;
template const std::int64_t* StridedRun::read(std::int64_t, std::int64_t*) const;
template void StridedRun::write(std::int64_t, const float*) const;
template void StridedRun::write(std::int64_t, const double*) const;
template void StridedRun::write(std::int64_t, const std::int64_t*) const;

void widen_array(float* out, const StridedRun& in, std::int64_t count) {
  parallel_for(count, thread_grain, [&](std::int64_t begin, std::int64_t end) {
    StridedRun(out + begin, float32).write(end - begin, in.from(begin).read(end - begin, out + begin));
  });
}

void add_array(float* sums, const StridedRun& terms, std::int64_t count) {
  parallel_for(count, thread_grain, [&](std::int64_t begin, std::int64_t end) {
    float buffer[run_length];
    for (std::int64_t first = begin; first < end; first += run_length) {
      const std::int64_t length = std::min(run_length, end - first);
      const float* values = terms.from(first).read(length, buffer);
      vector_for(0, length, [=](std::int64_t i) { sums[first + i] += values[i]; });
    }
  });
}

void round_array(const StridedRun& out, const float* in, std::int64_t count) {
  parallel_for(count, thread_grain,
               [&](std::int64_t begin, std::int64_t end) { out.from(begin).write(end - begin, in + begin); });
}

}  // namespace halfstep::kernels::cpu
