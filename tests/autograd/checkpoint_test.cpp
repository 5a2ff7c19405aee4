#include "halfstep/tests/support.h"

namespace test {
namespace {

struct NoisyBlock : hs::nn::Layer<NoisyBlock> {
  NoisyBlock() { add("linear", linear); }
  Tensor forward(const Tensor& x) const { return hs::dropout(hs::tanh(linear(x)), 0.3); }

  hs::nn::Linear linear{8, 8};
};

struct NoisyStack : hs::nn::Layer<NoisyStack> {
  explicit NoisyStack(hs::Device device) {
    add("embedding", embedding);
    add("first", first);
    add("second", second);
    to(device);
  }

  // Everything but the modules is gone by the time of backward.
  Tensor forward(bool recompute) const {
    const Tensor ids = hs::arange(5, {.device = embedding.weight.device()});
    if (!recompute) return second(first(first(first(embedding(ids)))) * 2);
    Tensor x = hs::checkpoint(embedding, ids);
    for (int i = 0; i < 2; ++i) x = hs::checkpoint(first, x);
    const auto nested = [this](const Tensor& in, double factor) {
      return hs::checkpoint(second, hs::checkpoint(first, in) * factor);
    };
    return hs::checkpoint(nested, x, 2.0);
  }

  hs::nn::Embedding embedding{5, 8};
  NoisyBlock first;
  NoisyBlock second;
};

/// It gives its new state through a reference, and its result in a pair.
struct Cell : hs::nn::Layer<Cell> {
  Cell() { add("linear", linear); }
  std::pair<Tensor, Tensor> forward(const Tensor& x, Tensor& state) const {
    state = hs::tanh(linear(x) + state);
    return {state * x, hs::sum(hs::exp(state))};
  }

  hs::nn::Linear linear{8, 8};
};

/// The same, with one result.
struct PlainCell : hs::nn::Layer<PlainCell> {
  PlainCell() { add("linear", linear); }
  Tensor forward(const Tensor& x, Tensor& state) const { return (state = hs::tanh(linear(x) + state)) * x; }

  hs::nn::Linear linear{8, 8};
};

struct Recurrent : hs::nn::Layer<Recurrent> {
  Recurrent() {
    add("first", first);
    add("second", second);
  }
  Tensor forward(const Tensor& x) const {
    Tensor state = hs::zeros_like(x);
    const auto [y, penalty] = first(second(second(x, state), state), state);
    return hs::sum(y * state) + penalty;
  }

  Cell first;
  PlainCell second;
};

}  // namespace

TEST_CASE("A6: a checkpointed batch norm tracks its batch once", "[device]") {
  FOR_EACH_DEVICE();
  hs::nn::BatchNorm2d norm(1);
  norm.to(device);
  hs::backward(hs::sum(hs::checkpoint(norm, hs::tensor({1, 3}, {2, 1, 1, 1}, {.device = device}))));
  check_close(norm.running_mean, {0.2});
  CHECK(norm.num_batches_tracked.item() == 1);
  check_close(norm.bias.grad(), {2});
}

TEST_CASE("A7, A8: checkpoints restore randomness, autocast and policy, nest, and need no input with a gradient",
          "[device]") {
  FOR_EACH_DEVICE();
  const NoisyStack stack(device);
  const auto run = [&](bool recompute) {
    hs::manual_seed(1);
    const Tensor loss = [&] {
      const hs::amp::Autocast autocast(hs::bfloat16, {.policy = hs::amp::Policy().keep_fp32("second")});
      return hs::sum(hs::pow(stack(recompute), 2));
    }();
    std::vector<Tensor> results = hs::grad(loss, stack.parameters(), {.create_graph = true});
    for (const Tensor& second : hs::grad(hs::sum(results[1] * results[1]), stack.parameters())) {
      results.push_back(second);
    }
    results.push_back(hs::rand({4}));
    return results;
  };
  CHECK(relative_error(run(true), run(false)) == 0);
}

TEST_CASE("H9: a checkpoint is differentiated twice for a captured tensor", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = parameter({3}, device);
  const Tensor y = hs::checkpoint([w](const Tensor& x) { return x * w * w * w; }, hs::ones({1}, {.device = device}));
  const Tensor first = hs::grad(y, {w}, {.create_graph = true})[0];
  CHECK(first.item() == 27);
  CHECK(hs::grad(first, {w})[0].item() == 18);
}

TEST_CASE("a checkpoint keeps only its inputs, even while its graph is retained") {
  const NoisyBlock block;
  const Tensor x = hs::randn({1000, 8});
  const std::int64_t before = hs::memory_stats().live_bytes;
  const hs::amp::Autocast autocast(hs::bfloat16);
  const Tensor loss = hs::sum(hs::checkpoint(block, x));
  CHECK(hs::memory_stats().live_bytes == before + 4);
  (void)hs::grad(loss, block.parameters(), {.retain_graph = true});
  CHECK(hs::memory_stats().live_bytes == before + 4);
}

TEST_CASE("a checkpoint that cannot be run again as it was is an error") {
  NoisyBlock block;
  const Tensor x = hs::ones({2, 8});
  const Tensor stale = hs::sum(hs::checkpoint(block, x));
  hs::assign(block.linear.bias, hs::zeros({}));
  check_error([&] { hs::backward(stale); }, {"checkpoint", "changed", "shape (8)"});

  bool takes_root = true;
  const Tensor fickle = hs::checkpoint([&] { return takes_root ? hs::sum(hs::exp(block(x))) : hs::sum(block(x)); });
  takes_root = false;
  check_error([&] { hs::backward(fickle); }, {"checkpoint", "other work"});
  CHECK((x * block.linear.bias).requires_grad());
}

TEST_CASE("recompute changes nothing for blocks that write to an argument or return several tensors", "[device]") {
  FOR_EACH_DEVICE();
  Recurrent model;
  model.to(device);
  const Tensor x = hs::randn({4, 8}, {.device = device});
  const Tensor plain = model(x);
  model.recompute();
  const Tensor recomputed = model(x);
  CHECK(recomputed.item() == plain.item());
  check_contains(hs::draw_tape(recomputed), {"recomputes a tensor"});
  CHECK(relative_error(hs::grad(recomputed, model.parameters()), hs::grad(plain, model.parameters())) == 0);
}

TEST_CASE("a checkpoint runs again in the modes that it first ran in", "[device]") {
  FOR_EACH_DEVICE();
  const std::string change = GENERATE("eval", "train", "freeze", "more batches");
  INFO(change);
  const auto gradients = [&](bool recompute) {
    hs::manual_seed(0);
    SmallNet net(device);
    hs::nn::Dropout dropout;
    const auto train = [&](bool on) {
      net.train(on);
      dropout.train(on);
    };
    const auto block = [&](const Tensor& x) { return net(dropout(x)); };
    train(change == "eval" || change == "freeze");
    const Tensor x = hs::clone(net.images).set_requires_grad();
    const Tensor loss = hs::cross_entropy(recompute ? hs::checkpoint(block, x) : block(x), net.labels);
    train(change != "eval");
    if (change == "freeze") net.freeze("norm");
    if (change == "more batches") net.loss();
    std::vector<Tensor> all = hs::grad(loss, {x, net.conv.weight});
    CHECK(net.is_training() == (change != "eval"));
    CHECK(net.norm.weight.requires_grad() == (change != "freeze"));
    return all;
  };
  CHECK(relative_error(gradients(true), gradients(false)) == 0);
}

TEST_CASE("at O2 and O3 a checkpoint's FP32 input is recomputed as an activation", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor w = hs::randn({64}, {.device = device, .requires_grad = true});
  const Tensor other = hs::randn({64}, {.dtype = hs::bfloat16, .device = device});
  const auto block = [&](const Tensor& x) { return hs::sin(x * other); };
  const hs::amp::Policy policy = hs::amp::Policy::opt_level(GENERATE("O2", "O3"));
  const auto gradient = [&](bool recompute) {
    const Tensor x = w / 3;
    const hs::amp::Autocast autocast(hs::bfloat16, {.policy = policy});
    return hs::grad(hs::sum(recompute ? hs::checkpoint(block, x) : block(x)), {w});
  };
  CHECK(relative_error(gradient(true), gradient(false)) == 0);
}

TEST_CASE("a checkpoint whose captured number has changed is an error") {
  const Tensor w = parameter({1, 2});
  double factor = 2;
  const Tensor y = hs::checkpoint([&](const Tensor& x) { return hs::sin(factor * x); }, w);
  factor = 3;
  check_error([&] { hs::backward(hs::sum(y)); }, {"checkpoint", "by value"});
}

}  // namespace test
