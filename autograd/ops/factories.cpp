#include "halfstep/autograd/ops/factories.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "halfstep/autograd/context.h"
#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/core/check.h"

namespace halfstep {
namespace {

using kernels::RandomFill;

Tensor allocate(const Shape& shape, const TensorOptions& options, DType otherwise) {
  return detail::empty(shape, options.dtype.value_or(otherwise), options.device.value_or(Device::cpu()))
      .set_requires_grad(options.requires_grad);
}

TensorOptions like(const Tensor& model, const TensorOptions& options) {
  return {options.dtype.value_or(model.dtype()), options.device.value_or(model.device()), options.requires_grad};
}

Tensor draw(Tensor out, RandomFill job) {
  job.out = detail::flat_of(out);
  job.philox = detail::draw_blocks(job.items());
  if (out.numel() > 0) detail::backend_of(out).run(job);
  return out;
}

Tensor draw_reals(const char* op, RandomFill::Kind kind, const Shape& shape, const TensorOptions& options) {
  require(is_floating(options.dtype.value_or(float32)),
          "{}: needs a floating dtype, got {}. For integers call randint.", op, options.dtype.value_or(float32));
  return draw(allocate(shape, options, float32), {.kind = kind});
}

/// Rounding or wrapping would make some of the integers from `low` to `high` more likely, and others impossible.
void require_exact(const char* op, std::int64_t low, std::int64_t high, DType dtype) {
  if (dtype == int64) return;
  const int digits = dtype == float64 ? 53 : (dtype == float32 ? 24 : (dtype == float16 ? 11 : 8));
  const std::int64_t most = dtype == boolean ? 1 : (dtype == uint8 ? 255 : std::int64_t{1} << digits);
  require(high <= most && low >= (is_floating(dtype) ? -most : 0),
          "{}: {} does not hold every integer from {} to {}. Leave .dtype out, for int64.", op, dtype, low, high);
}

}  // namespace

void detail::require_in_range(const char* op, double value, DType dtype) {
  if (dtype != int64 && dtype != uint8) return;
  require(std::abs(value) <= (dtype == uint8 ? 255 : 0x1p63),
          "{}: {} cannot hold {}. Use a floating tensor, such as hs::cast(x, hs::float32).", op, dtype, value);
}

Tensor detail::arange_of_reals(double start, double end, double step, const TensorOptions& options) {
  const double count = std::ceil((end - start) / step);
  require(std::isfinite(count) && std::isfinite(step),
          "arange: needs finite bounds and a finite step that is not 0, got {}, {} and {}", start, end, step);
  const ContextGuard plain({.recording = false});
  const Tensor values = start + step * arange(convert<std::int64_t>(std::max(count, 0.0)), {float64, options.device});
  return copy_of(values, options.dtype.value_or(float32)).set_requires_grad(options.requires_grad);
}

Tensor zeros(const Shape& shape, const TensorOptions& options) { return full(shape, 0, options); }
Tensor ones(const Shape& shape, const TensorOptions& options) { return full(shape, 1, options); }

Tensor full(const Shape& shape, double value, const TensorOptions& options) {
  Tensor out = allocate(shape, options, float32);
  detail::require_in_range("full", value, out.dtype());
  detail::fill(out, value);
  return out;
}

Tensor rand(const Shape& shape, const TensorOptions& options) {
  return draw_reals("rand", RandomFill::Kind::uniform, shape, options);
}

Tensor randn(const Shape& shape, const TensorOptions& options) {
  return draw_reals("randn", RandomFill::Kind::normal, shape, options);
}

Tensor randint(std::int64_t high, const Shape& shape, const TensorOptions& options) {
  return randint(0, high, shape, options);
}

Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, const TensorOptions& options) {
  require(low < high, "randint: low must be below high, got {} and {}", low, high);
  require_exact("randint", low, high - 1, options.dtype.value_or(int64));
  const std::uint64_t count = static_cast<std::uint64_t>(high) - static_cast<std::uint64_t>(low);
  return draw(allocate(shape, options, int64), {.kind = RandomFill::Kind::integers, .low = low, .count = count});
}

Tensor randperm(std::int64_t count, const TensorOptions& options) {
  require(count >= 0, "randperm: the count must be 0 or more, got {}", count);
  require_exact("randperm", 0, count - 1, options.dtype.value_or(int64));
  const std::vector<std::int64_t> draws = randint(INT64_MAX, {count}).to_vector<std::int64_t>();
  std::vector<std::int64_t> order(draws.size());
  std::iota(order.begin(), order.end(), 0);
  for (std::int64_t i = count - 1; i > 0; --i) std::swap(order[i], order[draws[i] % (i + 1)]);
  return tensor(order, {count}, options);
}

Tensor arange(std::int64_t end, const TensorOptions& options) { return arange(0, end, 1, options); }
Tensor arange(std::int64_t start, std::int64_t end, const TensorOptions& options) {
  return arange(start, end, 1, options);
}

Tensor arange(std::int64_t start, std::int64_t end, std::int64_t step, const TensorOptions& options) {
  require(step != 0, "arange: the step must not be 0");
  const std::int64_t count = std::max<std::int64_t>(0, (end - start + step - (step > 0 ? 1 : -1)) / step);
  Tensor out = allocate({count}, options, int64);
  if (count > 0) detail::backend_of(out).run(kernels::Sequence{detail::flat_of(out), start, step});
  return out;
}

Tensor zeros_like(const Tensor& model, const TensorOptions& options) { return full_like(model, 0, options); }
Tensor ones_like(const Tensor& model, const TensorOptions& options) { return full_like(model, 1, options); }

Tensor full_like(const Tensor& model, double value, const TensorOptions& options) {
  Tensor out = detail::empty(model.shape(), options.dtype.value_or(model.dtype()),
                             options.device.value_or(model.device()), detail::dense_strides(model));
  detail::require_in_range("full_like", value, out.dtype());
  detail::fill(out, value);
  return out.set_requires_grad(options.requires_grad);
}

Tensor rand_like(const Tensor& model, const TensorOptions& options) {
  return rand(model.shape(), like(model, options));
}
Tensor randn_like(const Tensor& model, const TensorOptions& options) {
  return randn(model.shape(), like(model, options));
}

Tensor randint_like(const Tensor& model, std::int64_t high, const TensorOptions& options) {
  return randint_like(model, 0, high, options);
}

Tensor randint_like(const Tensor& model, std::int64_t low, std::int64_t high, const TensorOptions& options) {
  return randint(low, high, model.shape(), like(model, options));
}

}  // namespace halfstep
