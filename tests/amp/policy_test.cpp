#include "halfstep/tests/support.h"

namespace test {

TEST_CASE("each of Apex's levels has its dtypes of weights, compute and optimizer state", "[device]") {
  FOR_EACH_DEVICE();
  constexpr hs::DType low = hs::float16;
  constexpr hs::DType wide = hs::float32;
  struct Level {
    std::string name;
    hs::DType weights, products, softmax, loss;
    double scale;
  };
  const Level level = GENERATE_COPY(Level{"O0", wide, wide, wide, wide, 1}, Level{"O1", wide, low, wide, wide, 65536},
                                    Level{"O2", wide, low, low, wide, 65536}, Level{"O3", low, low, low, low, 1});
  INFO(level.name);
  SmallNet net(device);
  hs::optim::AdamW optimizer(net.parameters(), {.lr = 0.02});
  const auto amp = hs::amp::initialize(net, optimizer, level.name);
  CHECK(optimizer.scaler().loss_scale() == level.scale);
  CHECK(net.conv.weight.dtype() == level.weights);
  CHECK(net.norm.running_var.dtype() == wide);
  const hs::amp::Autocast autocast = amp.autocast();
  const Tensor logits = net(net.images);
  CHECK(logits.dtype() == level.products);
  CHECK(hs::softmax(logits, 1).dtype() == level.softmax);
  CHECK((logits + net.head.bias).dtype() == level.softmax);
  CHECK(net.loss().dtype() == level.loss);

  const double first = net.loss().item();
  for (int step = 0; step < 8; ++step) {
    optimizer.backward(net.loss());
    optimizer.step();
  }
  CHECK(net.loss().item() < 0.7 * first);
  CHECK(optimizer.state_dict().at("AdamW.0.state.mean_square").dtype() == wide);
}

TEST_CASE("a policy keeps modules or single ops in FP32, and overrides rules", "[device]") {
  FOR_EACH_DEVICE();
  SmallNet net(device);
  const auto outputs = [&](const hs::amp::Policy& policy) {
    std::string bits;
    for (const hs::amp::TracedOp& op : hs::amp::initialize(net, policy).trace([&] { return net.loss(); }).ops) {
      if (op.op != "reshape" && op.op != "clone") bits += op.op + (op.output == hs::float32 ? "32 " : "16 ");
    }
    return bits;
  };
  using hs::amp::Policy;
  CHECK(outputs({}) == "conv2d16 batch_norm16 relu16 max_pool2d16 linear16 cross_entropy32 ");
  CHECK(outputs(Policy().keep_fp32("n*m")) == "conv2d16 batch_norm32 relu32 max_pool2d32 linear16 cross_entropy32 ");
  CHECK(outputs(Policy().keep_fp32(":max_pool2d")) ==
        "conv2d16 batch_norm16 relu16 max_pool2d32 linear16 cross_entropy32 ");
  CHECK(outputs(Policy().set_rule("linear", hs::amp::Rule::fp32)) ==
        "conv2d16 batch_norm16 relu16 max_pool2d16 linear32 cross_entropy32 ");
  check_error([&] { outputs(Policy().keep_fp32("haed")); }, {"'haed' matches no module", "'head'"});
  check_error([] { Policy().set_rule("matmull", hs::amp::Rule::fp32); }, {"no op", "'matmul'"});
  check_error([] { Policy().set_rule("reshape", hs::amp::Rule::low); }, {"only moves"});
  check_error([] { Policy::opt_level("02"); }, {"Did you mean O2"});
}

TEST_CASE("with everything disabled, a run is the FP32 run bit for bit", "[device]") {
  FOR_EACH_DEVICE();
  const std::string name = GENERATE("adamw", "adahessian");
  const auto after = [&](bool guarded) {
    hs::manual_seed(0);
    const SmallNet net(device);
    const auto optimizer = make_optimizer(
        name, net.parameters(), guarded ? std::optional(hs::amp::GradScaler({.enabled = false})) : std::nullopt);
    std::optional<hs::amp::Autocast> autocast;
    if (guarded) {
      autocast.emplace(hs::float16,
                       hs::amp::AutocastOptions{.enabled = false, .policy = hs::amp::Policy::opt_level("O2")});
    }
    for (int step = 0; step < 2; ++step) {
      optimizer->backward(net.loss());
      optimizer->step();
    }
    return net.state_dict();
  };
  check_identical(after(true), after(false));
}

}  // namespace test
