#include <cmath>

#include "halfstep/kernels/shared/moments.h"
#include "halfstep/tests/support.h"

namespace test {
namespace {

std::unique_ptr<hs::optim::Optimizer> optimizer_for(const std::string& name, const std::vector<Tensor>& parameters,
                                                    bool lean) {
  using namespace hs::optim;
  if (name == "sgd") return std::make_unique<SGD>(parameters, SGDOptions{.lr = 0.02, .momentum = 0.9, .lean = lean});
  if (name == "adamw") return std::make_unique<AdamW>(parameters, AdamWOptions{.lr = 1e-3, .lean = lean});
  const std::int64_t block_size = name == "adahessian" ? 1 : 7;
  return std::make_unique<AdaHessian>(
      parameters, AdaHessianOptions{.lr = 2e-3, .block_size = block_size, .update_every = 2, .lean = lean});
}

/// Neither weight fills a whole number of blocks.
struct WideNet : hs::nn::Layer<WideNet> {
  explicit WideNet(hs::Device device) {
    add("conv", conv);
    add("head", head);
    to(device);
    x = hs::randn({4, 21, 3, 3}, {.device = device});
    y = hs::randn({4, 181}, {.device = device});
  }
  Tensor forward(const Tensor& input) const { return head(hs::flatten(hs::tanh(conv(input)), 1)); }
  Tensor loss() const { return hs::mse_loss((*this)(x), y); }

  hs::nn::Conv2d conv{21, 23, 3};
  hs::nn::Linear head{23, 181};
  Tensor x;
  Tensor y;
};

void take_steps(const WideNet& net, hs::optim::Optimizer& optimizer, hs::DType dtype, int steps) {
  for (int step = 0; step < steps; ++step) {
    const hs::amp::Autocast autocast(dtype);
    optimizer.backward(net.loss());
    REQUIRE(optimizer.step().applied());
  }
}

}  // namespace

TEST_CASE("an 8-bit moment is within a level of its value, and right on average", "[optim]") {
  const hs::kernels::MeanCode mean(3);
  const hs::kernels::SquareCode square(3);
  for (const float value : {3.0F, 2.99F, 1.001F, 0.37F, 1e-3F, 1e-4F}) {
    double means = 0;
    double squares = 0;
    for (std::uint32_t update = 0; update < 1000; ++update) {
      const float decoded = mean.decode(mean.encode(-value, 5, update));
      REQUIRE(std::abs(decoded + value) <= value / 8);
      REQUIRE(mean.decode(mean.encode(decoded, 6, update)) == decoded);
      means += decoded;
      squares += square.decode(square.encode(value, 5, update));
    }
    check_close(means / 1000, -value, 5e-4 * value);
    check_close(squares / 1000, value, 5e-4 * value);
  }
  CHECK(mean.decode(mean.encode(1e-9F, 0, 0)) == 0);
  CHECK(square.decode(square.encode(0, 0, 0)) == 0);
  CHECK(square.decode(square.encode(1e-30F, 0, 0)) > 1e-30F);
}

TEST_CASE("a lean optimizer follows the plain one, skips a bad step whole, and resumes", "[device][optim]") {
  FOR_EACH_DEVICE();
  const std::string name = GENERATE("sgd", "adamw", "adahessian", "adahessian with blocks");
  const hs::DType dtype = GENERATE(hs::float16, hs::bfloat16);
  INFO(name << " in " << dtype);
  WideNet plain(device);
  hs::manual_seed(0);
  WideNet lean(device);
  const hs::StateDict start = plain.state_dict();
  take_steps(plain, *optimizer_for(name, plain.parameters(), false), dtype, 6);
  const auto optimizer = optimizer_for(name, lean.parameters(), true);
  take_steps(lean, *optimizer, dtype, 6);
  for (const auto& [key, before] : start) {
    CHECK(relative_error({lean.state_dict().at(key) - before}, {plain.state_dict().at(key) - before}) < 0.06);
  }

  const hs::StateDict weights = lean.state_dict();
  hs::StateDict state = optimizer->state_dict();
  optimizer->backward(lean.loss() * nan);
  CHECK(lean.head.weight.grad().dtype() == hs::bfloat16);
  CHECK(lean.head.bias.grad().dtype() == hs::float32);
  CHECK(!optimizer->step().applied());
  check_identical(lean.state_dict(), weights);
  take_steps(lean, *optimizer, dtype, 2);

  plain.load_state_dict(weights);
  const auto resumed = optimizer_for(name, plain.parameters(), true);
  resumed->load_state_dict(state);
  take_steps(plain, *resumed, dtype, 2);
  check_identical(plain.state_dict(), lean.state_dict());
  check_error([&] { optimizer_for(name, plain.parameters(), false)->load_state_dict(state); }, {"saved with .lean"});
}

TEST_CASE("a lean mean square follows a gradient that changes slowly", "[device][optim]") {
  FOR_EACH_DEVICE();
  // The first element of each block holds its largest value still, and the others shrink by less than a level a step.
  const Tensor is_first = hs::reshape(hs::arange(256, {.device = device}) == 0, {1, 256});
  const int steps = device.is_cpu() ? 400 : 40;
  std::vector<Tensor> ends;
  for (const bool lean : {false, true}) {
    const Tensor w = hs::zeros({16, 256}, {.device = device, .requires_grad = true});
    hs::optim::AdamW optimizer({w}, {.beta2 = 0.99, .weight_decay = 0, .lean = lean});
    for (int step = 0; step < steps; ++step) {
      optimizer.backward(hs::sum(w * hs::where(is_first, 1, hs::full({1}, step < 5 ? 1 : 0.01, {.device = device}))));
      optimizer.step();
    }
    ends.push_back(w);
  }
  CHECK(relative_error({ends[1]}, {ends[0]}) < 0.125);  // One level.
}

TEST_CASE("lean sums over micro-batches and tied weights keep their small terms", "[device][optim]") {
  FOR_EACH_DEVICE();
  const Tensor w = hs::zeros({4096}, {.device = device, .requires_grad = true});
  hs::optim::SGD optimizer({w}, {.lr = 1, .lean = true});
  const auto term = [&](std::size_t i) { return hs::sum(w * (i == 0 ? 1 : 0x1p-10)); };
  for (std::size_t i = 0; i <= 32; ++i) optimizer.backward(term(i));
  check_close(w.grad(), Values(4096, 1 + 0x1p-5), 0);
  optimizer.zero_grad();

  Tensor tied = term(1);
  for (std::size_t i = 2; i <= 32; ++i) tied = tied + term(i);
  optimizer.backward(tied + term(0));
  check_close(w.grad(), Values(4096, 1 + 0x1p-5), 0);
  optimizer.zero_grad();

  hs::nn::Sequential model;
  optimizer.step(hs::amp::initialize(model, {}, {hs::bfloat16}), Values(33, 1), term);
  check_close(w, Values(4096, -1 - 0x1p-5), 0);
}

}  // namespace test
