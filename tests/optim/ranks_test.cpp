// The tests tagged [rank] run in every rank of a job, which the last test here starts. Each rank also trains a model
// alone on the whole batch, as the reference.
#include <dlfcn.h>

#include "halfstep/tests/apps/workplace.h"

namespace test {
namespace {

using hs::optim::World;

/// Two real ranks may not share a GPU, but those of the simulator have one each.
hs::Device device_of_rank() {
  if (std::getenv("HALFSTEP_TEST_STAND_IN") == nullptr) return hs::Device::cpu();
  const fs::path file = fs::read_symlink("/proc/self/exe").parent_path() / "../lib/stand-in/libnccl.so.2";
  REQUIRE(dlopen(file.c_str(), RTLD_NOW) != nullptr);
  return hs::Device::cuda();
}

void check_same_on_all_ranks(const hs::StateDict& state) {
  std::string bytes;
  for (const auto& [name, tensor] : state) {
    const Values values = tensor.to_vector<double>();
    bytes += name + std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double));
  }
  const std::vector<std::string> all = World::join().gather(bytes);
  CHECK(std::ranges::count(all, bytes) == World::join().size());
}

/// Its ranks begin with different weights.
struct RankNet : hs::nn::Layer<RankNet> {
  explicit RankNet(std::uint64_t seed) : seeded((hs::manual_seed(seed), true)) {
    add("first", first);
    add("second", second);
    add("rare", rare);
    add("unused", unused);
    to(device);
  }

  Tensor forward(const Tensor& x) const { return second(hs::tanh(first(x))); }
  Tensor loss(const Tensor& x) const { return hs::mean(hs::pow((*this)(hs::to(x, device)) - 1, 2)); }

  hs::Device device = device_of_rank();
  bool seeded;
  hs::nn::Linear first{3, 5}, second{5, 2}, rare{3, 2}, unused{1, 1};
};

}  // namespace

TEST_CASE("ranks take the steps of one process, also with uneven parts and with none", "[.][rank]") {
  const std::string name = GENERATE("sgd", "adamw", "adahessian");
  const bool accumulates = GENERATE(false, true);
  INFO(name << (accumulates ? ", in two micro-batches" : ""));
  const World world = World::join();
  RankNet alone(0);
  const auto reference = make_optimizer(name, alone.parameters());
  RankNet shared(world.rank());
  const auto optimizer = make_optimizer(name, shared.parameters());
  optimizer->distribute(world);

  hs::manual_seed(1);
  for (const std::int64_t count : {6, 5, 1, 2}) {
    const std::vector<Tensor> batches = {hs::randn({count, 3}), hs::randn({count, 3})};
    const hs::optim::Part part = world.part_of(count);
    for (std::size_t i = accumulates ? 0 : 1; i < 2; ++i) {
      reference->backward(alone.loss(batches[i]));
      if (part.length == 0) continue;
      optimizer->backward(shared.loss(hs::narrow(batches[i], 0, part.start, part.length)),
                          {.weight = part.weight, .last = i == 1});
    }
    if (part.length > 0) check_close(shared.first.weight.grad(), alone.first.weight.grad());
    check_close(optimizer->step().grad_norm(), reference->step().grad_norm(), 1e-5);
  }
  CHECK(relative_error(shared.parameters(), alone.parameters()) < 1e-5);
  check_identical(shared.unused.state_dict(), alone.unused.state_dict());
  check_same_on_all_ranks(shared.state_dict());
  check_same_on_all_ranks(optimizer->state_dict());
}

TEST_CASE("a parameter that one rank alone uses, and a second loss, are averaged too", "[.][rank]") {
  const World world = World::join();
  RankNet model(0);
  hs::optim::SGD optimizer(model.parameters(), {.lr = 1});
  optimizer.distribute(world);
  const Tensor x = hs::ones({1, 3}, {.device = model.device});
  const Tensor before = hs::clone(hs::detach(model.rare.bias));
  optimizer.backward(world.rank() == 1 ? hs::sum(model.rare(x)) : model.loss(x));
  optimizer.backward(world.rank() * hs::sum(model.rare(x)));
  optimizer.step();
  check_close(model.rare.bias, before - (1.0 / world.size() + (world.size() - 1) / 2.0));
  check_same_on_all_ranks(model.state_dict());
}

TEST_CASE("gradients in several buckets and dtypes are averaged", "[.][rank]") {
  const World world = World::join();
  const hs::Device device = device_of_rank();
  const std::int64_t large = device.is_cpu() ? 3 << 20 : 100;
  std::vector<Tensor> weights;
  for (const hs::DType dtype : {hs::float32, hs::float32, hs::float64, hs::bfloat16}) {
    weights.push_back(hs::zeros({weights.size() < 2 ? large : 7}, {dtype, device, true}));
  }
  hs::optim::SGD optimizer(weights, {});
  optimizer.distribute(world);
  Tensor loss = hs::zeros({}, {.device = device});
  for (const Tensor& weight : weights) loss = loss + 2 * world.rank() * hs::sum(weight);
  optimizer.backward(loss);
  for (const Tensor& weight : weights) CHECK(hs::sum(hs::abs(weight.grad() - (world.size() - 1))).item() == 0);
}

TEST_CASE("gradients that overflow on one rank make all skip and halve their scale", "[.][rank]") {
  const World world = World::join();
  RankNet model(0);
  const hs::amp::GradScaler scaler({.init_scale = 64, .growth_interval = 2});
  const auto optimizer = make_optimizer(GENERATE("sgd", "adamw", "adahessian"), model.parameters(), scaler);
  optimizer->distribute(world);
  const Values scales = {64, 32, 32, 64};
  for (std::size_t step = 0; step < scales.size(); ++step) {
    const hs::amp::Autocast autocast(hs::float16);
    const double factor = step == 1 && world.rank() == 1 ? 1e5 : 1;
    if (step != 3 || world.rank() != 0) optimizer->backward(factor * model.loss(hs::randn({2, 3}) + world.rank()));
    CHECK(optimizer->step().applied() == (step != 1));
    CHECK(scaler.loss_scale() == scales[step]);
    check_same_on_all_ranks(model.state_dict());
    check_same_on_all_ranks(optimizer->state_dict());
  }
}

TEST_CASE("activations that overflow on one rank make all promote, and NaN there stops all", "[.][rank]") {
  const World world = World::join();
  RankNet model(0);
  const auto amp = hs::amp::initialize(model, {}, {.scaler = hs::amp::GradScalerOptions{.init_scale = 4}});
  hs::optim::AdamW optimizer(model.parameters(), {});
  optimizer.distribute(world);
  const auto step_with = [&](double value) {
    const Tensor x = hs::full({2, 3}, world.rank() == 1 ? value : 1, {.device = model.device});
    const Values weights(world.rank() == 2 ? 0 : 1, 1);
    return optimizer.step(amp, weights, [&](std::size_t /*only*/) { return model.loss(x); });
  };
  const hs::optim::StepResult result = step_with(1e6);
  CHECK(result.applied());
  REQUIRE(amp.promotions().size() == 1);
  CHECK(amp.promotions()[0].kept == "first");
  check_same_on_all_ranks({{"loss", hs::full({}, result.loss(), {.dtype = hs::float64})}});
  check_error([&] { step_with(nan); }, {"On rank 1", "The input is not finite"});
  CHECK(step_with(1).applied());
  check_same_on_all_ranks(model.state_dict());
}

TEST_CASE("ranks drop out different elements, and otherwise draw alike", "[.][rank]") {
  const World world = World::join();
  RankNet model(0);
  hs::optim::SGD optimizer(model.parameters(), {});
  optimizer.distribute(world);
  const Tensor x = hs::dropout(hs::ones({40 + 30 * world.rank(), 3}), 0.5);
  const std::vector<std::string> masks = world.gather(Json(hs::narrow(x, 0, 0, 40).to_vector()).dump());
  CHECK(std::ranges::count(masks, masks[world.rank()]) == 1);
  optimizer.backward(model.loss(x));
  optimizer.step();
  check_same_on_all_ranks({{"drawn", hs::randn({4})}});
}

TEST_CASE("ranks with other models or rates are told what differs", "[.][rank]") {
  const World world = World::join();
  hs::optim::SGD faster({parameter({1})}, {.lr = world.rank() == 1 ? 0.5 : 0.25});
  check_error([&] { faster.distribute(world); }, {"its lr: 0.25 on rank 0, but 0.5 on rank 1"});
  hs::optim::SGD larger({parameter(Values(world.rank() == 1 ? 3 : 2))}, {});
  check_error([&] { larger.distribute(world); }, {"tensor 0: 'float32 (2)", "but 'float32 (3)"});
}

TEST_CASE("rank 0 leaves early", "[.][leaves]") {
  if (World::join().rank() > 0) CHECK(World::join().sum(1) == World::join().size());
}

TEST_CASE("a world of one needs no launcher", "[optim]") {
  const World world = World::join();
  CHECK(world.size() == 1);
  CHECK(world.device() == hs::Device::best());
  CHECK(world.sum(-inf) == -inf);
  CHECK(world.part_of(7).length == 7);
  CHECK(world.part_of(7).weight == 1);
}

TEST_CASE("the library's tests pass in every rank", "[ranks]") {
  SKIP_WITHOUT(launcher());
  Workplace place;
  place.program = "halfstep_tests";
  place.ranks = GENERATE(2, 3);
  const Finished finished = place.run("[rank] --order decl");
  INFO(finished.output << finished.errors);
  CHECK(finished.status == 0);
  check_contains(finished.output, {"All tests passed"});
}

TEST_CASE("they pass on the CUDA back end, with a stand-in for NCCL", "[.][stand-in]") {
  SKIP_WITHOUT(launcher());
  Workplace place;
  place.program = "halfstep_tests";
  place.ranks = 2;
  place.variables["HALFSTEP_TEST_STAND_IN"] = "1";
  const Finished finished = place.run("[rank] --order decl");
  INFO(finished.output << finished.errors);
  CHECK(finished.status == 0);

  place.program = "halfstep";
  place.check_refused("resnet18 train --data photos", 1, {"2 ranks on this machine need a GPU each, and it has 1"});
}

TEST_CASE("a rank that ends too soon does not leave the others waiting", "[ranks]") {
  SKIP_WITHOUT(launcher());
  Workplace place;
  place.program = "halfstep_tests";
  place.ranks = 3;
  const Finished finished = place.run("[leaves]");
  CHECK(finished.status != 0);
  check_contains(finished.output, {"rank 0 has ended while rank 1 still needs it"});
}

}  // namespace test
