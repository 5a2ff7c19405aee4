// Several threads on one device. Catch2's assertions are for the main thread only.
#include <future>
#include <latch>
#include <set>
#include <thread>

#include "halfstep/tests/support.h"

namespace test {
namespace {

template <class Work>
auto on_new_thread(const Work& work) {
  return std::async(std::launch::async, work).get();
}

/// Four steps from `seed`, of which a GPU captures the second. It calls `meanwhile` inside each forward pass.
hs::StateDict train_small_net(hs::Device device, std::uint64_t seed, const std::function<void()>& meanwhile) {
  hs::manual_seed(seed);
  SmallNet net(device);
  const auto optimizer = make_optimizer("adamw", net.parameters());
  const auto loss_of = [&](const std::vector<Tensor>& /*batch*/) {
    const Tensor logits = net(net.images);
    meanwhile();
    return hs::cross_entropy(logits, net.labels);
  };
  hs::optim::StepGraph graph(*optimizer, hs::amp::initialize(net, {}, {.dtype = hs::bfloat16}), loss_of,
                             {.on_eager = [](const std::string& reason) { throw std::logic_error(reason); }});
  for (int step = 0; step < 4; ++step) graph.step({});
  graph.finish();
  return net.state_dict();
}

Tensor loss_for_label(const Tensor& label) {
  return hs::cross_entropy(hs::ones({1, 3}, {.device = label.device()}), label);
}

Tensor label_on(hs::Device device, double value) {
  return hs::full({1}, value, {.dtype = hs::int64, .device = device});
}

}  // namespace

TEST_CASE("models that train at once on separate threads end as they do alone", "[device][threads]") {
  FOR_EACH_DEVICE();
  const auto train = [&](std::uint64_t seed) { return train_small_net(device, seed, std::this_thread::yield); };
  std::vector<std::future<hs::StateDict>> together;
  for (const std::uint64_t seed : {0, 1, 2}) together.push_back(std::async(std::launch::async, train, seed));
  for (const auto& result : together) result.wait();
  for (const std::uint64_t seed : {0, 1, 2}) check_identical(together[seed].get(), train(seed));
}

TEST_CASE("a capture records nothing of another thread's, which computes, reads and frees meanwhile",
          "[device][threads]") {
  FOR_EACH_DEVICE();
  if (device.is_cpu()) SKIP("the CPU has no graphs");
  const SmallNet other(device);
  const double expected = other.loss().item();
  const Tensor counter = hs::zeros({}, {.device = device});
  Values seen;
  std::vector<Tensor> kept;
  const hs::StateDict disturbed = train_small_net(device, 1, [&] {
    on_new_thread([&] {
      seen.push_back(other.loss().item());
      hs::assign(counter, counter + 1);
      kept.push_back(hs::full({6, 3}, 7, {.device = device}));
      hs::empty_cache(device);
    });
  });
  CHECK(seen == Values{expected, expected});
  CHECK(counter.item() == 2);
  for (const Tensor& sevens : kept) check_close(sevens, Values(18, 7), 0);
  check_identical(disturbed, train_small_net(device, 1, [] {}));
}

TEST_CASE("a step that has another thread do part of its work is not captured", "[device][threads]") {
  FOR_EACH_DEVICE();
  if (device.is_cpu()) SKIP("the CPU has no graphs");
  const Tensor w = parameter({0}, device);
  hs::optim::SGD optimizer({w}, {.lr = 1});
  hs::nn::Linear unused(1, 1);
  hs::optim::StepGraph graph(
      optimizer, hs::amp::initialize(unused, {}, {.dtype = hs::bfloat16}),
      [&](const std::vector<Tensor>& batch) { return hs::sum(w * on_new_thread([&] { return 2 * batch[0]; })); });
  for (const double x : {1, 2, 3, 4}) graph.step({hs::full({1}, x)});
  graph.finish();
  check_close(w, {-20});
}

TEST_CASE("a tensor may be used and freed on another thread while its kernels are still to run", "[device][threads]") {
  FOR_EACH_DEVICE();
  Tensor made = on_new_thread([&] { return hs::ones({1000}, {.device = device}) + 1; });
  const Tensor tripled = 3 * made;
  const Tensor reused = on_new_thread([&] {
    made = Tensor();
    return hs::zeros({1000}, {.device = device});
  });
  check_close(tripled, Values(1000, 6), 0);
  check_close(reused, Values(1000, 0), 0);
}

TEST_CASE("a bad label is an error on its own thread, and on no other", "[device][threads]") {
  FOR_EACH_DEVICE();
  if (device.is_cpu()) SKIP("the CPU throws at once");
  std::latch issued(1);
  std::latch has_read(1);
  auto careless = std::async(std::launch::async, [&] {
    const Tensor loss = loss_for_label(label_on(device, 5));
    issued.count_down();
    has_read.wait();
    loss.item();
  });
  issued.wait();
  CHECK_NOTHROW(loss_for_label(label_on(device, 2)).item());
  has_read.count_down();
  check_error([&] { careless.get(); }, {"label 5"});
}

TEST_CASE("a bad label is not lost when its thread ends, or when its graph moves to another", "[device][threads]") {
  FOR_EACH_DEVICE();
  check_error([&] { on_new_thread([&] { return loss_for_label(label_on(device, 6)); }).item(); }, {"label 6"});

  const SmallNet net(device);
  hs::nn::Linear unused(1, 1);
  const auto optimizer = make_optimizer("sgd", net.parameters());
  hs::optim::StepGraph graph(*optimizer, hs::amp::initialize(unused, {}, {.dtype = hs::bfloat16}),
                             [&](const std::vector<Tensor>& batch) { return net.loss() + loss_for_label(batch[0]); });
  for (int step = 0; step < 2; ++step) graph.step({label_on(device, 0)});
  graph.finish();
  const hs::RngState state = hs::rng_state();
  const auto bad_step = [&] {
    hs::set_rng_state(state);
    graph.step({label_on(device, 7)});
    graph.finish();
  };
  check_error([&] { on_new_thread(bad_step); }, {"label 7"});
  CHECK_NOTHROW(hs::synchronize(device));
}

TEST_CASE("new threads draw numbers of their own, which follow from the seed") {
  const auto draws = [](std::uint64_t seed) {
    hs::manual_seed(seed);
    const auto draw = [] { return hs::rand({}).item(); };
    return Values{draw(), on_new_thread(draw), on_new_thread(draw)};
  };
  CHECK(draws(1234) == draws(1234));
  std::set<double> all;
  for (const std::uint64_t seed : {0, 1234, 1235}) std::ranges::copy(draws(seed), std::inserter(all, all.end()));
  CHECK(all.size() == 9);
}

}  // namespace test
