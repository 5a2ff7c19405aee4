#include "halfstep/apps/cli/setup.h"

#include <algorithm>
#include <charconv>

#include "halfstep/apps/cli/ranks.h"
#include "halfstep/core/check.h"
#include "halfstep/kernels/backend.h"

namespace halfstep::app {
namespace {

void check_belonging(const OptimizerFlags& flags) {
  const std::string not_this = ", not for --optimizer " + flags.name;
  refuse_if(flags.name != "sgd" && (flags.momentum || flags.dampening || flags.nesterov),
            "--momentum, --dampening and --nesterov are for SGD" + not_this + ", which has --beta1");
  refuse_if(flags.name == "sgd" && (flags.beta1 || flags.beta2 || flags.eps),
            "--beta1, --beta2 and --eps are for AdamW and AdaHessian" + not_this);
  refuse_if(
      flags.name != "adahessian" && (flags.hessian_power || flags.block_size || flags.probes || flags.update_every),
      "--hessian-power, --block-size, --probes and --update-every are for AdaHessian" + not_this);
  refuse_if(flags.nesterov && (flags.momentum == 0 || flags.dampening > 0),
            "--nesterov needs a --momentum above 0 and no --dampening");
}

template <class Options>
Options adam_options(const OptimizerFlags& flags, double lr, double weight_decay) {
  Options options{.lr = lr, .weight_decay = weight_decay, .max_grad_norm = flags.clip};
  options.beta1 = flags.beta1.value_or(options.beta1);
  options.beta2 = flags.beta2.value_or(options.beta2);
  options.eps = flags.eps.value_or(options.eps);
  return options;
}

std::unique_ptr<optim::Optimizer> construct(const OptimizerFlags& flags, const OptimizerDefaults& defaults,
                                            const std::vector<Tensor>& parameters, double weight_decay,
                                            const amp::GradScaler& scaler) {
  const double lr = flags.lr.value_or(defaults.lr);
  if (flags.name == "sgd") {
    const optim::SGDOptions options{
        lr, flags.momentum.value_or(0.9), flags.dampening.value_or(0), weight_decay, flags.nesterov, flags.clip};
    return std::make_unique<optim::SGD>(parameters, options, scaler);
  }
  if (flags.name == "adamw") {
    return std::make_unique<optim::AdamW>(parameters, adam_options<optim::AdamWOptions>(flags, lr, weight_decay),
                                          scaler);
  }
  auto options = adam_options<optim::AdaHessianOptions>(flags, lr, weight_decay);
  options.hessian_power = flags.hessian_power.value_or(options.hessian_power);
  options.block_size = flags.block_size.value_or(defaults.block_size);
  options.probes = flags.probes.value_or(options.probes);
  options.update_every = flags.update_every.value_or(options.update_every);
  return std::make_unique<optim::AdaHessian>(parameters, options, scaler);
}

}  // namespace

Device choose_device(const std::string& name) {
  if (name == "auto") {
    const Device best = world().device();
    if (best.is_cpu() && kernels::has_gpu_driver()) say("The GPU is not used: " + kernels::why_no_gpu() + ".");
    return best;
  }
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return Device::cuda(world().device().index());
  int index = -1;
  const char* end = name.data() + name.size();
  refuse_if(!name.starts_with("cuda:") || std::from_chars(name.data() + 5, end, index).ptr != end || index < 0,
            "--device must be auto, cpu, cuda or cuda:N, got " + name);
  refuse_if(world().size() > 1, "--device " + name + " would put every rank on one GPU. Use --device cuda.");
  return Device::cuda(index);
}

std::unique_ptr<optim::Optimizer> make_optimizer(const OptimizerFlags& flags, const OptimizerDefaults& defaults,
                                                 const nn::Module& model, const amp::GradScaler& scaler) {
  check_belonging(flags);
  std::vector<Tensor> named;
  for (const std::string& glob : flags.no_decay) {
    try {
      std::ranges::copy(from_flag("--no-decay", [&] { return model.parameters(glob); }), std::back_inserter(named));
    } catch (const UsageError&) {
      if (!flags.is_no_decay_shared) throw;
      say(fmt::format("--no-decay '{}' matches nothing in this model.", glob));
    }
  }
  std::vector<Tensor> decayed;
  std::vector<Tensor> spared;
  for (const Tensor& parameter : model.parameters()) {
    const bool is_named = std::ranges::any_of(named, [&](const Tensor& other) { return other.is(parameter); });
    if (parameter.requires_grad()) (is_named ? spared : decayed).push_back(parameter);
  }
  refuse_if(decayed.empty() && spared.empty(), "--freeze leaves nothing to train");

  if (decayed.empty()) return construct(flags, defaults, spared, 0, scaler);
  auto optimizer = construct(flags, defaults, decayed, flags.weight_decay.value_or(defaults.weight_decay), scaler);
  optimizer->add_group(spared, {.weight_decay = 0});
  return optimizer;
}

}  // namespace halfstep::app
