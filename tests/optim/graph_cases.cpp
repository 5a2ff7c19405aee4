#include "halfstep/tests/optim/graph_cases.h"

namespace test {
namespace {

std::unique_ptr<hs::nn::Module> graph_model(bool is_t5, std::int64_t depth, hs::Device device) {
  hs::manual_seed(0);
  std::unique_ptr<hs::nn::Module> model;
  if (is_t5) {
    model = std::make_unique<hs::nn::T5>(
        hs::nn::T5Options{.vocab_size = 32, .d_model = 16, .d_kv = 8, .d_ff = 24, .num_layers = depth, .num_heads = 2});
  }
  if (!is_t5) model = std::make_unique<hs::nn::ResNet18>(hs::nn::ResNet18Options{.classes = 32, .small_stem = true});
  model->to(device);
  return model;
}

Tensor graph_loss(const hs::nn::Module& model, const std::vector<Tensor>& batch) {
  const auto* t5 = dynamic_cast<const hs::nn::T5*>(&model);
  return batch[2] * (t5 != nullptr
                         ? t5->loss(batch[0], batch[1])
                         : hs::cross_entropy(dynamic_cast<const hs::nn::ResNet18&>(model)(batch[0]), batch[1]));
}

}  // namespace

GraphCase::GraphCase(const std::string& name, const std::string& optimizer_name, hs::Device device, std::int64_t depth,
                     const hs::optim::StepGraphOptions& options)
    : is_t5(name == "t5"),
      model(graph_model(is_t5, depth, device)),
      optimizer(make_optimizer(optimizer_name, model->parameters())),
      graph(
          *optimizer,
          hs::amp::initialize(*model, {},
                              {.scaler = hs::amp::GradScalerOptions{.init_scale = 16, .growth_interval = 2}}),
          [this](const std::vector<Tensor>& batch) { return graph_loss(*model, batch); }, options) {
  optimizer->set_lr(1e-5);
  optimizer->set_schedule(hs::optim::linear_schedule(10, 2));
  if (const auto* second_order = dynamic_cast<hs::optim::AdaHessian*>(optimizer.get())) {
    second_order->probe_scaler().load_state_dict(hs::amp::GradScaler({.init_scale = 0x1p-8}).state_dict());
  }
}

std::vector<Tensor> GraphCase::batch(double factor) const {
  if (is_t5) return {hs::randint(1, 32, {2, 5}), hs::randint(32, {2, 4}), hs::full({}, factor)};
  return {hs::randn({2, 3, 10, 10}), hs::randint(32, {2}), hs::full({}, factor)};
}

}  // namespace test
