// What a step asks of a GPU, from the counts that the simulator writes when a process ends. The difference between a
// short run and a longer one is the steady state.
#include <dlfcn.h>

#include <cstdlib>

#include "halfstep/kernels/network.h"
#include "halfstep/tests/apps/workplace.h"
#include "halfstep/tests/optim/graph_cases.h"

namespace test {
namespace {

bool is_simulated() {
  const char* preloaded = std::getenv("LD_PRELOAD");
  return preloaded != nullptr && std::string_view(preloaded).find("cudasim") != std::string_view::npos;
}

std::map<std::string, std::int64_t> counts_of_one_step(const std::string& model, const std::string& optimizer,
                                                       bool capture) {
  std::map<std::string, std::int64_t> counts;
  for (const int steps : {2, 3}) {
    Workplace place;
    place.program = "halfstep_tests";
    place.variables = {{"CUDASIM_REPORT", place.folder / "report.json"},
                       {"HALFSTEP_TEST_STEPS", Json{model, optimizer, capture, steps}.dump()}};
    const Finished finished = place.run("[steps]");
    INFO(finished.output << finished.errors);
    REQUIRE(finished.status == 0);
    const Json report = Json::parse(read_file(place.folder / "report.json"));
    for (const auto& [name, count] : report.items()) {
      if (count.is_number()) counts[name] = count.get<std::int64_t>() - counts[name];
    }
  }
  return counts;
}

struct JobOfOne : hs::kernels::Network {
  int rank() const override { return 0; }
  int size() const override { return 1; }
  int host() const override { return 0; }
  void start_sum(const hs::kernels::Flat& /*values*/) override {}
  void finish_sums() override {}
  void broadcast(void* /*data*/, std::size_t /*bytes*/) override {}
  std::vector<std::string> gather(const std::string& message) override { return {message}; }
};

}  // namespace

TEST_CASE("the steps that the next test counts", "[.][steps]") {
  const char* given = std::getenv("HALFSTEP_TEST_STEPS");
  REQUIRE(given != nullptr);
  const Json steps = Json::parse(given);
  GraphCase run(steps[0], steps[1], hs::Device::cuda(), 6, {.capture = steps[2]});
  for (int step = 0; step < steps[3]; ++step) run.graph.step(run.batch());
  CHECK(run.graph.finish()->applied());
}

TEST_CASE("a GPU step allocates nothing, waits only for the step before, and is few launches or one", "[counts]") {
  if (!is_simulated()) SKIP("it needs the simulator");
  const std::string model = GENERATE("t5", "resnet18");
  const std::string optimizer = GENERATE("sgd", "adamw", "adahessian");
  std::int64_t eager_launches = 0;
  for (const bool capture : {false, true}) {
    auto counts = counts_of_one_step(model, optimizer, capture);
    INFO(model << ", " << optimizer << ": " << Json(counts));
    CHECK(counts.at("malloc_calls") + counts.at("malloc_async_calls") == 0);
    // One wait, and one small copy for it to read: those of the previous step's verdict.
    CHECK(counts.at("host_synchronisations") == 1);
    CHECK(counts.at("device_to_host_bytes") < 256);
    CHECK(counts.at("graph_launches") == (capture ? 1 : 0));
    const std::int64_t launches = counts.at("kernel_launches") + counts.at("library_calls");
    // The simulator counts what a graph holds too: the eager step's work, with nothing beside it.
    if (!capture) eager_launches = launches;
    CHECK(launches == eager_launches);
    if (optimizer != "adahessian") CHECK(launches <= (model == "t5" ? 700 : 250));
  }
}

TEST_CASE("plans that were timed give the first plan's result", "[device]") {
  FOR_EACH_DEVICE();
  const auto draw = [&](const hs::Shape& shape) { return hs::randint(-2, 3, shape, {.dtype = hs::float16}); };
  const Tensor a = draw({1024, 512});
  const Tensor x = draw({4, 128, 32, 32});
  const Tensor w = draw({128, 128, 3, 3});
  const auto results = [&](hs::Device on) {
    const Tensor bias = hs::to(hs::select(a, 1, 0), on);
    return std::vector{hs::linear(hs::to(a, on), hs::to(a, on), bias),
                       hs::conv2d(hs::to(x, on), hs::to(w, on), {.bias = hs::narrow(bias, 0, 0, 128), .padding = 1})};
  };
  CHECK(relative_error(results(device), results({})) < 1e-5);
}

TEST_CASE("NCCL itself takes our calls, in a job of one", "[device][nccl]") {
  FOR_EACH_DEVICE();
  if (device.is_cpu()) return;
  if (is_simulated() || dlopen("libnccl.so.2", RTLD_NOW) == nullptr) SKIP("it needs a real GPU, and NCCL");
  static JobOfOne job;
  hs::kernels::Collectives& nccl = *hs::kernels::connect(job, device);
  const Tensor a = hs::randn({4096, 4096}, {.device = device});
  const Tensor expected = hs::matmul(a, a);
  const Tensor product = hs::matmul(a, a);  // It is still running when the sum starts, which must poll until it ends.
  nccl.start_sum({product.data(), product.dtype(), product.numel()});
  nccl.finish_sums();
  nccl.broadcast(product.data(), product.numel() * sizeof(float));
  CHECK(hs::sum(product != expected).item() == 0);
}

TEST_CASE("both apps train on the device, and resume there", "[device][apps]") {
  FOR_EACH_DEVICE();
  if (device.is_cpu()) return;  // The [program] tests cover the CPU.
  const Workplace place;
  place.add_t5();
  for (const std::string command :
       {"t5 train --weights t5 --data pairs.tsv --batch 3 --max-target-length 8 --out t5-",
        "resnet18 train --data photos --valid photos --batch 4 --freeze layer* --lr 0.001 --out resnet-"}) {
    const std::string shared =
        " --precision fp16 --init-scale 64 --schedule constant --warmup 0 --eval-every 2 --deterministic --json "
        "--device " +
        to_string(device);
    const Finished whole = place.run(command + "whole --steps 4" + shared);
    CHECK(whole.errors.find("eagerly") == std::string::npos);
    place.run(command + "parts --steps 2 --no-graph" + shared).json();
    CHECK(place.run(command + "parts --steps 4 --no-graph --resume" + shared).json()["loss"] == whole.json()["loss"]);
    CHECK(whole.json()["skipped_steps"] == 0);
  }
}

}  // namespace test
