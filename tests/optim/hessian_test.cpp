#include <cmath>
#include <numeric>

#include "halfstep/tests/support.h"

namespace test {
namespace {

using hs::curvature::Hessian;

/// Of a symmetric matrix, largest first, by Jacobi's rotations.
Values eigenvalues_of(Values a, std::size_t n) {
  for (int sweep = 0; sweep < 12; ++sweep) {
    for (std::size_t p = 0; p < n; ++p) {
      for (std::size_t q = 0; q < p; ++q) {
        const double angle = std::atan2(2 * a[p * n + q], a[p * n + p] - a[q * n + q]) / 2;
        const auto rotate = [c = std::cos(angle), s = std::sin(angle)](double& x, double& y) {
          const double old = std::exchange(x, c * x + s * y);
          y = c * y - s * old;
        };
        for (std::size_t k = 0; k < n; ++k) rotate(a[p * n + k], a[q * n + k]);
        for (std::size_t k = 0; k < n; ++k) rotate(a[k * n + p], a[k * n + q]);
      }
    }
  }
  Values diagonal;
  for (std::size_t i = 0; i < n; ++i) diagonal.push_back(a[i * n + i]);
  std::ranges::sort(diagonal, std::greater());
  return diagonal;
}

struct Classifier : hs::nn::Sequential {
  Classifier(hs::Device device, hs::DType dtype) {
    hs::manual_seed(0);
    emplace<hs::nn::Linear>(3, 5);
    append(hs::tanh);
    emplace<hs::nn::Linear>(5, 3);
    to(device, dtype);
    x = hs::to(hs::cast(2 * hs::randn({2, 8, 3}), dtype), device);
    labels = hs::randint(3, {2, 8}, {.device = device});
  }
  Tensor loss(std::int64_t batch) const {
    return hs::cross_entropy((*this)(hs::select(x, 0, batch)), hs::select(labels, 0, batch));
  }

  Tensor x;
  Tensor labels;
};

/// Those of the whole Hessian in FP64, which is built from finite differences of the gradient.
Values exact_eigenvalues() {
  const Classifier model({}, hs::float64);
  const auto gradient = [&] {
    std::vector<Tensor> parts = hs::grad((model.loss(0) + model.loss(1)) / 2, model.parameters());
    for (Tensor& part : parts) part = hs::flatten(part);
    return hs::cat(parts);
  };
  std::vector<Tensor> rows;
  for (const Tensor& p : model.parameters()) {
    for (std::int64_t i = 0; i < p.numel(); ++i) {
      const auto move = [&](double step) {
        hs::assign(p, p + step * hs::cast(hs::reshape(hs::arange(p.numel()) == i, p.shape()), hs::float64));
      };
      move(1e-5);
      const Tensor ahead = gradient();
      move(-2e-5);
      rows.push_back((ahead - gradient()) / 2e-5);
      move(1e-5);
    }
  }
  return eigenvalues_of(hs::cat(rows).to_vector<double>(), rows.size());
}

/// Its eigenvalues are `diagonal`.
Hessian quadratic(const Tensor& w, const Tensor& diagonal) {
  return {{w}, [=](std::int64_t /*batch*/) { return hs::sum(diagonal * w * w) / 2; }};
}

}  // namespace

TEST_CASE("eigenvalues and the trace in FP16 are the whole Hessian's, for any size of loss", "[device][hessian]") {
  FOR_EACH_DEVICE();
  static const Values exact = exact_eigenvalues();
  const double factor = GENERATE(1e-7, 1, 1e5);
  INFO("the loss times " << factor);
  const Classifier model(device, hs::float32);
  const Hessian hessian(model.parameters(), [&](std::int64_t i) { return factor * model.loss(i); },
                        {.batches = 2, .dtype = hs::float16});
  const Values top = hessian.top_eigenvalues(3);
  for (std::size_t i = 0; i < 3; ++i) check_close(top[i] / factor, exact[i], 0.02 * exact[i]);
  REQUIRE(exact.back() < 0);
  check_close(hessian.top_eigenvalues(1, {.lowest = true})[0] / factor, exact.back(), -0.02 * exact.back());

  const hs::curvature::Trace trace = hessian.trace({.probes = 24});
  const double whole = std::accumulate(exact.begin(), exact.end(), 0.0);
  check_close(trace.value / factor, whole, 2 * trace.standard_error / factor);
  CHECK(trace.standard_error / factor < 0.25 * whole);
  double parts = 0;
  for (const hs::curvature::Estimate& part : trace.by_parameter) parts += part.value;
  check_close(parts / factor, trace.value / factor);
}

TEST_CASE("repeated and negative eigenvalues are found, with their vectors and their density", "[device][hessian]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter(Values(6, 1), device);
  const Tensor diagonal = hs::tensor({5, -9, 5, -1, 5, -2}, {6}, {.device = device});
  const Hessian hessian = quadratic(w, diagonal);
  const Values expected = {5, 5, 5, -1, -2, -9};
  const std::vector<hs::curvature::Eigenpair> pairs = hessian.top_eigenpairs(6);
  for (std::size_t i = 0; i < 6; ++i) {
    CHECK(pairs[i].converged);
    check_close(pairs[i].value, expected[i], 1e-4);
    check_close(hessian.times(pairs[i].vector)[0], expected[i] * pairs[i].vector[0], 1e-3);
    for (std::size_t j = 0; j <= i; ++j) {
      check_close(hs::sum(pairs[i].vector[0] * pairs[j].vector[0]).item(), i == j ? 1 : 0, 1e-4);
    }
  }

  const hs::curvature::Density density = hessian.density({.probes = 1});
  check_close(hs::tensor(density.eigenvalues, {4}), {-9, -2, -1, 5}, 1e-4);
  check_close(hs::tensor(density.shares, {4}), {1.0 / 6, 1.0 / 6, 1.0 / 6, 0.5}, 1e-4);
  check_close(density.at(5, 0.1), 0.5 * 3.9894, 1e-3);
  check_error([&] { hessian.top_eigenvalues(7); }, {"has 6 eigenvalues"});
}

TEST_CASE("an outlier is found among millions of equal eigenvalues, with a basis too large to keep", "[hessian]") {
  constexpr std::int64_t size = 5'000'000;
  const Tensor w = hs::zeros({size}, {.requires_grad = true});
  const Tensor place = hs::arange(size);
  const Tensor diagonal = hs::where(place == 7, 3, 1 + 0.01 * hs::sin(hs::cast(place, hs::float32)));
  const hs::curvature::Eigenpair pair = quadratic(w, diagonal).top_eigenpairs(1)[0];
  check_close(pair.value, 3, 1e-3);
  check_close(std::abs(hs::select(pair.vector[0], 0, 7).item()), 1, 1e-3);
}

TEST_CASE("an estimate that has not converged says so", "[hessian]") {
  const Tensor w = parameter(Values(500, 1));
  const Hessian hessian = quadratic(w, hs::arange(500, {.dtype = hs::float32}));
  check_error([&] { hessian.top_eigenvalues(1, {.max_products = 3}); }, {"not converged in 3 products", "residual"});
  const hs::curvature::Eigenpair pair = hessian.top_eigenpairs(1, {.max_products = 3})[0];
  CHECK(!pair.converged);
  const Tensor rest = hessian.times(pair.vector)[0] - pair.value * pair.vector[0];
  check_close(hs::norm(rest).item(), pair.residual, 1e-3 * pair.residual);
}

TEST_CASE("a Hessian holds dropout fixed, changes nothing, and keeps one batch's graph", "[device][hessian]") {
  FOR_EACH_DEVICE();
  const SmallNet net(device);
  std::vector<Tensor> parameters = net.parameters();
  parameters.push_back(parameter({1, 2}, device));
  parameters.push_back(hs::ones({3}, {.device = device}));
  std::vector<Tensor> v;
  v.reserve(parameters.size());
  for (const Tensor& p : parameters) v.push_back(hs::randn_like(p));
  const auto loss_of = [&](std::int64_t /*batch*/) {
    return hs::cross_entropy(hs::dropout(net(net.images), 0.5), net.labels);
  };
  const hs::StateDict before = net.state_dict();
  const hs::RngState random = hs::rng_state();
  const Hessian two(parameters, loss_of, {.batches = 2, .dtype = hs::float16});
  const Hessian six(parameters, loss_of, {.batches = 6, .dtype = hs::float16});
  const std::vector<Tensor> product = two.times(v);
  CHECK(hs::rng_state() == random);
  hs::rand({9});
  CHECK(relative_error(two.times(v), product) == 0);
  check_close(product.end()[-2], {0, 0}, 0);
  check_close(product.back(), {0, 0, 0}, 0);
  const int threads = hs::num_threads();
  hs::set_num_threads(1);  // Whether two threads' workspaces overlap in time is chance.
  CHECK(peak_of(device, [&] { six.times(v); }) == peak_of(device, [&] { two.times(v); }));
  hs::set_num_threads(threads);
  check_identical(net.state_dict(), before);
  CHECK(!parameters[0].grad().defined());

  const Hessian broken(parameters, [&](std::int64_t /*batch*/) { return net.loss() * nan; });
  check_error([&] { broken.trace(); }, {"loss of batch 0 is not finite"});
  check_error([&] { two.times({v[0]}); }, {"a vector for each"});
  const Hessian linear(parameters, [&](std::int64_t /*batch*/) { return hs::sum(parameters[0]); });
  CHECK(linear.top_eigenvalues(2) == Values{0, 0});
}

TEST_CASE("the curvatures of all but impossible classes survive FP16", "[device][hessian]") {
  FOR_EACH_DEVICE();
  const double eps = GENERATE(1e-4, 1e-8);
  const Tensor x = hs::cat({hs::ones({4, 1}), hs::randn({4, 7})}, 1);
  const Tensor start = hs::cat({-hs::arange(4096, {.dtype = hs::float32}) / 100, hs::randn({7 * 4096}) / 8});
  const auto diagonal = [&](hs::DType dtype) {
    const Tensor w =
        hs::to(hs::contiguous(hs::transpose(hs::reshape(start, {8, 4096}), 0, 1)), device).set_requires_grad();
    hs::optim::AdaHessian optimizer({w}, {.eps = eps}, hs::amp::GradScaler({.init_scale = 256}));
    const hs::amp::Autocast autocast(dtype);
    optimizer.backward(hs::cross_entropy(hs::linear(hs::to(x, device), w), hs::arange(4, {.device = device})));
    return optimizer.hessian_diagonal(w);
  };
  const Tensor exact = diagonal(hs::float32);
  REQUIRE(hs::mean(hs::abs(exact) < 1e-12).item() > 0.3);
  const auto off_by_half = [&](hs::DType dtype) {
    return hs::mean(hs::abs(diagonal(dtype) - exact) > hs::abs(exact) / 2).item();
  };
  CHECK(off_by_half(hs::float16) <= off_by_half(hs::bfloat16));
}

TEST_CASE("AdaHessian's mean trace is the average of its steps'", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({1, 2}, device);
  hs::optim::AdaHessian optimizer({w});
  CHECK(optimizer.mean_hessian_trace(w) == 0);
  for (const double curvature : {1.0, nan, 4.0}) {
    optimizer.backward(curvature * hs::sum(w * w) / 2);
    optimizer.step();
  }
  check_close(optimizer.mean_hessian_trace(w), (0.99 * 2 + 8) / 1.99, 1e-5);
}

}  // namespace test
