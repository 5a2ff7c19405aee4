#include "halfstep/optim/hessian/hessian.h"

#include <algorithm>
#include <numbers>

#include "halfstep/autograd/context.h"
#include "halfstep/core/check.h"
#include "halfstep/optim/hessian/lanczos.h"
#include "halfstep/optim/hessian/products.h"

namespace halfstep::curvature {

using namespace detail;

namespace {

/// A random start has little of any one direction, so the first steps may seem to converge on the bulk of the spectrum.
constexpr std::int64_t least_products = 8;

Estimate mean_of(const std::vector<double>& samples) {
  const auto count = static_cast<double>(samples.size());
  double mean = 0;
  double squares = 0;
  for (const double sample : samples) mean += sample / count;
  for (const double sample : samples) squares += (sample - mean) * (sample - mean);
  return {mean, std::sqrt(squares / (count - 1) / count)};
}

}  // namespace

Hessian::Hessian(const std::vector<Tensor>& parameters, LossOf loss_of, const HessianOptions& options)
    : products_(std::make_shared<HessianProducts>(parameters, std::move(loss_of), options)) {}

std::vector<Tensor> Hessian::times(const std::vector<Tensor>& vectors) const {
  const ContextGuard plain({.recording = false});
  const std::vector<Tensor>& parameters = products_->parameters;
  require(vectors.size() == parameters.size(), "Hessian: needs a vector for each of {} parameters, got {}",
          parameters.size(), vectors.size());
  WeightVector v;
  for (const std::size_t i : products_->places) {
    require(vectors[i].shape() == parameters[i].shape() && vectors[i].device() == parameters[i].device(),
            "Hessian: vector {} must have shape {} on {}, got {} on {}", i, parameters[i].shape(),
            parameters[i].device(), vectors[i].shape(), vectors[i].device());
    v.push_back(vectors[i]);
  }
  return products_->for_all_parameters(products_->multiplier()(v));
}

std::vector<Eigenpair> Hessian::top_eigenpairs(std::int64_t count, const EigenOptions& options) const {
  const ContextGuard plain({.recording = false});
  require(count > 0 && count <= products_->dimensions, "Hessian: it has {} eigenvalues, and was asked for {}",
          products_->dimensions, count);
  require_positive("Hessian", "tolerance", options.tolerance);
  require_positive("Hessian", "max_products", static_cast<double>(options.max_products));
  const Lanczos::Multiplier multiply = products_->multiplier();
  std::vector<Eigenpair> found;
  std::vector<WeightVector> known;
  double largest = 0;
  for (std::int64_t k = 0; k < count; ++k) {
    Lanczos lanczos(
        multiply, [&] { return products_->random_vector(k, /*of_signs=*/false); }, known, products_->dimensions);
    Eigenpair& pair = found.emplace_back();
    RitzPair best;
    while (!pair.converged && lanczos.steps() < options.max_products) {
      lanczos.step();
      const std::vector<RitzPair> all = lanczos.pairs();
      best = options.lowest ? all.front() : all.back();
      largest = std::max({largest, -all.front().value, all.back().value});
      pair = {best.value, lanczos.residual_of(best)};
      const bool is_near = pair.residual <= options.tolerance * std::max(std::abs(pair.value), largest / 10);
      pair.converged =
          lanczos.is_exhausted() || (is_near && lanczos.steps() >= std::min(least_products, options.max_products));
    }
    if (options.vectors || k + 1 < count) known.push_back(lanczos.vector_of(best));
    if (options.vectors) pair.vector = products_->for_all_parameters(known.back());
  }
  std::ranges::stable_sort(found, {}, [&](const Eigenpair& pair) { return options.lowest ? pair.value : -pair.value; });
  return found;
}

std::vector<double> Hessian::top_eigenvalues(std::int64_t count, EigenOptions options) const {
  options.vectors = false;
  std::vector<double> values;
  for (const Eigenpair& pair : top_eigenpairs(count, options)) {
    require(pair.converged,
            "Hessian: eigenvalue {} has not converged in {} products: it is {:.4g}, with a residual of {:.2g}. Raise "
            ".max_products or .tolerance, or call top_eigenpairs.",
            values.size() + 1, options.max_products, pair.value, pair.residual);
    values.push_back(pair.value);
  }
  return values;
}

// The probes are drawn again for each batch, so that each batch's graph is built only once.
Trace Hessian::trace(const TraceOptions& options) const {
  const ContextGuard plain({.recording = false});
  require(options.probes >= 2, "Hessian: a standard error needs 2 .probes or more, got {}", options.probes);
  std::vector<double> totals(options.probes);
  std::vector<std::vector<double>> samples(products_->parameters.size(), totals);
  for (std::int64_t batch = 0; batch < products_->options.batches; ++batch) {
    const HessianProducts::Graph graph(*products_, batch);
    for (std::int64_t probe = 0; probe < options.probes; ++probe) {
      const WeightVector z = products_->random_vector(probe, /*of_signs=*/true);
      const WeightVector hz = graph.times(z);
      for (std::size_t i = 0; i < z.size(); ++i) {
        const double term = dot_of({z[i]}, {hz[i]});
        samples[products_->places[i]][probe] += term;
        totals[probe] += term;
      }
    }
  }
  Trace trace{mean_of(totals)};
  for (const std::vector<double>& own : samples) trace.by_parameter.push_back(mean_of(own));
  return trace;
}

// A random start has about as much of each eigenvector as of any other. So the square of a Ritz vector's first
// coordinate is the share of all eigenvalues that its value stands for.
Density Hessian::density(const DensityOptions& options) const {
  const ContextGuard plain({.recording = false});
  require_positive("Hessian", "probes", static_cast<double>(options.probes));
  require_positive("Hessian", "steps", static_cast<double>(options.steps));
  const Lanczos::Multiplier multiply = products_->multiplier();
  const std::vector<WeightVector> none;
  std::vector<std::pair<double, double>> points;
  for (std::int64_t probe = 0; probe < options.probes; ++probe) {
    Lanczos lanczos(
        multiply, [&] { return products_->random_vector(probe, /*of_signs=*/true); }, none, products_->dimensions);
    lanczos.step();
    while (lanczos.steps() < options.steps && !lanczos.is_exhausted()) lanczos.step();
    for (const auto& [value, coordinates] : lanczos.pairs()) {
      points.emplace_back(value, coordinates[0] * coordinates[0] / static_cast<double>(options.probes));
    }
  }
  std::ranges::sort(points);
  Density density;
  for (const auto& [value, share] : points) {
    density.eigenvalues.push_back(value);
    density.shares.push_back(share);
  }
  return density;
}

double Density::at(double eigenvalue, double width) const {
  require_positive("Density", "width", width);
  double total = 0;
  for (std::size_t i = 0; i < shares.size(); ++i) {
    total += shares[i] * std::exp(-std::pow((eigenvalue - eigenvalues[i]) / width, 2) / 2);
  }
  return total / (width * std::sqrt(2 * std::numbers::pi));
}

}  // namespace halfstep::curvature
