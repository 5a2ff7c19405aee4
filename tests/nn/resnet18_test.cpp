#include <array>
#include <cmath>
#include <map>

#include "halfstep/tests/support.h"

namespace test {
namespace {

struct ResNetRun {
  explicit ResNetRun(const hs::nn::ResNet18Options& options, std::int64_t batch, std::int64_t side)
      : model((hs::manual_seed(0), options)),
        images(hs::randn({batch, 3, side, side})),
        labels(hs::randint(options.classes, {batch})) {}

  Tensor loss(hs::DType dtype) const {
    const hs::amp::Autocast autocast(dtype);
    const Tensor weight = model.parameters()[0];
    return hs::cross_entropy(model(hs::cast(hs::to(images, weight.device()), weight.dtype())),
                             hs::to(labels, weight.device()));
  }

  /// In so small a batch, one ReLU that rounding turns the other way is felt in every gradient, and whether one does
  /// depends on the processor. These biases hold every fourth channel well below the kink, and the rest well above it.
  void avoid_kinks() const {
    for (const auto& [name, bias] : model.named_parameters()) {
      if (!name.ends_with("bias") || name == "fc.bias") continue;
      hs::assign(hs::reshape(bias, {-1, 4}), hs::tensor({-4, 4, 4, 4}, {4}));
    }
  }

  hs::nn::ResNet18 model;
  Tensor images;
  Tensor labels;
};

std::int64_t live_bytes() { return hs::memory_stats().live_bytes; }

}  // namespace

TEST_CASE("ResNet18 has torchvision's names, sizes and initial values") {
  const hs::nn::ResNet18 model;
  std::int64_t count = 0;
  for (const Tensor& parameter : model.parameters()) count += parameter.numel();
  CHECK(count == 11'689'512);
  const hs::StateDict state = model.state_dict();
  CHECK(state.size() == 122);
  CHECK(state.at("conv1.weight").shape() == hs::Shape{64, 3, 7, 7});
  CHECK(state.at("layer2.0.downsample.0.weight").shape() == hs::Shape{128, 64, 1, 1});
  CHECK(state.at("layer4.0.downsample.1.num_batches_tracked").dtype() == hs::int64);
  check_close(hs::var(state.at("layer3.0.conv1.weight")), {2.0 / (256 * 9)}, 0, 0.02);
  check_close(hs::amax(state.at("fc.weight")), {1 / std::sqrt(512.0)}, 1e-5);
  check_error([&] { model(hs::ones({2, 1, 32, 32})); }, {"takes 3 channels", "(2, 1, 32, 32)"});
}

TEST_CASE("a whole ResNet18 step agrees with FP64 on the CPU", "[device][resnet]") {
  FOR_EACH_DEVICE();
  const bool small_stem = GENERATE(true, false);
  ResNetRun run({.classes = 10, .small_stem = small_stem}, 3, small_stem ? 10 : 36);
  run.avoid_kinks();
  // With large logits, the luck of rounding two or three of them would decide the error of every gradient.
  hs::StateDict start = run.model.state_dict();
  start.at("fc.weight") = start.at("fc.weight") / 8;
  // How each kind of tensor moved. They are judged apart, since the last layer's large gradient would hide the rest.
  const auto step = [&](hs::Device on, hs::DType weights, hs::DType compute) {
    run.model.to(on, weights);
    run.model.load_state_dict(start);
    hs::optim::SGD optimizer(run.model.parameters(), {.lr = 1, .momentum = 0.9, .weight_decay = 5e-4},
                             hs::amp::GradScaler({.init_scale = 256}));
    optimizer.backward(run.loss(compute));
    CHECK(optimizer.step().applied());
    std::map<std::string, std::vector<Tensor>> moves;
    for (const auto& [name, tensor] : run.model.state_dict()) {
      const bool is_parameter = name.ends_with("weight") || name.ends_with("bias");
      const std::string kind = is_parameter ? "parameters of rank " + std::to_string(tensor.dim()) : "statistics";
      moves[kind].push_back(hs::to(tensor, {}) - start.at(name));
    }
    return moves;
  };
  const auto single = step(device, hs::float32, hs::float32);
  const auto half = step(device, hs::float32, hs::float16);
  const auto half_on_cpu = device.is_cpu() ? half : step({}, hs::float32, hs::float16);
  for (const auto& [kind, exact] : step({}, hs::float64, hs::float32)) {
    INFO(kind);
    CHECK(relative_error(single.at(kind), exact) < 1e-4);
    CHECK(relative_error(half.at(kind), exact) < (kind == "statistics" ? 1e-3 : 0.1));
    CHECK(relative_error(half.at(kind), exact) <= 2 * relative_error(half_on_cpu.at(kind), exact));
  }
}

TEST_CASE("the Hessian-vector product for ResNet18's filters is about as close to FP64 as the gradient",
          "[device][resnet]") {
  FOR_EACH_DEVICE();
  ResNetRun run({.classes = 10, .small_stem = true}, 3, 10);
  const auto measure = [&](hs::Device on, hs::DType weights, hs::DType compute) {
    run.model.to(on, weights);
    hs::optim::AdaHessian optimizer(run.model.parameters(), {}, hs::amp::GradScaler({.init_scale = 256}));
    optimizer.probe_scaler().load_state_dict(hs::amp::GradScaler({.init_scale = 0x1p-4}).state_dict());
    optimizer.backward(run.loss(compute));
    std::array<std::vector<Tensor>, 2> results;
    for (const Tensor& w : run.model.parameters()) {
      if (w.dim() != 4) continue;
      results[0].push_back(hs::to(w.grad(), {}));
      results[1].push_back(hs::to(optimizer.hessian_diagonal(w), {}));
    }
    optimizer.zero_grad();
    return results;
  };
  // As it is initialised, FP16 turns so many ReLUs the other way that no single one decides the result.
  const auto half = measure(device, hs::float32, hs::float16);
  const auto exact = measure({}, hs::float64, hs::float32);
  CHECK(relative_error(half[1], exact[1]) < 2 * relative_error(half[0], exact[0]));

  run.avoid_kinks();
  const auto smooth = measure({}, hs::float64, hs::float32);
  CHECK(relative_error(measure(device, hs::float32, hs::float32)[1], smooth[1]) < 1e-4);
}

TEST_CASE("recomputing gives ResNet18 the same bits", "[resnet]") {
  const std::string name = GENERATE("sgd", "adahessian");
  const auto after = [&](bool recompute) {
    const ResNetRun run({.classes = 10, .small_stem = name == "sgd", .recompute = recompute}, 4,
                        name == "sgd" ? 10 : 36);
    const auto optimizer = make_optimizer(name, run.model.parameters());
    optimizer->backward(run.loss(hs::bfloat16));
    CHECK(optimizer->step().applied());
    return run.model.state_dict();
  };
  check_identical(after(true), after(false));
}

TEST_CASE("16 bits halve the activations that ResNet18 keeps, and recomputing halves them again", "[resnet]") {
  const auto kept_by_two_images = [](bool recompute, hs::DType dtype) {
    ResNetRun run({.classes = 10, .small_stem = true, .recompute = recompute}, 4, 16);
    std::array<std::int64_t, 2> kept{};
    for (std::int64_t& bytes : kept) {
      const std::int64_t before = live_bytes();
      const Tensor loss = run.loss(dtype);
      bytes = live_bytes() - before;
      run.images = hs::narrow(run.images, 0, 0, 2);
      run.labels = hs::narrow(run.labels, 0, 0, 2);
    }
    return static_cast<double>(kept[0] - kept[1]);
  };
  const double half = kept_by_two_images(false, hs::float16);
  CHECK(half < 0.51 * kept_by_two_images(false, hs::float32));
  CHECK(kept_by_two_images(true, hs::float16) < 0.5 * half);
}

}  // namespace test
