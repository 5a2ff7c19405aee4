#include "halfstep/apps/cli/setup.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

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
Options adam_options(const OptimizerFlags& flags, double lr, double weight_decay, double clip) {
  Options options{.lr = lr, .weight_decay = weight_decay, .max_grad_norm = clip, .lean = flags.lean};
  options.beta1 = flags.beta1.value_or(options.beta1);
  options.beta2 = flags.beta2.value_or(options.beta2);
  options.eps = flags.eps.value_or(options.eps);
  return options;
}

std::unique_ptr<optim::Optimizer> construct(const OptimizerFlags& flags, const OptimizerDefaults& defaults,
                                            const std::vector<Tensor>& parameters, double lr, double weight_decay,
                                            const amp::GradScaler& scaler) {
  const double clip = flags.clip.value_or(defaults.clip);
  if (flags.name == "sgd") {
    const optim::SGDOptions options{
        lr, flags.momentum.value_or(0.9), flags.dampening.value_or(0), weight_decay, flags.nesterov, clip, flags.lean};
    return std::make_unique<optim::SGD>(parameters, options, scaler);
  }
  if (flags.name == "adamw") {
    return std::make_unique<optim::AdamW>(parameters, adam_options<optim::AdamWOptions>(flags, lr, weight_decay, clip),
                                          scaler);
  }
  auto options = adam_options<optim::AdaHessianOptions>(flags, lr, weight_decay, clip);
  options.hessian_power = flags.hessian_power.value_or(options.hessian_power);
  options.block_size = flags.block_size.value_or(defaults.block_size);
  options.probes = flags.probes.value_or(options.probes);
  options.update_every = flags.update_every.value_or(defaults.update_every);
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

std::int64_t epochs_for(std::int64_t examples, double for_one, std::int64_t least, std::int64_t most) {
  return std::clamp<std::int64_t>(std::llround(for_one / std::sqrt(examples)), least, most);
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
  const double layer_decay = flags.layer_decay.value_or(defaults.layer_decay);
  // By their depth, and whether they are spared the decay.
  std::map<std::pair<int, bool>, std::vector<Tensor>> groups;
  for (const auto& [name, parameter] : model.named_parameters()) {
    const bool is_named =
        std::ranges::any_of(named, [&, &own = parameter](const Tensor& other) { return other.is(own); });
    if (parameter.requires_grad()) {
      groups[{layer_decay == 1 ? 0 : defaults.depth_of(name), is_named}].push_back(parameter);
    }
  }
  refuse_if(groups.empty(), "--freeze leaves nothing to train");

  std::unique_ptr<optim::Optimizer> optimizer;
  double first_factor = 1;
  for (const auto& [kind, parameters] : groups) {
    const double factor = std::pow(layer_decay, kind.first);
    const double decay = kind.second ? 0 : flags.weight_decay.value_or(defaults.weight_decay);
    if (optimizer) {
      optimizer->add_group(parameters, {factor / first_factor, decay});
    } else {
      first_factor = factor;
      optimizer = construct(flags, defaults, parameters, factor * flags.lr.value_or(defaults.lr), decay, scaler);
    }
  }
  return optimizer;
}

}  // namespace halfstep::app
