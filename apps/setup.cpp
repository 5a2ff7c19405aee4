#include "halfstep/apps/setup.h"

#include <algorithm>
#include <charconv>

#include "halfstep/apps/terminal.h"
#include "halfstep/core/check.h"
#include "halfstep/core/glob.h"
#include "halfstep/kernels/backend.h"

namespace halfstep::app {
namespace {

void refuse_if(bool wrong, const std::string& message) {
  if (wrong) throw UsageError(message);
}

void require_match(const char* flag, const std::string& glob, const std::vector<std::string>& names) {
  refuse_if(std::ranges::none_of(names, [&](const std::string& name) { return detail::glob_covers(glob, name); }),
            fmt::format("{} '{}' matches nothing. The names run from '{}' to '{}'.", flag, glob, names.front(),
                        names.back()));
}

DType choose_dtype(const std::string& name, Device device) {
  if (name == "auto") return device.is_native(bfloat16) ? bfloat16 : float16;
  return name == "fp32" ? float32 : (name == "fp16" ? float16 : bfloat16);
}

amp::GradScaler make_scaler(const PrecisionFlags& flags, DType dtype) {
  const bool tuned = flags.init_scale || flags.growth_interval;
  const std::string mode = flags.loss_scale.value_or(dtype == float16 || tuned ? "dynamic" : "none");
  refuse_if(tuned && mode != "dynamic",
            "--init-scale and --growth-interval are for a dynamic scale, not --loss-scale " + mode);
  if (mode == "none") return amp::GradScaler({.enabled = false});
  if (mode != "dynamic") {
    const double fixed = std::stod(mode);
    return amp::GradScaler({.init_scale = fixed, .min_scale = fixed, .max_scale = fixed});
  }
  amp::GradScalerOptions options;
  options.init_scale = flags.init_scale.value_or(options.init_scale);
  options.growth_interval = flags.growth_interval.value_or(options.growth_interval);
  options.min_scale = std::min(options.min_scale, options.init_scale);
  options.max_scale = std::max(options.max_scale, options.init_scale);
  return amp::GradScaler(options);
}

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

std::unique_ptr<optim::Optimizer> construct(const OptimizerFlags& flags, const OptimizerDefaults& defaults, const std::vector<Tensor>& parameters, double weight_decay, const amp::GradScaler& scaler) {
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
    const Device best = Device::best();
    if (best.is_cpu() && kernels::has_gpu_driver()) say("The GPU is not used: " + kernels::why_no_gpu() + ".");
    return best;
  }
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return Device::cuda();
  int index = -1;
  const char* end = name.data() + name.size();
  refuse_if(!name.starts_with("cuda:") || std::from_chars(name.data() + 5, end, index).ptr != end || index < 0,
            "--device must be auto, cpu, cuda or cuda:N, got " + name);
  return Device::cuda(index);
}

Precision::Precision(const PrecisionFlags& flags, Device device, const nn::Module& model)
    : dtype_(choose_dtype(flags.name, device)), scaler_(make_scaler(flags, dtype_)), description_(name()) {
  for (const std::string& glob : flags.keep_fp32) {
    require_match("--keep-fp32", glob, model.module_names());
    policy_.keep_fp32(glob);
  }
  if (flags.name == "auto") {
    description_ += dtype_ == bfloat16 ? ", which the device has" : ", as the device has no bf16";
  }
  if (!device.is_native(dtype_)) description_ += " (computed through fp32 here: it saves memory, not time)";
}

std::string Precision::name() const { return dtype_ == float32 ? "fp32" : (dtype_ == float16 ? "fp16" : "bf16"); }

std::unique_ptr<optim::Optimizer> make_optimizer(const OptimizerFlags& flags, const OptimizerDefaults& defaults,
                                                 const nn::Module& model, const amp::GradScaler& scaler) {
  check_belonging(flags);
  std::vector<std::string> names;
  std::vector<Tensor> decayed;
  std::vector<Tensor> spared;
  for (const auto& [name, parameter] : model.named_parameters()) {
    const auto covers = [&name = names.emplace_back(name)](const std::string& glob) {
      return detail::glob_covers(glob, name);
    };
    if (parameter.requires_grad()) {
      (std::ranges::any_of(flags.no_decay, covers) ? spared : decayed).push_back(parameter);
    }
  }
  for (const std::string& glob : flags.no_decay) require_match("--no-decay", glob, names);
  refuse_if(decayed.empty() && spared.empty(), "--freeze leaves nothing to train");

  if (decayed.empty()) return construct(flags, defaults, spared, 0, scaler);
  auto optimizer = construct(flags, defaults, decayed, flags.weight_decay.value_or(defaults.weight_decay), scaler);
  optimizer->add_group(spared, {.weight_decay = 0});
  return optimizer;
}

optim::Schedule make_schedule(const Flags& flags, std::int64_t steps) {
  const std::int64_t warmup = flags.warmup.value_or(std::min<std::int64_t>(steps / 10, 500));
  if (flags.schedule == "linear") return optim::linear_schedule(steps, warmup);
  if (flags.schedule == "cosine") return optim::cosine_schedule(steps, warmup);
  if (flags.schedule == "step") return optim::step_schedule((steps + 2) / 3, 0.1, warmup);
  return optim::constant_schedule(warmup);
}

}  // namespace halfstep::app
