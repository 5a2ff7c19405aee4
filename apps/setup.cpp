#include "halfstep/apps/setup.h"

#include <algorithm>
#include <charconv>

#include "halfstep/apps/ranks.h"
#include "halfstep/apps/terminal.h"
#include "halfstep/core/check.h"
#include "halfstep/core/glob.h"
#include "halfstep/kernels/backend.h"

namespace halfstep::app {
namespace {

void require_match(const char* flag, const std::string& glob, const std::vector<std::string>& names) {
  if (std::ranges::any_of(names, [&](const std::string& name) { return detail::glob_covers(glob, name); })) return;
  throw UsageError(fmt::format("{}: '{}' matches no parameter. {}", flag, glob, detail::nearest_names(glob, names)));
}

std::int64_t warmup_of(const Flags& flags, std::int64_t steps) {
  return flags.warmup.value_or(std::min<std::int64_t>(steps / 10, 500));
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

optim::StepGraphOptions graph_options(const Flags& flags) {
  return {!flags.no_graph,
          [](const std::string& reason) { say("Steps run eagerly, and not as a CUDA graph: " + reason + "."); }};
}

optim::Schedule make_schedule(const Flags& flags, std::int64_t steps) {
  const std::int64_t warmup = warmup_of(flags, steps);
  if (flags.schedule == "linear") return optim::linear_schedule(steps, warmup);
  if (flags.schedule == "cosine") return optim::cosine_schedule(steps, warmup);
  if (flags.schedule == "step") return optim::step_schedule((steps + 2) / 3, 0.1, warmup);
  return optim::constant_schedule(warmup);
}

Json training_settings(const Flags& flags, const OptimizerDefaults& defaults, std::int64_t batch, std::int64_t steps) {
  const OptimizerFlags& o = flags.optimizer;
  const PrecisionFlags& p = flags.precision;
  return {{"--weights", (std::filesystem::path(flags.weights) / "").lexically_normal().parent_path().string()},
          {"--batch", batch},
          {"--accumulate", flags.accumulate},
          // A constant rate does not depend on the run's length, so such a run may be lengthened.
          {"the number of steps (--steps, --epochs)", flags.schedule == "constant" ? Json() : Json(steps)},
          {"--schedule", flags.schedule},
          {"--warmup", warmup_of(flags, steps)},
          {"--seed", flags.seed},
          {"--no-shuffle", flags.no_shuffle},
          {"--label-smoothing", flags.label_smoothing},
          {"--freeze", flags.freeze},
          {"--optimizer", o.name},
          {"--lr", o.lr.value_or(defaults.lr)},
          {"--weight-decay", o.weight_decay.value_or(defaults.weight_decay)},
          {"--no-decay", o.no_decay},
          {"--clip", o.clip},
          {"--momentum", if_given(o.momentum)},
          {"--dampening", if_given(o.dampening)},
          {"--nesterov", o.nesterov},
          {"--beta1", if_given(o.beta1)},
          {"--beta2", if_given(o.beta2)},
          {"--eps", if_given(o.eps)},
          {"--hessian-power", if_given(o.hessian_power)},
          {"--block-size", if_given(o.block_size)},
          {"--probes", if_given(o.probes)},
          {"--update-every", if_given(o.update_every)},
          {"--opt-level", if_given(p.opt_level)},
          {"--keep-fp32", p.keep_fp32},
          {"--loss-scale", if_given(p.loss_scale)},
          {"--init-scale", if_given(p.init_scale)},
          {"--growth-interval", if_given(p.growth_interval)}};
}

}  // namespace halfstep::app
