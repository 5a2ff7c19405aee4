#include <algorithm>

#include "halfstep/tests/support.h"

namespace test {
namespace {

struct Forgetful : hs::nn::Layer<Forgetful> {
  Forgetful() { add("known", known); }
  Tensor forward(const Tensor& x) { return forgotten(dropout(known(x))); }

  hs::nn::Linear known{2, 2};
  hs::nn::Dropout dropout;
  hs::nn::Linear forgotten{2, 3};
};

struct Tied : hs::nn::Layer<Tied> {
  Tied() {
    add("in", embedding);
    add_parameter("out", embedding.weight);
  }
  void add_again() { add("in", embedding); }

  hs::nn::Embedding embedding{3, 2};
};

}  // namespace

TEST_CASE("a module lists its tensors by dotted name, and a tied one once") {
  const SmallNet net({});
  std::string names;
  for (const auto& [name, tensor] : net.named_parameters()) names += name + " ";
  for (const auto& [name, tensor] : net.named_buffers()) names += name + " ";
  CHECK(names ==
        "conv.weight norm.weight norm.bias head.weight head.bias norm.running_mean norm.running_var "
        "norm.num_batches_tracked ");
  Tied tied;
  CHECK(tied.parameters().size() == 1);
  CHECK(tied.state_dict().size() == 2);
  check_error([&] { tied.add_again(); }, {"'in'", "taken"});
}

TEST_CASE("calling a trainable layer that was never added is an error") {
  Forgetful model;
  check_error([&] { model(hs::ones({1, 2})); }, {"never added", "(3, 2)", "add(\"name\", layer)"});
  model.forgotten.freeze();
  CHECK(model(hs::ones({1, 2})).shape() == hs::Shape{1, 3});
}

TEST_CASE("a state dict is a snapshot, and loading one keeps identities or changes nothing") {
  SmallNet net({});
  const Tensor handle = net.head.bias;
  const hs::StateDict snapshot = net.state_dict();
  hs::assign(handle, handle + 1);
  const hs::StateDict changed = net.state_dict();

  hs::StateDict wrong = snapshot;
  wrong.erase("norm.bias");
  wrong["extra"] = hs::ones({1});
  const hs::StateDict partial = wrong;
  wrong["conv.weight"] = hs::ones({2});
  check_error([&] { net.load_state_dict(wrong); },
              {"norm.bias is missing", "extra is not in the model", "conv.weight has shape (2)"});
  check_identical(net.state_dict(), changed);
  net.load_state_dict(partial, {.strict = false});
  check_close(handle, snapshot.at("head.bias"), 0);
}

TEST_CASE("eval and freeze both stop a batch norm's statistics") {
  SmallNet net({});
  net.eval();
  const double in_eval = net.loss().item();
  net.train();
  net.freeze("norm");
  hs::backward(net.loss());
  CHECK(net.loss().item() == in_eval);
  CHECK(net.norm.num_batches_tracked.item() == 0);
  CHECK_FALSE(net.norm.weight.grad().defined());
  CHECK(net.conv.weight.grad().defined());
  check_error([&] { net.freeze("nrom"); }, {"'nrom' matches no parameter"});
}

TEST_CASE("a 16-bit model keeps its batch norm in FP32", "[device]") {
  FOR_EACH_DEVICE();
  SmallNet net(device);
  net.to(hs::float16);
  CHECK(net.conv.weight.dtype() == hs::float16);
  CHECK(net.norm.weight.dtype() == hs::float32);
  CHECK(net.norm.num_batches_tracked.dtype() == hs::int64);
  CHECK(net(hs::cast(net.images, hs::float16)).dtype() == hs::float16);
}

TEST_CASE("ema_update averages parameters and statistics, and copies counters", "[device]") {
  FOR_EACH_DEVICE();
  SmallNet teacher(device);
  const SmallNet student(device);
  (void)student.loss();
  const Tensor expected = 0.75 * teacher.head.weight + 0.25 * student.head.weight;
  CHECK(hs::nn::ema_update(teacher, student, 0.75));
  check_close(teacher.head.weight, expected);
  check_close(teacher.norm.running_mean, student.norm.running_mean / 4);
  CHECK(teacher.norm.num_batches_tracked.item() == 1);
  check_error([&] { hs::nn::ema_update(teacher, student.head, 0.5); }, {"alike"});
}

TEST_CASE("batches give each example once, with its label", "[device]") {
  FOR_EACH_DEVICE();
  const Tensor labels = hs::arange(11);
  const Tensor inputs = hs::stack({labels * 2, labels * 3}, 1);
  std::vector<Tensor> seen;
  for (const auto& [x, y] : hs::nn::batches(inputs, labels, {.size = 4, .device = device})) {
    CHECK(x.device() == device);
    check_close(hs::select(x, 1, 1), y * 3, 0);
    seen.push_back(y);
  }
  CHECK(seen.size() == 3);
  Values order = hs::cat(seen).to_vector<double>();
  CHECK_FALSE(std::ranges::is_sorted(order));
  std::ranges::sort(order);
  check_close(labels, order, 0);
  CHECK(hs::nn::batches(inputs, labels, {.size = 4, .drop_last = true}).size() == 2);
  check_error([&] { hs::nn::batches(inputs, hs::arange(3)); }, {"(11, 2) and (3)"});
}

TEST_CASE("a load that is not strict says what it passed over") {
  hs::nn::Linear layer(2, 2);
  const hs::nn::LoadResult result = layer.load_state_dict({{"module.bias", hs::ones({2})}}, {.strict = false});
  CHECK(result.missing == std::vector<std::string>{"bias", "weight"});
  CHECK(result.unexpected == std::vector<std::string>{"module.bias"});
}

TEST_CASE("a tied weight loads under any one of its names") {
  hs::nn::Sequential net;
  const Tensor weight = net.emplace<hs::nn::Embedding>(1, 2).weight;
  net.emplace<hs::nn::Linear>(weight);
  CHECK(net.load_state_dict({{GENERATE("0.weight", "1.weight"), hs::ones({1, 2})}}).missing.empty());
  check_close(weight, {1, 1}, 0);
  const hs::StateDict untied = {{"0.weight", hs::ones({1, 2})}, {"1.weight", hs::zeros({1, 2})}};
  check_error([&] { net.load_state_dict(untied); }, {"0.weight and 1.weight differ", "ties them"});
}

TEST_CASE("a 16-bit teacher follows its student as an FP32 one does", "[device]") {
  FOR_EACH_DEVICE();
  hs::nn::Linear student(hs::full({1, 1}, 2));
  hs::nn::Linear teacher(hs::ones({1, 1}));
  student.to(device);
  teacher.to(device, GENERATE(hs::float16, hs::bfloat16));
  for (int step = 0; step < 100; ++step) hs::nn::ema_update(teacher, student, 0.9997);
  check_close(teacher.weight, hs::full({1, 1}, 2 - std::pow(0.9997, 100), {.dtype = teacher.weight.dtype()}), 0);
}

}  // namespace test
