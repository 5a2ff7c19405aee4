// The course's one-file framework shares no code with the library, so each is a check on the other.
#include "../../course/tiny.h"

#include "halfstep/tests/support.h"

namespace test {
namespace {

Tensor from_tiny(const tiny::Tensor& x) { return hs::tensor(std::span<const float>(x->data), {x->rows, x->cols}); }

std::vector<Tensor> from_tiny(const tiny::Tensors& all) {
  std::vector<Tensor> converted;
  for (const tiny::Tensor& x : all) converted.push_back(from_tiny(x));
  return converted;
}

/// One network, written in both. It uses every op that tiny.h has.
struct TinyAndLibrary {
  explicit TinyAndLibrary(bool in_fp16) : in_fp16(in_fp16) {
    for (const Tensor& weight : weights) weight.set_requires_grad();
  }

  tiny::Tensor tiny_loss() const {
    tiny::autocast = in_fp16;
    const tiny::Tensor y = matmul(tanh(matmul(x, w[0]) + w[1]), transpose(w[2]));
    const tiny::Tensor error = exp(y) - target;
    tiny::Tensor loss = 0.01F * sum(error * error);
    tiny::autocast = false;
    return loss;
  }

  Tensor loss() const {
    const hs::amp::Autocast autocast(hs::float16, {.enabled = in_fp16});
    const Tensor hidden = hs::tanh(hs::matmul(from_tiny(x), weights[0]) + weights[1]);
    const Tensor error = hs::exp(hs::matmul(hidden, hs::transpose(weights[2], 0, 1))) - from_tiny(target);
    return 0.01 * hs::sum(error * error);
  }

  bool in_fp16;
  tiny::Random random;
  tiny::Tensor x = random.uniform(12, 3);
  tiny::Tensor target = random.uniform(12, 2);
  tiny::Tensors w = {random.uniform(3, 5), random.uniform(1, 5), random.uniform(2, 5)};
  std::vector<Tensor> weights = from_tiny(w);
};

}  // namespace

TEST_CASE("tiny.h rounds as the library does, at and beside every tie", "[course]") {
  std::vector<float> values = {0, 1e-30F, 1e30F, INFINITY};
  for (std::uint16_t bits = 0; bits < 0x7c00; ++bits) {
    const auto value_of = [](int code) {
      return std::ldexp(static_cast<float>(code % 1024 + (code < 1024 ? 0 : 1024)), std::max(code / 1024, 1) - 25);
    };
    const float tie = (value_of(bits) + value_of(bits + 1)) / 2;
    values.insert(values.end(), {value_of(bits), -tie, tie, std::nextafter(tie, 0.0F), std::nextafter(tie, INFINITY)});
  }
  const std::vector<float> expected =
      hs::tensor(std::span<const float>(values), {std::ssize(values)}, {.dtype = hs::float16}).to_vector();
  for (float& value : values) value = tiny::round_to_fp16(value);
  CHECK((values == expected));
}

TEST_CASE("tiny.h has the library's gradients and Hessian-vector products", "[course]") {
  const bool in_fp16 = GENERATE(false, true);
  TinyAndLibrary net(in_fp16);
  const tiny::Tensor tiny_loss = net.tiny_loss();
  // Both round at the same places in the first pass, so they agree better than FP16 does with FP32.
  const double tolerance = in_fp16 ? 1e-4 : 1e-5;
  CHECK(relative_error({from_tiny(tiny_loss)}, {hs::reshape(net.loss(), {1, 1})}) < tolerance);
  const hs::amp::GradScaler scaler({.init_scale = 1024});
  const tiny::Tensors g = tiny::Scaler{1024}.grad(tiny_loss, net.w);
  CHECK(relative_error(from_tiny(g), scaler.grad(net.loss(), net.weights)) < tolerance);

  tiny::Tensors z;
  tiny::Tensor g_dot_z = tiny::full(1, 1, 0);
  for (const tiny::Tensor& gradient : g) {
    z.push_back(net.random.signs(gradient->rows, gradient->cols));
    g_dot_z = g_dot_z + sum(gradient * z.back());
  }
  const std::vector<Tensor> recorded = scaler.grad(net.loss(), net.weights, {.create_graph = true});
  const std::vector<Tensor> hz = scaler.grad(recorded, net.weights, {.grad_outputs = from_tiny(z)});
  CHECK(relative_error(from_tiny(tiny::Scaler{256}.grad(g_dot_z, net.w)), hz) < (in_fp16 ? 2e-3 : 1e-5));
}

TEST_CASE("tiny.h takes the library's AdaHessian steps, given its probes", "[course]") {
  const bool in_fp16 = GENERATE(false, true);
  hs::manual_seed(0);
  const TinyAndLibrary net(in_fp16);
  const std::vector<Tensor> start = from_tiny(net.w);
  hs::optim::AdaHessian optimizer(net.weights, {}, hs::amp::GradScaler({.init_scale = 1024}));
  tiny::AdaHessian tiny_optimizer{.weights = net.w, .loss_scaler = {1024}};
  for (int step = 0; step < 5; ++step) {
    optimizer.backward(net.loss());
    tiny::Tensors diagonal;
    for (const Tensor& weight : net.weights) {
      diagonal.push_back(std::make_shared<tiny::Node>());
      diagonal.back()->data = optimizer.hessian_diagonal(weight).to_vector();
    }
    REQUIRE(optimizer.step().applied());
    tiny_optimizer.update(tiny_optimizer.loss_scaler.grad(net.tiny_loss(), net.w), diagonal);
  }
  CHECK(relative_error(start, net.weights) > 0.1);
  CHECK(relative_error(from_tiny(net.w), net.weights) < (in_fp16 ? 1e-3 : 2e-5));
}

TEST_CASE("tiny.h skips a step that overflows, and lowers the scale until one does not", "[course]") {
  const TinyAndLibrary net(/*in_fp16=*/true);
  tiny::AdaHessian optimizer{.weights = net.w, .loss_scaler = {0x1p24F}, .probe_scaler = {1}};
  int skipped = 0;
  for (; skipped < 24 && !optimizer.step(net.tiny_loss()); ++skipped) {
    CHECK(relative_error(from_tiny(net.w), net.weights) == 0);
  }
  CHECK(skipped > 0);
  CHECK(optimizer.loss_scaler.scale == std::ldexp(1.0F, 24 - skipped));
  CHECK(relative_error(from_tiny(net.w), net.weights) > 0.01);
}

}  // namespace test
