#include "halfstep/apps/cli/memory.h"

#include <unistd.h>

#include <fstream>

#include "halfstep/core/check.h"
#include "halfstep/nn/lora_parts.h"
#include "halfstep/nn/module_state.h"

namespace halfstep::app {
namespace {

using detail::byte_count;

/// What the process holds beside tensors: code, data and the libraries' own buffers, which grow in the first steps.
std::int64_t bytes_of_program() {
  constexpr std::int64_t growth = 48 << 20;
  std::int64_t mapped = 0;
  std::int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> mapped >> resident;
  return std::max<std::int64_t>(resident * sysconf(_SC_PAGESIZE) - memory_stats().reserved_bytes, 0) + growth;
}

/// The least that training a weight adds to it: its gradient, and its moments.
std::int64_t bytes_to_train(const OptimizerFlags& flags, bool lean) {
  const std::int64_t moments = flags.name == "adamw" ? 2 : (flags.momentum == 0 ? 0 : 1);
  return lean ? 2 + moments : 4 + 4 * moments;
}

std::int64_t bytes_with_lora(const nn::Module& model, const OptimizerFlags& flags, std::int64_t rank) {
  std::int64_t bytes = 0;
  for (const Tensor& parameter : model.parameters()) bytes += 4 * parameter.numel();
  for (const auto& [path, layer] : detail::linear_layers(model)) {
    const Tensor& weight = layer->parameters[0].second;
    bytes += rank * (weight.size(0) + weight.size(1)) * (4 + bytes_to_train(flags, false)) - 2 * weight.numel();
  }
  return bytes;
}

}  // namespace

void add_lora(const LoraFlags& flags, nn::Module& model, const std::string& base_model) {
  refuse_if(!flags.rank && (flags.alpha || !flags.targets.empty()), "--lora-alpha and --lora-targets need --lora RANK");
  if (!flags.rank) return;
  nn::LoraOptions options{.rank = *flags.rank, .alpha = flags.alpha, .base_model = base_model};
  if (!flags.targets.empty()) options.targets = flags.targets;
  from_flag("--lora-targets", [&] { nn::add_lora(model, options); });
}

void limit_memory(const Flags& flags, const nn::Module& model, Device device) {
  empty_cache(device);
  const std::int64_t program = flags.memory_limit && device.is_cpu() ? bytes_of_program() : 0;
  const std::int64_t limit = flags.memory_limit ? std::llround(*flags.memory_limit) : detail::memory_limit(device);
  std::int64_t weights = 0;
  std::int64_t trained = 0;
  for (const Tensor& parameter : model.parameters()) {
    weights += parameter.numel() * size_of(parameter.dtype());
    trained += model.is_training() && parameter.requires_grad() ? parameter.numel() : 0;
  }
  const std::int64_t state = trained * bytes_to_train(flags.optimizer, flags.optimizer.lean);
  if (program + weights + state < limit) {
    if (flags.memory_limit) set_memory_limit(device, std::min(limit - program, detail::memory_limit(device)));
    return;
  }

  std::string message = fmt::format("{} is {}, and {} are needed before any activation: {} for the weights",
                                    flags.memory_limit ? "--memory-limit" : "The memory of " + to_string(device),
                                    byte_count(limit), byte_count(program + weights + state), byte_count(weights));
  if (state > 0) message += fmt::format(", {} for their gradients and the optimizer's state", byte_count(state));
  if (program > 0) message += fmt::format(", {} for the program and its data", byte_count(program));
  if (trained > 0 && !flags.optimizer.lean) {
    message +=
        ". With --lean it would be " + byte_count(program + weights + trained * bytes_to_train(flags.optimizer, true));
  }
  if (trained > 0 && !flags.lora.rank && dynamic_cast<const nn::T5*>(&model) != nullptr) {
    message +=
        ". With --lora 8 in 16 bits it would be " + byte_count(program + bytes_with_lora(model, flags.optimizer, 8));
  }
  fail("{}. Leave room for activations on top of that.", message);
}

void hold_weights_once(nn::Module& model) {
  model.freeze();
  detail::hold_frozen_weights_once(model);
}

}  // namespace halfstep::app
