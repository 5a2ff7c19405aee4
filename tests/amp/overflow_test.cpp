#include "halfstep/tests/support.h"

namespace test {
namespace {

using Names = std::vector<std::string>;

Names kept_by(const hs::amp::MixedPrecision& amp) {
  Names names;
  for (const hs::amp::Promotion& promotion : amp.promotions()) names.push_back(promotion.kept);
  return names;
}

/// A user's module with no parameters, whose square passes 65504.
struct Squarer : hs::nn::Layer<Squarer> {
  static Tensor forward(const Tensor& x) { return hs::sqrt((x * 400) * (x * 400) + 1) / 400; }
};

/// Attention written out, with a mask of infinities that is no fault.
struct PlainAttention : hs::nn::Layer<PlainAttention> {
  PlainAttention() { add("qk", qk); }

  Tensor forward(const Tensor& x) const {
    const Tensor q = qk(x) * 200;
    const Tensor scores = hs::matmul(q, hs::transpose(q, 0, 1));
    const Tensor places = hs::arange(x.size(0), {.device = x.device()});
    return hs::matmul(hs::softmax(hs::where(places <= hs::unsqueeze(places, 1), scores, -inf) / 1e5, 1), x);
  }

  hs::nn::Linear qk{8, 8};
};

struct Minefield : hs::nn::Layer<Minefield> {
  explicit Minefield(hs::Device device)
      : images(hs::randn({6, 2, 2, 2}, {.device = device})), labels(hs::randint(3, {6}, {.device = device})) {
    add("first_norm", first_norm);
    add("conv", conv);
    add("norm", norm);
    add("safe", safe);
    add("squarer", squarer);
    add("attention", attention);
    add("head", head);
    hs::assign(conv.weight, conv.weight * 2e5);
    to(device);
  }

  Tensor forward(const Tensor& x) const {
    const Tensor y = safe(hs::dropout(hs::flatten(norm(conv(first_norm(x))), 1), 0.2, true));
    return head(attention(squarer(y)));
  }
  Tensor loss() const { return hs::cross_entropy((*this)(images), labels); }

  hs::nn::BatchNorm2d first_norm{2};
  hs::nn::Conv2d conv{2, 2, 3, {.padding = 1, .bias = false}};
  hs::nn::BatchNorm2d norm{2};
  hs::nn::Linear safe{8, 8};
  Squarer squarer;
  PlainAttention attention;
  hs::nn::Linear head{8, 3};
  Tensor images;
  Tensor labels;
};

/// Linear layers of one input and one output each, with these weights.
struct Chain : hs::nn::Layer<Chain> {
  Chain(const Values& weights, hs::Device device) {
    for (const double weight : weights) {
      layers.push_back(std::make_unique<hs::nn::Linear>(hs::full({1, 1}, weight)));
      add(std::to_string(layers.size() - 1), *layers.back());
    }
    to(device);
  }

  Tensor forward(Tensor x) const {
    for (const auto& layer : layers) x = (*layer)(x);
    return x;
  }

  std::vector<std::unique_ptr<hs::nn::Linear>> layers;
};

const hs::amp::MixedPrecisionOptions low_scale = {.scaler = hs::amp::GradScalerOptions{.init_scale = 1}};

}  // namespace

TEST_CASE("A9: a feed-forward output of 66246 is named, or kept in FP32", "[device]") {
  FOR_EACH_DEVICE();
  Chain model({2, 181}, device);
  const Tensor x = hs::full({1, 1}, 183, {.device = device});
  const auto work = [&] { return model(x); };
  const auto stopping = hs::amp::initialize(model, {}, {.on_overflow = hs::amp::OnOverflow::stop});
  check_error([&] { stopping.run(work); }, {"linear in '1'", "float16", "policy.keep_fp32(\"1\")"});
  CHECK(stopping.promotions().empty());
  CHECK(hs::amp::initialize(model, hs::amp::Policy().keep_fp32("1"), {.on_overflow = hs::amp::OnOverflow::stop})
            .run(work)
            .item() == 66246);

  int told = 0;
  const auto amp = hs::amp::initialize(model, {}, {.on_promotion = [&](const hs::amp::Promotion&) { ++told; }});
  for (int time = 0; time < 2; ++time) CHECK(amp.run(work).item() == 66246);
  CHECK(kept_by(amp) == Names{"1"});
  CHECK(told == 1);
  const auto restored = hs::amp::initialize(model, {}, {.on_overflow = hs::amp::OnOverflow::stop});
  restored.load_state_dict(amp.state_dict());
  CHECK(restored.run(work).item() == 66246);
}

TEST_CASE("overflows in several places are each mended in one step, which then matches FP32's", "[device]") {
  FOR_EACH_DEVICE();
  const std::string name = GENERATE("sgd", "adahessian");
  const auto step = [&](const char* level, Names& kept) {
    hs::manual_seed(0);
    Minefield model(device);
    const auto optimizer = make_optimizer(name, model.parameters());
    const auto amp = hs::amp::initialize(model, *optimizer, level, low_scale);
    const hs::optim::StepResult result = optimizer->step(amp, [&] { return model.loss(); });
    CHECK(result.applied());
    CHECK(optimizer->steps() == 1);
    kept = kept_by(amp);
    hs::StateDict state = model.state_dict();
    state["loss"] = hs::full({}, result.loss());
    state["next random number"] = hs::rand({});
    for (const hs::amp::TracedOp& op : amp.trace([&] { return model.loss(); }).ops) {
      if (op.module == "safe" || op.module == "attention.qk" || op.module == "head") CHECK(op.output == amp.dtype());
    }
    return state;
  };
  Names kept;
  const hs::StateDict exact = step("O0", kept);
  CHECK(kept.empty());
  const hs::StateDict mended = step("O1", kept);
  CHECK(kept == Names{"conv", "squarer", "attention:matmul"});
  // Replays have tracked no batch and drawn no number.
  for (const char* key : {"next random number", "first_norm.num_batches_tracked", "first_norm.running_mean",
                          "norm.num_batches_tracked"}) {
    check_close(mended.at(key), exact.at(key), 0);
  }
  check_close(mended.at("norm.running_var"), exact.at("norm.running_var"));
  check_close(mended.at("loss"), exact.at("loss"), 0, 0x1p-9);
  if (name == "sgd") check_close(mended.at("safe.weight"), exact.at("safe.weight"), 1e-4);
}

TEST_CASE("an overflow in the backward pass alone is mended once the scale is down to 1", "[device]") {
  FOR_EACH_DEVICE();
  // The activations are 0.001, 0.5 and 250, and the gradients of the first two 250000 and 500.
  Chain model({0.01, 500, 500}, device);
  const Tensor x = hs::full({1, 1}, 0.1, {.device = device});
  const auto amp = hs::amp::initialize(model, {}, {.scaler = hs::amp::GradScalerOptions{.init_scale = 4}});
  hs::optim::SGD optimizer(model.parameters(), {.lr = 1e-7});
  std::vector<bool> applied;
  for (int step = 0; step < 3; ++step) {
    applied.push_back(optimizer.step(amp, [&] { return hs::sum(model(x)); }).applied());
  }
  CHECK(applied == std::vector{false, false, true});
  CHECK(kept_by(amp) == Names{"1", "0"});
  check_contains(amp.promotions()[0].reason, {"the gradient of linear in '1'"});
  check_close(model.layers[0]->weight, {0.01 - 1e-7 * 25000}, 0, 1e-3);
  CHECK(amp.scaler().loss_scale() == 4);
}

TEST_CASE("an overflow that the forward pass hides is found through the gradients, in a checkpoint too", "[device]") {
  FOR_EACH_DEVICE();
  Chain model({1000}, device);
  const Tensor x = hs::tensor({100, 0.001}, {2, 1}, {.device = device});
  const Tensor gain = parameter({1}, device);
  const auto amp = hs::amp::initialize(model, {}, {.scaler = hs::amp::GradScalerOptions{.enabled = false}});
  hs::optim::SGD optimizer({gain});
  const auto block = [&](const Tensor& input) { return hs::tanh(model(input) * gain); };
  const bool recompute = GENERATE(false, true);
  CHECK(optimizer.step(amp, [&] { return hs::sum(recompute ? hs::checkpoint(block, x) : block(x)); }).applied());
  CHECK(kept_by(amp) == Names{"0"});
}

TEST_CASE("what FP32 would not cure is called by its name, and promotes nothing", "[device]") {
  FOR_EACH_DEVICE();
  SmallNet net(device);
  const auto amp = hs::amp::initialize(net, {}, low_scale);
  hs::optim::SGD optimizer(net.parameters());
  std::function<Tensor()> loss_of = [&] { return net.loss(); };
  Names parts;
  SECTION("NaN in the data") {
    hs::assign(hs::narrow(hs::flatten(net.images), 0, 7, 1), hs::full({}, nan, {.device = device}));
    parts = {"The input is not finite", "conv2d in 'conv'", "(12, 2, 6, 6)", "NaN"};
  }
  SECTION("NaN in the weights") {
    hs::assign(hs::detach(net.head.bias), hs::full({}, nan, {.device = device}));
    parts = {"The weights are not finite", "'head.bias'"};
  }
  SECTION("a log of a negative number") {
    loss_of = [&] { return hs::log(-net.loss()); };
    parts = {"FP32 would not be finite either", "log at the top level", "NaN"};
  }
  SECTION("a root of zero, in the backward pass") {
    loss_of = [&] { return hs::sqrt(net.loss() * 0); };
    parts = {"FP32 would not be finite either", "the gradient of sqrt"};
  }
  SECTION("a diverging learning rate") {
    optimizer.set_lr(1e4);
    parts = {"Training has diverged", "has grown", "Lower the learning rate"};
  }
  int tracked = 0;
  check_error(
      [&] {
        for (; tracked < 30; ++tracked) optimizer.step(amp, loss_of);
      },
      parts);
  CHECK(amp.promotions().empty());
  CHECK(net.norm.num_batches_tracked.item() == tracked);
}

TEST_CASE("inference is mended whatever it returns", "[device]") {
  FOR_EACH_DEVICE();
  Chain model({1000}, device);
  const Tensor x = hs::tensor({100, 300, 200}, {3, 1}, {.device = device});
  const auto amp = hs::amp::initialize(model);
  SECTION("positions") {
    CHECK(amp.run([&] { return hs::argmax(model(x), 0); }).item() == 1);
  }
  SECTION("a vector") {
    CHECK(amp.run([&] { return model(x).to_vector<double>(); }) == Values{1e5, 3e5, 2e5});
  }
  SECTION("a pair") {
    CHECK(amp.run([&] { return std::pair(x, hs::max(model(x)).item()); }).second == 3e5);
  }
  SECTION("an overflow to -inf") {
    check_close(amp.run([&] { return model(-x); }), {-1e5, -3e5, -2e5});
  }
  CHECK(kept_by(amp) == Names{"0"});
}

TEST_CASE("logits that are masked on purpose are no overflow", "[device]") {
  FOR_EACH_DEVICE();
  Chain model({2}, device);
  const Tensor x = hs::tensor({1, 3}, {2, 1}, {.device = device});
  const auto amp = hs::amp::initialize(model);
  check_close(amp.run([&] { return hs::masked_fill(model(x), x > 2, -inf); }), {2, -inf});
  check_close(amp.run([&] { return model(x) + hs::cast(hs::where(x > 2, -inf, 0), hs::float16); }), {2, -inf});
  check_close(amp.run([&] { return hs::log_softmax(hs::masked_fill(model(x), x > 2, -inf), 0); }), {0, -inf});
  CHECK(amp.promotions().empty());
}

}  // namespace test
