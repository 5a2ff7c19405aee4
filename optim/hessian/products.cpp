#include "halfstep/optim/hessian/products.h"

#include <unordered_set>

#include "halfstep/amp/autocast/autocast.h"
#include "halfstep/amp/scaling/scaler.h"
#include "halfstep/autograd/grad_steps.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/core/check.h"

namespace halfstep::detail {
namespace {

/// Each overflow halves the ops' scales, so a pass is tried again until they are at their lowest.
template <class Pass>
std::vector<Tensor> until_finite(const char* what, std::int64_t batch, DType dtype, const Pass& pass) {
  const int halvings = dtype == float16 ? -std::ilogb(kernels::min_op_scale) : 0;
  for (int attempt = 0; attempt <= halvings; ++attempt) {
    if (std::vector<Tensor> results = pass(); all_finite(results)) return results;
  }
  throw NotFinite(
      fmt::format("Hessian: the {} of batch {} is not finite in {}. Look for an op with no finite derivative there, "
                  "such as sqrt at 0{}.",
                  what, batch, dtype, dtype == float16 ? ", or use BF16" : ""));
}

}  // namespace

HessianProducts::HessianProducts(const std::vector<Tensor>& parameters, curvature::Hessian::LossOf loss_of,
                                 const curvature::HessianOptions& options)
    : parameters(parameters), options(options), loss_of_(std::move(loss_of)) {
  require_positive("Hessian", "batches", static_cast<double>(options.batches));
  require(options.weights.empty() || std::ssize(options.weights) == options.batches,
          "Hessian: {} batches need as many .weights, got {}", options.batches, options.weights.size());
  require(is_16_bit(options.dtype) || options.dtype == float32 || options.dtype == float64,
          "Hessian: .dtype must be floating, got {}", options.dtype);
  std::unordered_set<const TensorImpl*> known;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    require(known.insert(&parameters[i].impl()).second, "Hessian: parameter {} is given twice", i);
    require(parameters[i].device() == parameters[0].device(),
            "Hessian: its parameters must be on one device, got {} and {}", parameters[0].device(),
            parameters[i].device());
    if (!parameters[i].requires_grad()) continue;
    places.push_back(i);
    dimensions += trainable.emplace_back(parameters[i]).numel();
  }
  require(dimensions > 0, "Hessian: none of its {} parameters requires a gradient", parameters.size());
}

HessianProducts::Graph::Graph(const HessianProducts& all, std::int64_t batch)
    : all_(all),
      batch_(batch),
      scaler_({.enabled = false}) {  // It needs no loss scale, since each FP16 op measures its own.
  const DType dtype = all.options.dtype;
  // Each batch has 2^40 blocks of the thread's random numbers.
  const Rerun same_every_time(
      {.context = {}, .rng = {all.start_.seed, all.start_.offset + (static_cast<std::uint64_t>(batch) << 40)}});
  const amp::Autocast autocast(dtype == float64 ? float32 : dtype, {.policy = all.options.policy});
  const Tensor loss = all.loss_of_(batch);
  require_one_element("Hessian", loss);
  if (!all_finite(loss)) {
    throw NotFinite(
        fmt::format("Hessian: the loss of batch {} is not finite in {}.{}", batch, dtype,
                    dtype == float16 ? " If an activation overflows, use BF16, or keep it in FP32 with .policy." : ""));
  }
  gradients_ = until_finite("gradient", batch, dtype, [&] {
    return scaler_.grad(loss, all.trainable, {.create_graph = true, .allow_unused = true});
  });
}

WeightVector HessianProducts::Graph::times(const WeightVector& v) const {
  const curvature::HessianOptions& options = all_.options;
  WeightVector product = until_finite("Hessian-vector product", batch_, options.dtype, [&] {
    return scaler_.grad(gradients_, all_.trainable, {.grad_outputs = v, .retain_graph = true, .allow_unused = true});
  });
  const double share = options.weights.empty() ? 1 / static_cast<double>(options.batches) : options.weights[batch_];
  if (share != 1) scale_by(product, share);
  if (options.on_product) options.on_product();
  return product;
}

std::function<WeightVector(const WeightVector&)> HessianProducts::multiplier() const {
  if (options.batches == 1) return [only = Graph(*this, 0)](const WeightVector& v) { return only.times(v); };
  return [this](const WeightVector& v) {
    WeightVector total = Graph(*this, 0).times(v);
    for (std::int64_t batch = 1; batch < options.batches; ++batch) add_multiple(total, 1, Graph(*this, batch).times(v));
    return total;
  };
}

WeightVector HessianProducts::random_vector(std::int64_t number, bool of_signs) const {
  WeightVector v;
  for (const Tensor& p : trainable) {
    const Tensor& part = v.emplace_back(empty(p.shape(), widened(p.dtype()), p.device(), dense_strides(p)));
    const Philox philox{options.seed, std::uint64_t{3} << 62 | number, std::uint64_t{v.size()} << 40};
    using Kind = kernels::RandomFill::Kind;
    if (p.numel() > 0) {
      backend_of(p).run(kernels::RandomFill{of_signs ? Kind::signs : Kind::uniform, flat_of(part), philox});
    }
    if (!of_signs) add_into(part, full({}, -0.5, {part.dtype(), part.device()}));
  }
  return v;
}

std::vector<Tensor> HessianProducts::for_all_parameters(const WeightVector& v) const {
  std::vector<Tensor> all(parameters.size());
  for (std::size_t i = 0; i < v.size(); ++i) all[places[i]] = v[i];
  return with_zeros(std::move(all), parameters);
}

}  // namespace halfstep::detail
