#include "halfstep/autograd/ops/factories.h"

#include <numeric>

#include "halfstep/autograd/raw.h"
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

}  // namespace

Tensor zeros(const Shape& shape, const TensorOptions& options) { return full(shape, 0, options); }
Tensor ones(const Shape& shape, const TensorOptions& options) { return full(shape, 1, options); }

Tensor full(const Shape& shape, double value, const TensorOptions& options) {
  Tensor out = allocate(shape, options, float32);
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
  const std::uint64_t count = static_cast<std::uint64_t>(high) - static_cast<std::uint64_t>(low);
  return draw(allocate(shape, options, int64), {.kind = RandomFill::Kind::integers, .low = low, .count = count});
}

Tensor randperm(std::int64_t count, const TensorOptions& options) {
  require(count >= 0, "randperm: the count must be 0 or more, got {}", count);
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
