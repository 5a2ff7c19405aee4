// Properties that hold for any model, tried on small ones that are built from our layers at random.
#include <cmath>
#include <random>

#include "halfstep/tests/support.h"

namespace test {
namespace {

using namespace hs::nn;

struct Recipe {
  std::uint64_t seed;
  hs::Device device;
  /// Dropout and batch norm make an example's result depend on its batch.
  bool examples_are_independent = false;
  /// At ReLU's kink, rounding can switch a gradient on or off.
  bool is_smooth = false;
};

/// Residual blocks of random layers on (B, 4, 8) sequences, between an embedding and a head of 5 classes.
class RandomModel : public Layer<RandomModel> {
 public:
  explicit RandomModel(const Recipe& recipe) : recipe_(recipe), choices_(recipe.seed) {
    add("embedding", embedding_);
    add("blocks", blocks_);
    add("head", head_);
    for (int left = 2 + choose(2); left > 0; --left) {
      Sequential& block = blocks_.emplace();
      add_norm(block);
      add_mixer(block);
      add_activation(block);
    }
    to(recipe.device);
  }

  Tensor forward(const Tensor& ids, bool recompute) const {
    Tensor x = embedding_(ids);
    for (const Sequential& block : blocks_) x = x + (recompute ? hs::checkpoint(block, x) : block(x));
    return head_(hs::mean(x, 1));
  }

  /// Of examples `first` to `first + count`, of 8.
  Tensor loss(bool recompute = false, std::int64_t first = 0, std::int64_t count = 8) const {
    return hs::cross_entropy((*this)(hs::narrow(ids_, 0, first, count), recompute),
                             hs::narrow(labels_, 0, first, count));
  }

 private:
  int choose(int count) { return static_cast<int>(choices_() % count); }

  /// For a layer that takes (B, 8, 4), or images (B, 8, 2, 2).
  template <class Element, class... Args>
  static void over_channels(Sequential& block, bool as_images, const Args&... args) {
    block.append([as_images](const Tensor& x) {
      return hs::reshape(hs::transpose(x, 1, 2), as_images ? hs::Shape{-1, 8, 2, 2} : hs::Shape{-1, 8, 4});
    });
    block.emplace<Element>(args...);
    block.append([](const Tensor& x) { return hs::transpose(hs::reshape(x, {-1, 8, 4}), 1, 2); });
  }

  void add_norm(Sequential& block) {
    switch (choose(recipe_.examples_are_independent ? 3 : 6)) {
      case 0: return void(block.emplace<LayerNorm>(8));
      case 1: return void(block.emplace<RMSNorm>(8));
      case 2: return over_channels<GroupNorm>(block, true, 2, 8);
      case 3: return over_channels<BatchNorm1d>(block, false, 8);
      case 4: return over_channels<BatchNorm2d>(block, true, 8);
      default: block.emplace<Dropout>(0.2);
    }
  }

  void add_mixer(Sequential& block) {
    switch (choose(5)) {
      case 0: return void(block.emplace<Linear>(8, 8));
      case 1:
        return void(block.emplace<MultiheadAttention>(8, 2, MultiheadAttentionOptions{.is_causal = choose(2) == 0}));
      case 2: return over_channels<Conv1d>(block, false, 8, 8, 3, Conv1dOptions{.padding = 1});
      case 3: return over_channels<Conv2d>(block, true, 8, 8, 3, Conv2dOptions{.padding = 1, .groups = 2});
      default: over_channels<ConvTranspose2d>(block, true, 8, 8, 3, ConvTranspose2dOptions{.padding = 1});
    }
  }

  void add_activation(Sequential& block) {
    switch (choose(recipe_.is_smooth ? 4 : 5)) {
      case 0: return block.append(hs::tanh);
      case 1: return block.append(hs::silu);
      case 2: return block.append([](const Tensor& x) { return hs::gelu(x); });
      case 3: return block.append([](const Tensor& x) { return hs::softmax(x, -1); });
      default: block.append(hs::relu);
    }
  }

  Recipe recipe_;
  std::mt19937_64 choices_;
  Embedding embedding_{10, 8};
  ModuleList<Sequential> blocks_;
  Linear head_{8, 5};
  Tensor ids_ = hs::randint(10, {8, 4}, {.device = recipe_.device});
  Tensor labels_ = hs::randint(5, {8}, {.device = recipe_.device});
};

/// Leaves the weights alone, and keeps the gradients that a step hands it.
struct Recorder : hs::optim::Optimizer {
  explicit Recorder(const std::vector<Tensor>& parameters) : Optimizer(parameters, {}) {}

  void update(const std::vector<hs::optim::Update>& updates) override {
    for (const hs::optim::Update& update : updates) gradients.push_back(hs::clone(update.gradient));
  }

  std::vector<Tensor> gradients;
};

struct Way {
  std::string stepping = "plain";
  bool recompute = false;
  std::int64_t parts = 1;
};

/// The gradients of a fresh model's first step that is applied.
std::vector<Tensor> stepped(const Recipe& recipe, const std::string& level, hs::DType dtype, const Way& way) {
  hs::manual_seed(recipe.seed);
  RandomModel model(recipe);
  Recorder optimizer(model.parameters());
  const auto amp = hs::amp::initialize(model, optimizer, level, {.dtype = dtype});
  const std::vector<double> weights(way.parts, 1 / static_cast<double>(way.parts));
  const auto loss_of = [&](std::size_t part) {
    return model.loss(way.recompute, static_cast<std::int64_t>(part) * 8 / way.parts, 8 / way.parts);
  };
  hs::optim::StepGraph graph(optimizer, amp, [&](const std::vector<Tensor>& /*batch*/) { return loss_of(0); },
                             {.capture = false});
  for (int attempt = 0; attempt < 8 && optimizer.gradients.empty(); ++attempt) {
    hs::manual_seed(1);
    if (way.stepping == "function") optimizer.step(amp, weights, loss_of);
    if (way.stepping == "graph") graph.step({});
    if (way.stepping != "plain") continue;
    for (std::size_t part = 0; part < weights.size(); ++part) {
      const auto autocast = amp.autocast();
      optimizer.backward(loss_of(part), {.weight = weights[part]});
    }
    optimizer.step();
  }
  REQUIRE(optimizer.gradients.size() == model.parameters().size());
  return optimizer.gradients;
}

/// The simulator is slow, so a GPU gets fewer.
std::uint64_t models_on(hs::Device device) { return device.is_cpu() ? 24 : 2; }

}  // namespace

TEST_CASE("a random model's gradients have the same bits with a checkpoint, and by every way of stepping",
          "[device][random]") {
  FOR_EACH_DEVICE();
  const std::string level = GENERATE("O0", "O1", "O2", "O3");
  for (std::uint64_t seed = 0; seed < models_on(device); ++seed) {
    INFO(level << ", model " << seed);
    const Recipe recipe{seed, device};
    const hs::DType dtype = seed % 2 == 0 ? hs::float16 : hs::bfloat16;
    const std::vector<Tensor> plain = stepped(recipe, level, dtype, {});
    for (const Way& way :
         {Way{"plain", true}, Way{"function"}, Way{"function", true}, Way{"graph"}, Way{"graph", true}}) {
      CHECK(relative_error(stepped(recipe, level, dtype, way), plain) == 0);
    }
  }
}

TEST_CASE("a random model's micro-batches add up to its batch", "[device][random]") {
  FOR_EACH_DEVICE();
  const std::string level = GENERATE("O0", "O1", "O2", "O3");
  for (std::uint64_t seed = 0; seed < models_on(device); ++seed) {
    INFO(level << ", model " << seed);
    const Recipe recipe{.seed = seed, .device = device, .examples_are_independent = true};
    const bool is_half = seed % 2 == 0;
    const hs::DType dtype = is_half ? hs::float16 : hs::bfloat16;
    const std::vector<Tensor> parts = stepped(recipe, level, dtype, {.parts = 4});
    CHECK(relative_error(stepped(recipe, level, dtype, {"function", true, 4}), parts) == 0);
    // Each part's weight gradient is rounded once.
    const double rounding = level == "O0" ? 1e-6 : (is_half ? 0x1p-11 : 0x1p-8);
    CHECK(relative_error(parts, stepped(recipe, level, dtype, {})) < rounding);
  }
}

TEST_CASE("a random model's first and second derivatives in FP16 are near FP32's, at any size of loss",
          "[device][random]") {
  FOR_EACH_DEVICE();
  const double size = GENERATE(1e-6, 1e-3, 1.0, 1e4);
  for (std::uint64_t seed = 0; seed < models_on(device); ++seed) {
    INFO("the loss times " << size << ", model " << seed);
    hs::manual_seed(seed);
    const RandomModel model({.seed = seed, .device = device, .is_smooth = true});
    const std::vector<Tensor> w = model.parameters();
    const auto derivatives = [&](hs::DType dtype) {
      const hs::amp::Autocast autocast(dtype);
      const auto loss = [&] {
        hs::manual_seed(1);
        return size * model.loss();
      };
      std::map<std::string, std::vector<Tensor>> found;
      const hs::amp::GradScaler scaler;
      const std::vector<Tensor>& first = found["gradient on the tape"] = scaler.grad(loss(), w, {.create_graph = true});
      hs::GradOptions along;
      for (const Tensor& each : w) along.grad_outputs.push_back(hs::randn_like(each));
      found["Hessian-vector product"] = scaler.grad(first, w, along);

      // One loss scale serves these, and a large loss has to lower it first.
      hs::optim::AdaHessian optimizer(w, {.lr = 0});
      for (int attempt = 0; attempt < 30 && optimizer.steps() == 0; ++attempt) {
        optimizer.backward(loss());
        found["gradient"] = found["diagonal"] = {};
        for (const Tensor& each : w) {
          found["gradient"].push_back(each.grad());
          found["diagonal"].push_back(optimizer.hessian_diagonal(each));
        }
        optimizer.step();
      }
      return found;
    };
    const auto exact = derivatives(hs::float32);
    for (const auto& [name, values] : derivatives(hs::float16)) {
      INFO(name);
      CHECK(relative_error(values, exact.at(name)) < 0x1p-8);
    }
  }
}

}  // namespace test
