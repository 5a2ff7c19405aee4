#include "halfstep/core/io/file.h"
#include "halfstep/tests/support.h"

namespace test {
namespace {

struct TwoLayers : hs::nn::Layer<TwoLayers> {
  explicit TwoLayers(std::uint64_t seed = 0, std::int64_t width = 6) : up(seeded(seed, 5), width), down(width, 3) {
    add("block.up", up);
    add("block.down", down);
  }
  static std::int64_t seeded(std::uint64_t seed, std::int64_t size) { return hs::manual_seed(seed), size; }
  Tensor forward(const Tensor& x) const { return down(hs::tanh(up(x))); }

  hs::nn::Linear up;
  hs::nn::Linear down;
};

void fill_adapters(const hs::nn::Module& model) {
  for (const Tensor& b : model.parameters("*.lora_B.weight")) hs::assign(b, hs::randn_like(b));
}

}  // namespace

TEST_CASE("an adapter starts as nothing, adds B A x, and merges", "[device][lora]") {
  FOR_EACH_DEVICE();
  TwoLayers model;
  model.to(device);
  const Tensor x = hs::randn({4, 5}, {.device = device});
  const Tensor before = model(x);
  hs::nn::add_lora(model, {.rank = 2, .alpha = 6, .targets = "up"});
  check_close(model(x), before, 0);
  CHECK(std::ranges::count_if(model.parameters(), &Tensor::requires_grad) == 2);

  fill_adapters(model);
  const hs::StateDict state = model.state_dict();
  const Tensor weight =
      model.up.weight + 3 * hs::matmul(state.at("block.up.lora_B.weight"), state.at("block.up.lora_A.weight"));
  const Tensor expected = model.down(hs::tanh(hs::linear(x, weight, model.up.bias)));
  check_close(model(x), expected, 1e-5);
  hs::nn::merge_lora(model);
  check_close(model(x), expected, 1e-5);
  TwoLayers(1).load_state_dict(model.state_dict());
}

TEST_CASE("LoRA trains with each optimizer, on frozen weights that are held once in 16 bits", "[device][lora]") {
  FOR_EACH_DEVICE();
  const std::string name = GENERATE("sgd", "adamw", "adahessian");
  TwoLayers model;
  model.to(device);
  hs::nn::add_lora(model, {.rank = 3, .targets = {"block.up", "*.down"}});
  const auto optimizer = make_optimizer(name, model.parameters());
  const auto amp = hs::amp::initialize(model, hs::amp::Policy().keep_fp32("block.down"));
  const Tensor rounded = hs::cast(model.up.weight, hs::float16);
  const Tensor x = hs::randn({8, 5}, {.device = device});
  const auto loss_of = [&] { return hs::mse_loss(model(x), hs::narrow(x, 1, 0, 3)); };
  const double first = loss_of().item();
  for (int step = 0; step < 20; ++step) optimizer->step(amp, loss_of);
  CHECK(loss_of().item() < 0.7 * first);
  CHECK(model.up.weight.dtype() == hs::float16);
  CHECK(model.down.weight.dtype() == hs::float32);
  check_close(model.up.weight, rounded, 0);
}

TEST_CASE("an adapter is saved alone, and loads only onto its own base model", "[lora]") {
  const TemporaryFolder folder;
  TwoLayers model;
  hs::nn::add_lora(model, {.rank = 2, .base_model = "some/model"});
  fill_adapters(model);
  hs::nn::save_lora(model, folder.path());
  CHECK(hs::load(folder / "adapter_model.safetensors").size() == 4);
  CHECK(hs::load(folder / "adapter_model.safetensors").contains("base_model.model.block.up.lora_A.weight"));
  CHECK(hs::nn::read_lora_base(folder.path()) == "some/model");

  TwoLayers same;
  hs::nn::load_lora(same, folder.path());
  const Tensor x = hs::randn({4, 5});
  check_close(same(x), model(x), 0);
  check_error([&] { hs::nn::load_lora(same, folder.path()); }, {"has an adapter already"});

  TwoLayers other(1);
  TwoLayers wider(0, 7);
  check_error([&] { hs::nn::load_lora(other, folder.path()); }, {"another base model", "other weights"});
  check_error([&] { hs::nn::load_lora(wider, folder.path()); }, {"another base model", "shape (3, 7)"});
  CHECK(!hs::nn::has_lora(other));
  CHECK(other.up.weight.requires_grad());

  TwoLayers fresh;
  write_file(folder / "adapter_config.json", R"({"peft_type": "LORA", "lora_alpha": 4, "use_dora": true})");
  check_error([&] { hs::nn::load_lora(fresh, folder.path()); }, {"use_dora", "not supported"});
  write_file(folder / "adapter_config.json", R"({"peft_type": "LORA"})");
  check_error([&] { hs::nn::load_lora(fresh, folder.path()); }, {"lora_alpha must be a number"});
  write_file(folder / "adapter_config.json", R"({"peft_type": "LORA", "lora_alpha": 4, "use_rslora": "no"})");
  check_error([&] { hs::nn::load_lora(fresh, folder.path()); }, {"use_rslora must be true or false", "no"});
  write_file(folder / "adapter_config.json", R"({"peft_type": "LORA", "alpha_pattern": {"up[": 1}})");
  check_error([&] { hs::nn::load_lora(fresh, folder.path()); }, {"'up['", "regular expression"});
}

TEST_CASE("an adapter whose layers differ in alpha is read, saved and read again", "[lora]") {
  // The first layer's path, "0", is the end of the second's, "1.0".
  const auto build = [](hs::nn::Sequential& model) {
    hs::manual_seed(0);
    model.emplace<hs::nn::Linear>(5, 6);
    model.emplace<hs::nn::Sequential>().emplace<hs::nn::Linear>(6, 3);
  };
  const TemporaryFolder folder;
  hs::nn::Sequential model;
  build(model);
  hs::nn::add_lora(model, {.rank = 2, .alpha = 2});
  fill_adapters(model);
  hs::nn::save_lora(model, folder.path());
  write_file(folder / "adapter_config.json", R"({"peft_type": "LORA", "lora_alpha": 2, "alpha_pattern": {"^0": 6}})");
  const Tensor b = model.parameters("0.lora_B.weight").at(0);
  hs::assign(b, 3 * hs::detach(b));

  const Tensor x = hs::randn({4, 5});
  for (int round = 0; round < 2; ++round) {
    hs::nn::Sequential loaded;
    build(loaded);
    hs::nn::load_lora(loaded, folder.path());
    check_close(loaded(x), model(x), 1e-5);
    hs::nn::save_lora(loaded, folder.path());
  }
}

TEST_CASE("LoRA refuses targets that match nothing, and a merge into a tied weight", "[lora]") {
  TwoLayers model;
  check_error([&] { hs::nn::add_lora(model, {.targets = {"up", "dwn"}}); }, {"'dwn' matches no Linear", "block.down"});
  check_error([&] { hs::nn::add_lora(model, {.rank = 0}); }, {".rank"});
  check_error([&] { hs::nn::merge_lora(model); }, {"no adapter"});

  hs::nn::Sequential tied;
  const Tensor table = tied.emplace<hs::nn::Embedding>(5, 4).weight;
  tied.emplace<hs::nn::Linear>(table);
  hs::nn::add_lora(tied);
  const hs::amp::Autocast autocast(hs::bfloat16);
  tied(hs::arange(3));
  CHECK(table.dtype() == hs::float32);
  check_error([&] { hs::nn::merge_lora(tied); }, {"'1'", "tied"});
}

}  // namespace test
