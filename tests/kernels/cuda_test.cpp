// The CUDA back end. Tests that are hidden with [.] run in a process that another test here starts.
#include <dlfcn.h>

#include <cstdlib>
#include <future>

#include "halfstep/kernels/cuda/libraries/batch_parts.h"
#include "halfstep/kernels/plugin.h"
#include "halfstep/tests/apps/workplace.h"
#include "halfstep/tests/optim/graph_cases.h"

namespace test {
namespace {

bool is_simulated() {
  const char* preloaded = std::getenv("LD_PRELOAD");
  return preloaded != nullptr && std::string_view(preloaded).find("cudasim") != std::string_view::npos;
}

/// The simulator writes counts when a process ends. A longer run less a short one is the steady state.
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

/// Makes the programs of a place meet one of the quirks of tests/stand_ins/cuda_quirks.cpp.
void add_quirk(Workplace& place, const std::string& quirk) {
  const fs::path library = fs::read_symlink("/proc/self/exe").parent_path() / "../lib/stand-in/libcuda_quirks.so";
  REQUIRE(fs::exists(library));
  const char* simulator = std::getenv("LD_PRELOAD");
  place.variables["LD_PRELOAD"] = library.string() + ':' + (simulator != nullptr ? simulator : "");
  place.variables["HALFSTEP_TEST_QUIRK"] = quirk;
}

void check_with_quirk(const std::string& quirk, const std::string& tag) {
  Workplace place;
  place.program = "halfstep_tests";
  add_quirk(place, quirk);
  const Finished finished = place.run(tag);
  INFO(quirk << '\n' << finished.output << finished.errors);
  CHECK(finished.status == 0);
  check_contains(finished.output, {"All tests passed"});
}

/// Of 16 channels by 4 by 4, with every input `x` and every weight `w`.
Tensor uniform_convolution(double x, double w, hs::Device device) {
  const hs::TensorOptions half{.dtype = hs::float16, .device = device};
  return hs::conv2d(hs::full({1, 16, 6, 6}, x, half), hs::full({16, 16, 3, 3}, w, half));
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
    // One wait, and one small copy for it to read: those of the previous step's status.
    CHECK(counts.at("host_synchronisations") == 1);
    CHECK(counts.at("device_to_host_bytes") < 256);
    CHECK(counts.at("graph_launches") == (capture ? 1 : 0));
    const std::int64_t launches = counts.at("kernel_launches") + counts.at("library_calls");
    // The simulator counts what a graph holds too: the eager step's work, with nothing beside it.
    if (!capture) eager_launches = launches;
    CHECK(launches == eager_launches);
    if (optimizer != "adahessian") CHECK(launches <= (model == "t5" ? 700 : 250));
    CHECK(launches <= 2800);
  }
}

TEST_CASE("plans that were timed give the first plan's result", "[device]") {
  FOR_EACH_DEVICE();
  if (device.is_cpu()) SKIP("only a GPU times plans");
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

TEST_CASE("a convolution in parts of its batch gives the whole one's y, x and w", "[device]") {
  FOR_EACH_DEVICE();
  using hs::kernels::Convolution;
  const auto draw = [&](const hs::Shape& shape) {
    return hs::randint(-2, 3, shape, {.dtype = hs::float16, .device = device});
  };
  // The kernels' tensors are channels-last.
  for (const Convolution::Result result : {Convolution::Result::y, Convolution::Result::x, Convolution::Result::w}) {
    const Convolution problem{result, hs::float16, 5, 3, 8, 1, {6, 3}, {5, 2}};
    const std::vector<Tensor> whole = {draw({5, 4, 4, 8}), draw({5, 6, 5, 3}), draw({8, 3, 2, 3})};
    const std::vector<Tensor> parts = {hs::clone(whole[0]), hs::clone(whole[1]), hs::clone(whole[2])};
    const Tensor sum = hs::ones({problem.w_size()}, {.device = device});
    hs::kernels::Backend& backend = hs::kernels::backend(device);
    backend.convolve(problem, whole[1].data(), whole[2].data(), whole[0].data(), nullptr);
    hs::kernels::cuda::convolve_in_parts(backend, problem, 2, parts[1].data(), parts[2].data(), parts[0].data(),
                                         sum.data());
    CHECK(relative_error(parts, whole) == 0);
  }
}

TEST_CASE("a batch is split only at 2^31 elements, and then evenly", "[kernels]") {
  const auto images = [](std::int64_t batch, std::int64_t side) {
    return hs::kernels::cuda::images_per_part(
        {.batch = batch, .channels = 8, .filters = 64, .height = {side}, .width = {side}});
  };
  CHECK(images(511, 256) == 511);
  CHECK(images(512, 256) == 256);
  CHECK(images(1023, 256) == 341);
  CHECK(images(3, 8192) == 1);
}

TEST_CASE("elements of a convolution that no product reaches do not disqualify a plan", "[device]") {
  FOR_EACH_DEVICE();
  if (device.is_cpu()) SKIP("only a GPU checks plans");
  const hs::TensorOptions trained{.dtype = hs::float16, .device = device, .requires_grad = true};
  hs::backward(hs::sum(hs::conv2d(hs::ones({2, 24, 6, 8}, trained), hs::ones({40, 24, 1, 1}, trained), {.stride = 2})));
  hs::backward(
      hs::sum(hs::conv2d(hs::ones({2, 24, 1, 4}, trained), hs::ones({40, 24, 3, 3}, trained), {.padding = 1})));
  CHECK(std::ranges::none_of(hs::kernels::slow_plans(device), [](const std::string& line) {
    return line.find("(40, 24, ") != std::string::npos && line.find("runs in float32") != std::string::npos;
  }));
}

TEST_CASE("a convolution keeps all that is not finite, in a small workspace", "[.][convolves]") {
  const hs::Device gpu = hs::Device::cuda();
  check_close(uniform_convolution(1, 2, gpu), Values(256, 288));
  check_close(uniform_convolution(-100, 100, gpu), Values(256, -inf));
  check_close(uniform_convolution(100, 100, gpu), Values(256, inf));
  check_close(uniform_convolution(nan, 1, gpu), Values(256, nan));
  CHECK(hs::memory_stats(gpu).peak_bytes < 256 << 20);
}

TEST_CASE("a convolution goes on when its workspace no longer fits", "[.][crowded]") {
  const hs::Device gpu = hs::Device::cuda();
  check_close(uniform_convolution(1, 2, gpu), Values(256, 288));
  REQUIRE(hs::memory_stats(gpu).peak_bytes > 64 << 20);
  hs::set_memory_limit(gpu, 32 << 20);
  check_close(uniform_convolution(1, 2, gpu), Values(256, 288));
}

TEST_CASE("a convolution in FP32 for want of a 16-bit plan is listed as slow", "[.][widens]") {
  check_close(uniform_convolution(1, 2, hs::Device::cuda()), Values(256, 288));
  check_contains(hs::kernels::slow_plans(hs::Device::cuda()).at(0), {"(1, 16, 6, 6)", "float32 without tensor cores"});
}

TEST_CASE("a deterministic convolution takes no other kind of plan, not even one that it has", "[.][varies]") {
  check_close(uniform_convolution(1, 2, hs::Device::cuda()), Values(256, 288));
  hs::set_deterministic(true);
  check_error([] { uniform_convolution(1, 2, hs::Device::cuda()); }, {"conv2d", "set_deterministic(false)"});
}

TEST_CASE("a product of ones counts them", "[.][multiplies]") {
  const Tensor a = hs::ones({8, 8}, {.device = hs::Device::cuda()});
  check_close(hs::matmul(a, a), Values(64, 8));
}

TEST_CASE("a model trains on the second GPU, and is read and freed on new threads", "[.][second]") {
  const hs::Device gpu = hs::Device::cuda(1);
  SmallNet net(gpu);
  const auto optimizer = make_optimizer("sgd", net.parameters());
  const auto amp = hs::amp::initialize(net, {}, {.dtype = hs::bfloat16});
  amp.trace([&] { return net.loss(); });
  std::optional<hs::optim::StepGraph> graph;
  graph.emplace(*optimizer, amp, [&](const std::vector<Tensor>& /*batch*/) { return net.loss(); });
  for (int step = 0; step < 3; ++step) graph->step({});
  CHECK(graph->replays() == 2);
  CHECK(std::async(std::launch::async, [&] { return graph->finish()->applied(); }).get());
  std::async(std::launch::async, [&] { hs::synchronize(gpu); }).get();
  std::async(std::launch::async, [&] { graph.reset(); }).get();
  std::async(std::launch::async, [&] { hs::empty_cache(gpu); }).get();
}

TEST_CASE("the back end is right on a GPU or with a library that has a quirk", "[stand-in]") {
  if (!is_simulated()) SKIP("it needs the simulator");
  for (const char* quirk : {"the first plan loses one -inf", "the first plan loses one inf",
                            "the first plan loses one NaN", "the first plan fails", "the first plan needs 1 GiB"}) {
    check_with_quirk(quirk, "[convolves]");
  }
  check_with_quirk("the first plan needs 128 MiB", "[crowded]");
  check_with_quirk("every FP16 plan fails", "[widens]");
  check_with_quirk("every engine is nondeterministic", "[varies]");
  check_with_quirk("the first algorithm is unusable", "[multiplies]");
  check_with_quirk("GPU 0 is another rank's", "[second]");
}

TEST_CASE("a driver that cannot compile our kernels is named at the start", "[stand-in]") {
  if (!is_simulated()) SKIP("it needs the simulator");
  Workplace place;
  add_quirk(place, "the driver is older than the PTX");
  place.check_refused("resnet18 train --data photos --out run", 1, {"cuda:0", "-DCMAKE_CUDA_ARCHITECTURES=90"});
  CHECK(!fs::exists(place.folder / "run"));
  check_contains(place.run("info --json").json()["unusable"]["cuda:0"], {"update the driver"});
}

TEST_CASE("NCCL itself takes our calls, in a job of one", "[device][nccl]") {
  FOR_EACH_DEVICE();
  if (device.is_cpu() || is_simulated() || dlopen("libnccl.so.2", RTLD_NOW) == nullptr) {
    SKIP("it needs a real GPU, and NCCL");
  }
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
  if (device.is_cpu()) SKIP("the [program] tests cover the CPU");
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
