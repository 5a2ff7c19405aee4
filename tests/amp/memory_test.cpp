#include "halfstep/tests/support.h"

namespace test {
namespace {

void add_layers(hs::nn::Sequential& model, int count, std::int64_t width) {
  for (int i = 0; i < count; ++i) {
    model.emplace<hs::nn::Linear>(width, width, {.bias = false});
    model.append(hs::tanh);
  }
}

}  // namespace

TEST_CASE("16 bits take no more memory than FP32, and lean half of it", "[amp]") {
  const std::int64_t batch = GENERATE(2, 700);
  INFO("a batch of " << batch);
  const auto peak = [&](hs::DType dtype, bool lean, std::size_t micro_batches = 1) {
    return static_cast<double>(peak_of({}, [&] {
      hs::nn::Sequential model;
      add_layers(model, 12, 512);
      hs::optim::AdamW optimizer(model.parameters(), {.lean = lean});
      const auto amp = hs::amp::initialize(model, {}, {dtype});
      const Tensor x = hs::randn({batch, 512});
      for (int step = 0; step < 2; ++step) {
        optimizer.step(amp, Values(micro_batches, 1), [&](std::size_t /*i*/) { return hs::mean(model(x)); });
      }
    }));
  };
  const double fp32 = peak(hs::float32, false);
  CHECK(peak(hs::bfloat16, false) < 1.02 * fp32);
  CHECK(peak(hs::float16, false) < 1.02 * fp32);
  CHECK(peak(hs::float16, true) < 0.55 * fp32);
  if (batch == 2) CHECK(peak(hs::float32, false, 3) < 1.03 * fp32);
}

TEST_CASE("a gradient that is part of a larger one does not keep all of that", "[amp]") {
  const std::vector parts = {hs::randn({512, 512}, {.requires_grad = true}),
                             hs::randn({512, 512}, {.requires_grad = true})};
  hs::optim::SGD optimizer(parts, {.lr = 0.1});
  const std::int64_t before = hs::memory_stats().live_bytes;
  optimizer.backward(hs::sum(hs::tanh(hs::cat(parts, 0))));
  CHECK(hs::memory_stats().live_bytes - before < 2 * 512 * 512 * 4 + 4096);
}

TEST_CASE("a weight that backward casts again must not have changed", "[amp]") {
  const hs::nn::Linear layer(4, 4);
  const Tensor x = hs::randn({2, 4}, {.requires_grad = true});
  const hs::amp::Autocast autocast(hs::bfloat16);
  const Tensor loss = hs::sum(layer(x));
  hs::assign(layer.weight, hs::zeros({4, 4}));
  check_error([&] { hs::backward(loss); }, {"linear", "was changed after the forward pass"});
}

TEST_CASE("memory is counted by what it holds, in the statistics, the trace and the error", "[device][amp]") {
  FOR_EACH_DEVICE();
  const hs::MemoryUse before = hs::memory_stats(device).now;
  hs::nn::Sequential model;
  add_layers(model, 2, 64);
  model.to(device);
  constexpr std::int64_t bytes = 2 * 64 * 64 * 4;
  hs::optim::AdamW optimizer(model.parameters());
  const auto loss_of = [&] { return hs::mean(model(hs::ones({2, 64}, {.device = device}))); };
  const hs::amp::Autocast autocast(hs::bfloat16);
  optimizer.backward(loss_of());
  optimizer.step();
  optimizer.backward(loss_of());

  const hs::MemoryStats stats = hs::memory_stats(device);
  CHECK(stats.now.total() == stats.reserved_bytes);
  CHECK(stats.at_peak.total() - stats.at_peak.cache == stats.peak_bytes);
  CHECK(stats.now.weights - before.weights == bytes);
  CHECK(stats.now.gradients - before.gradients == bytes);
  CHECK(stats.now.optimizer_state - before.optimizer_state == 2 * bytes + 32);  // Each weight has two counts too.
  const hs::amp::Trace trace = hs::amp::trace(loss_of);
  CHECK(trace.memory.gradients == stats.now.gradients);
  check_contains(trace.table(), {to_string(trace.memory)});

  const MemoryLimit limit(device, stats.live_bytes + (1 << 20));
  CHECK_THROWS_AS(hs::zeros({1 << 20}, {.device = device}), hs::OutOfMemory);
  check_error([&] { hs::zeros({1 << 20}, {.device = device}); },
              {"4.0 MiB more", "weights", "optimizer state", "cache"});
}

TEST_CASE("a step that runs out of memory recomputes, and gives the same bits", "[device][amp]") {
  FOR_EACH_DEVICE();
  const auto train = [&](std::int64_t room) {
    hs::manual_seed(0);
    hs::nn::Sequential model;
    for (int i = 0; i < 6; ++i) {
      auto& block = model.emplace<hs::nn::Sequential>();
      add_layers(block, 3, 8);
      block.emplace<hs::nn::BatchNorm1d>(8);
      block.emplace<hs::nn::Dropout>(0.1);
    }
    model.to(device);
    hs::optim::SGD optimizer(model.parameters());
    const auto amp = hs::amp::initialize(model, {}, {hs::bfloat16});
    const Tensor x = hs::randn({4096, 8}, {.device = device});
    hs::empty_cache(device);
    const MemoryLimit limit(device, room == 0 ? 0 : hs::memory_stats(device).reserved_bytes + room);
    const std::int64_t peak = peak_of(device, [&] {
      for (int step = 0; step < 2; ++step) optimizer.step(amp, [&] { return hs::mean(hs::abs(model(x))); });
    });
    CHECK(amp.is_recomputing() == (room > 0));
    CHECK(amp.state_dict().contains("recompute") == (room > 0));
    return std::pair(peak, model.state_dict());
  };
  const auto [peak, weights] = train(0);
  check_identical(train(peak * 3 / 4).second, weights);
}

TEST_CASE("a loss in chunks is the whole one, and holds less", "[device][amp]") {
  FOR_EACH_DEVICE();
  const bool recompute = GENERATE(false, true);
  const auto reduction = GENERATE(hs::Reduction::mean, hs::Reduction::sum, hs::Reduction::none);
  const Tensor weight = GENERATE(false, true) ? hs::rand({300}, {.device = device}) : Tensor();
  hs::nn::Linear head(4, 300);
  head.to(device);
  const Tensor x = hs::randn({3, 30, 4}, {.device = device, .requires_grad = true});
  Tensor labels = hs::randint(300, {3, 30}, {.device = device});
  labels = hs::where(labels < 60, -100, labels);
  const hs::CrossEntropyOptions options{.label_smoothing = 0.1, .reduction = reduction, .weight = weight};
  std::vector<Tensor> whole;
  std::vector<Tensor> chunked;
  const auto with_gradients = [&](const Tensor& loss) {
    std::vector<Tensor> all = hs::grad(hs::sum(loss), {x, head.weight});
    all.push_back(hs::detach(loss));
    return all;
  };
  const std::int64_t most = peak_of(
      device, [&] { whole = with_gradients(hs::cross_entropy(hs::transpose(head(x), 1, 2), labels, options)); });
  const std::int64_t less = peak_of(device, [&] {
    chunked = with_gradients(hs::chunked_cross_entropy(std::ref(head), x, labels, options, {16, recompute}));
  });
  for (std::size_t i = 0; i < whole.size(); ++i) check_close(chunked[i], whole[i], 1e-5, 1e-5);
  CHECK(less < most * (recompute ? 4 : 7) / 10);
  check_error([&] { hs::chunked_cross_entropy(std::ref(head), x, hs::flatten(labels)); }, {"(3, 30, 4)", "(90)"});
}

}  // namespace test
