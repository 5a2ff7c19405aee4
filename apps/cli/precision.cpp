#include "halfstep/apps/cli/precision.h"

#include <algorithm>

#include "halfstep/apps/train/run/run_format.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

amp::Policy level_of(const PrecisionFlags& flags) {
  return from_flag("--opt-level", [&] { return amp::Policy::opt_level(flags.opt_level.value_or("O1")); });
}

amp::GradScalerOptions scaler_options(const PrecisionFlags& flags, DType dtype) {
  const bool is_dynamic =
      flags.init_scale || flags.growth_interval || (dtype == float16 && level_of(flags).scaler_options().enabled);
  const std::string mode = flags.loss_scale.value_or(is_dynamic ? "dynamic" : "none");
  if (mode == "none") return {.enabled = false};
  if (mode != "dynamic") {
    const double fixed = std::stod(mode);
    return {.init_scale = fixed, .min_scale = fixed, .max_scale = fixed};
  }
  amp::GradScalerOptions options;
  options.init_scale = flags.init_scale.value_or(options.init_scale);
  options.growth_interval = flags.growth_interval.value_or(options.growth_interval);
  options.min_scale = std::min(options.min_scale, options.init_scale);
  options.max_scale = std::max(options.max_scale, options.init_scale);
  return options;
}

amp::MixedPrecision set_up(const PrecisionFlags& flags, DType dtype, nn::Module& model,
                           const std::vector<std::string>& inherited) {
  amp::Policy policy = level_of(flags);
  from_flag("--keep-fp32", [&] {
    for (const std::string& glob : flags.keep_fp32) policy.keep_fp32(glob);
    policy.check(model.module_names());
  });
  for (const std::string& kept : inherited) {
    if (dtype == float16) policy.keep_fp32(kept);  // BF16 has the range that these needed.
  }
  const auto tell = [](const amp::Promotion& promotion) {
    say(fmt::format("Overflow: {}. Keeping '{}' in FP32 from now on.", promotion.reason, promotion.kept));
  };
  return amp::initialize(model, policy,
                         {dtype, scaler_options(flags, dtype),
                          flags.on_overflow == "stop" ? amp::OnOverflow::stop : amp::OnOverflow::promote, tell});
}

void add_once(std::vector<std::string>& list, const std::string& name) {
  if (std::ranges::count(list, name) == 0) list.push_back(name);
}

Json names_of(const std::vector<DType>& dtypes) {
  Json names = Json::array();
  for (const DType dtype : dtypes) names.push_back(to_string(dtype));
  return names;
}

Json range_json(const amp::GradientRange& range) {
  return {{"largest", range.largest}, {"underflow", range.underflow}, {"overflow", range.overflow}};
}

}  // namespace

DType choose_dtype(const PrecisionFlags& flags, Device device) {
  if (flags.name == "fp32" || flags.opt_level == "O0") return float32;
  if (flags.name == "auto") return device.is_native(bfloat16) ? bfloat16 : float16;
  return flags.name == "fp16" ? float16 : bfloat16;
}

void check_precision_flags(const PrecisionFlags& flags) {
  const int level = level_of(flags).level();
  refuse_if(level == 0 && flags.name != "auto" && flags.name != "fp32",
            "--opt-level O0 runs everything in FP32, which contradicts --precision " + flags.name +
                ". Leave one out, or use O1.");
  refuse_if(
      flags.opt_level && level > 0 && flags.name == "fp32",
      fmt::format("--opt-level O{} computes in 16 bits, which contradicts --precision fp32. Leave one out, or use O0.",
                  level));
  refuse_if(
      (flags.init_scale || flags.growth_interval) && flags.loss_scale.value_or("dynamic") != "dynamic",
      "--init-scale and --growth-interval are for a dynamic scale, not --loss-scale " + flags.loss_scale.value_or(""));
}

Precision::Precision(const PrecisionFlags& flags, Device device, nn::Module& model, std::vector<std::string> inherited)
    : inherited_(std::move(inherited)),
      amp_(set_up(flags, choose_dtype(flags, device), model, inherited_)),
      description_(name()) {
  if (flags.opt_level) description_ += " at " + *flags.opt_level;
  if (flags.name == "auto" && is_16_bit(amp_.dtype())) {
    description_ += amp_.dtype() == bfloat16 ? ", which the device has" : ", as the device has no bf16";
  }
  if (!device.is_native(amp_.dtype())) description_ += " (computed through fp32 here: it saves memory, not time)";
}

std::string Precision::name() const {
  return amp_.dtype() == float32 ? "fp32" : (amp_.dtype() == float16 ? "fp16" : "bf16");
}

std::vector<std::string> Precision::promoted_modules() const {
  std::vector<std::string> kept = inherited_;
  for (const amp::Promotion& promotion : amp_.promotions()) kept.push_back(promotion.kept);
  std::vector<std::string> modules;
  for (const std::string& name : kept) {
    add_once(modules, name.substr(0, name.starts_with(':') ? name.size() : name.rfind(':')));
  }
  return modules;
}

Json show_trace(const amp::Trace& trace) {
  say(trace.table());
  Json ops = Json::array();
  for (const amp::TracedOp& op : trace.ops) {
    ops.push_back({{"module", op.module},
                   {"op", op.op},
                   {"rule", to_string(op.rule)},
                   {"inputs", names_of(op.inputs)},
                   {"output", to_string(op.output)},
                   {"largest", op.largest},
                   {"kept", names_of(op.kept)},
                   {"kept_bytes", op.kept_bytes},
                   {"gradient", range_json(op.gradient)},
                   {"parameter_gradient", range_json(op.parameter_gradient)}});
  }
  return {{"loss_scale", trace.loss_scale},
          {"kept_bytes", trace.kept_bytes()},
          {"allocated_bytes", trace.allocated_bytes},
          {"memory", train::json_of(trace.memory)},
          {"ops", ops}};
}

}  // namespace halfstep::app
