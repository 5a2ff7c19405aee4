// Four models as a user would write them, with no tuning. models.py has their twins, and runs this:
//
//   models NAME fp32|fp16|bf16 [FILE]
//
// It prints a step's time and peak of memory. With FILE it saves the weights and the data there, and prints their loss.
#include <halfstep/halfstep.h>

#include <algorithm>
#include <chrono>
#include <iostream>
#include <map>
#include <numbers>

namespace {

namespace hs = halfstep;
namespace nn = hs::nn;
using hs::Tensor;

/// From (B, T, H D) to (B, H, T, D), and back.
Tensor by_head(const Tensor& x, std::int64_t heads) {
  return hs::transpose(hs::reshape(x, {x.size(0), x.size(1), heads, -1}), 1, 2);
}
Tensor by_token(const Tensor& x) { return hs::flatten(hs::transpose(x, 1, 2), 2); }

/// RMSNorm, rotary positions, grouped queries and SwiGLU.
struct LlamaBlock : nn::Layer<LlamaBlock> {
  LlamaBlock() {
    add("norm1", norm1), add("q", q), add("kv", kv), add("out", out);
    add("norm2", norm2), add("up", up), add("down", down);
  }

  Tensor forward(const Tensor& x, const Tensor& cos, const Tensor& sin) const {
    const auto rotated = [&](const Tensor& t) {
      const auto halves = hs::chunk(t, 2, -1);
      return hs::cat({halves[0] * cos - halves[1] * sin, halves[1] * cos + halves[0] * sin}, -1);
    };
    const Tensor normed = norm1(x);
    const auto others = hs::chunk(by_head(kv(normed), 4), 2, 1);
    const Tensor mixed =
        x + out(by_token(hs::scaled_dot_product_attention(rotated(by_head(q(normed), 6)), rotated(others[0]), others[1],
                                                          {.is_causal = true, .enable_gqa = true})));
    const auto gated = hs::chunk(up(norm2(mixed)), 2, -1);
    return mixed + down(hs::silu(gated[0]) * gated[1]);
  }

  nn::RMSNorm norm1{384}, norm2{384};
  nn::Linear q{384, 384, {.bias = false}}, kv{384, 256, {.bias = false}}, out{384, 384, {.bias = false}};
  nn::Linear up{384, 2048, {.bias = false}}, down{1024, 384, {.bias = false}};
};

struct Llama : nn::Layer<Llama> {
  Llama() {
    for (int i = 0; i < 4; ++i) blocks.emplace();
    add("tokens", tokens), add("blocks", blocks), add("norm", norm), add("head", head);
  }
  static std::vector<Tensor> batch() { return {hs::randint(8192, {2, 512}), hs::randint(8192, {1024})}; }

  Tensor forward(const Tensor& ids, const Tensor& next) const {
    const Tensor angles = hs::unsqueeze(hs::arange(512), 1) * hs::exp(hs::arange(32) * -0.3);
    const Tensor cos = hs::cos(angles);
    const Tensor sin = hs::sin(angles);
    Tensor x = tokens(ids);
    for (const LlamaBlock& block : blocks) x = block(x, cos, sin);
    return hs::cross_entropy(hs::flatten(head(norm(x)), 0, 1), next);
  }

  nn::Embedding tokens{8192, 384};
  nn::ModuleList<LlamaBlock> blocks;
  nn::RMSNorm norm{384};
  nn::Linear head{384, 8192, {.bias = false}};
};

struct VitBlock : nn::Layer<VitBlock> {
  VitBlock() {
    add("norm1", norm1), add("qkv", qkv), add("out", out), add("norm2", norm2), add("up", up), add("down", down);
  }

  Tensor forward(const Tensor& x) const {
    const auto parts = hs::chunk(by_head(qkv(norm1(x)), 9), 3, 1);
    const Tensor mixed = x + out(by_token(hs::scaled_dot_product_attention(parts[0], parts[1], parts[2])));
    return mixed + down(hs::gelu(up(norm2(mixed))));
  }

  nn::LayerNorm norm1{192}, norm2{192};
  nn::Linear qkv{192, 576}, out{192, 192}, up{192, 768}, down{768, 192};
};

struct Vit : nn::Layer<Vit> {
  Vit() {
    for (int i = 0; i < 6; ++i) blocks.emplace<VitBlock>();
    add("patches", patches), add("places", places), add("blocks", blocks), add("head", head);
  }
  static std::vector<Tensor> batch() { return {hs::randn({32, 3, 32, 32}), hs::randint(10, {32})}; }

  Tensor forward(const Tensor& images, const Tensor& labels) const {
    const Tensor x = hs::transpose(hs::flatten(patches(images), 2), 1, 2) + places.weight;
    return hs::cross_entropy(head(hs::mean(blocks(x), {1})), labels);
  }

  nn::Conv2d patches{3, 192, 4, {.stride = 4}};
  nn::Embedding places{64, 192};
  nn::Sequential blocks;
  nn::Linear head{192, 10};
};

/// It predicts the noise in an image, as in diffusion.
struct UNet : nn::Layer<UNet> {
  UNet() {
    for (const auto& [inputs, width] : {std::pair(3, 32), {32, 64}, {64, 128}, {192, 64}, {96, 32}}) {
      nn::Sequential& stage = stages.emplace();
      for (const int from : {inputs, width}) {
        stage.emplace<nn::Conv2d>(from, width, 3, {.padding = 1});
        stage.emplace<nn::GroupNorm>(8, width);
        stage.append(hs::silu);
      }
    }
    add("stages", stages), add("head", head);
  }
  static std::vector<Tensor> batch() { return {hs::randn({8, 3, 64, 64}), hs::randn({8, 3, 64, 64})}; }

  Tensor forward(const Tensor& images, const Tensor& noise) const {
    const auto beside = [](const Tensor& coarse, const Tensor& fine) {
      return hs::cat({hs::interpolate(coarse, {.scale_factor = 2}), fine}, 1);
    };
    const Tensor full = stages[0](images + noise);
    const Tensor half = stages[1](hs::avg_pool2d(full, 2));
    const Tensor quarter = stages[2](hs::avg_pool2d(half, 2));
    return hs::mse_loss(head(stages[4](beside(stages[3](beside(quarter, half)), full))), noise);
  }

  nn::ModuleList<nn::Sequential> stages;
  nn::Conv2d head{32, 3, 1};
};

/// It solves Burgers' equation, u_t + u u_x = u_xx / (100 pi), so a step takes third derivatives.
struct Pinn : nn::Layer<Pinn> {
  Pinn() {
    for (const int inputs : {2, 128, 128, 128}) {
      net.emplace<nn::Linear>(inputs, 128);
      net.append(hs::tanh);
    }
    net.emplace<nn::Linear>(128, 1);
    add("net", net);
  }
  static std::vector<Tensor> batch() { return {hs::rand({4096, 1}) * 2 - 1, hs::rand({4096, 1})}; }

  Tensor forward(const Tensor& places, const Tensor& times) const {
    const Tensor x = hs::detach(places).set_requires_grad();
    const Tensor t = hs::detach(times).set_requires_grad();
    const Tensor u = t * net(hs::cat({x, t}, 1)) - hs::sin(std::numbers::pi * x);
    const auto slopes = scaler.grad(hs::sum(u), {x, t}, {.create_graph = true});
    const Tensor bend = scaler.grad(hs::sum(slopes[0]), {x}, {.create_graph = true})[0];
    return hs::mean(hs::pow(slopes[1] + u * slopes[0] - bend / (100 * std::numbers::pi), 2));
  }

  nn::Sequential net;
  hs::amp::GradScaler scaler{{.init_scale = 256}};
};

template <class Model>
void measure(hs::DType dtype, const char* file) {
  hs::manual_seed(0);
  const Model model;
  const std::vector<Tensor> batch = Model::batch();
  if (file != nullptr) {
    hs::StateDict state = model.state_dict();
    state.insert({{"x", batch[0]}, {"y", batch[1]}});
    hs::save(file, state);
    std::cout << model(batch[0], batch[1]).item() << '\n';
    return;
  }
  // A scale that is low enough for no step to be skipped.
  hs::optim::AdamW optimizer(model.parameters(), {.lr = 1e-4}, hs::amp::GradScaler({.init_scale = 256}));
  std::vector<double> times;
  for (int step = -3; step < 11; ++step) {
    const auto began = std::chrono::steady_clock::now();
    const hs::amp::Autocast autocast(dtype);
    optimizer.backward(model(batch[0], batch[1]));
    if (!optimizer.step().applied()) throw hs::Error("a step was skipped");
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - began;
    if (step >= 0) times.push_back(time.count());
  }
  std::ranges::sort(times);
  std::cout << times[times.size() / 2] << ' ' << (hs::memory_stats().peak_bytes >> 20) << '\n';
}

}  // namespace

int main(int argc, char** argv) try {
  const std::map<std::string, void (*)(hs::DType, const char*)> models = {
      {"llama", measure<Llama>}, {"vit", measure<Vit>}, {"unet", measure<UNet>}, {"pinn", measure<Pinn>}};
  const std::map<std::string, hs::DType> dtypes = {
      {"fp32", hs::float32}, {"fp16", hs::float16}, {"bf16", hs::bfloat16}};
  if (argc < 3) throw hs::Error("usage: models NAME PRECISION [FILE]");
  models.at(argv[1])(dtypes.at(argv[2]), argv[3]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
