#include "halfstep/optim/fused_update.h"

#include "halfstep/autograd/dispatch/weight_cache.h"
#include "halfstep/autograd/grad_steps.h"
#include "halfstep/autograd/ops/fused/twin.h"

namespace halfstep::detail {
namespace {

using optim::Update;

Tensor counts_of(const Update& update) { return update.slot->state_tensor("counts", {2}, int64); }

bool is_lean(const Update& update) {
  return update.core->is_lean && is_worth_shrinking(update.parameter.shape(), update.parameter.dtype());
}

kernels::Parameter describe(const Update& update) {
  return {.weight = update.parameter.data(),
          .dtype = update.parameter.dtype(),
          .is_lean = is_lean(update),
          .gradient_dtype = update.gradient.dtype(),
          .copy_dtype = update.slot->copy.defined() ? update.slot->copy.dtype() : bfloat16,
          .size = update.parameter.numel(),
          .copy = data_of<void>(update.slot->copy),
          .gradient = update.gradient.data(),
          .counts = data_of<std::int64_t>(counts_of(update)),
          .lr_factor = update.slot->lr_factor,
          .weight_decay = update.weight_decay};
}

/// New copies lie one after another, so that the weights of neighbouring layers can serve one matmul.
void prepare_copies(OptimizerCore& core, const std::vector<Update>& updates) {
  if (!core.keeps_copies.value_or(false)) return;
  const auto room_for = [](const Slot* slot) { return kernels::ceil_div(slot->parameter.numel(), 128) * 128; };
  std::vector<std::pair<Slot*, DType>> lacking;
  std::int64_t elements = 0;
  for (const Update& update : updates) {
    Slot& slot = *update.slot;
    const Tensor& p = slot.parameter;
    const std::optional<DType> wanted = dtype_in_training(p);
    const bool fits = slot.copy.defined() && slot.copy.device() == p.device() && p.dtype() == float32 &&
                      slot.copy.dtype() == wanted.value_or(slot.copy.dtype());
    if (fits) continue;
    core.generation += std::exchange(slot.copy, {}).defined() ? 1 : 0;
    if (wanted && p.dtype() == float32) elements += room_for(lacking.emplace_back(&slot, *wanted).first);
  }
  if (lacking.empty()) return;
  const auto all = std::make_shared<Storage>(updates[0].parameter.device(), 2 * elements, &MemoryUse::weights);
  for (std::int64_t offset = 0; const auto& [slot, dtype] : lacking) {
    const Tensor& p = slot->parameter;
    slot->copy = Tensor({all, dtype, p.shape(), dense_strides(p), std::exchange(offset, offset + room_for(slot))});
  }
}

}  // namespace

void* moment(const Update& update, const std::string& name) {
  if (!is_lean(update)) return update.state(name).data();
  const Shape blocks = {kernels::ceil_div(update.parameter.numel(), kernels::MomentBlock::size),
                        sizeof(kernels::MomentBlock)};
  return update.slot->state_tensor(name + "_8bit", blocks, uint8).data();
}

void FusedUpdate::run(OptimizerCore& core, const std::vector<Update>& updates) const {
  const auto kernel = [&] {
    // All state is allocated before any weight is written.
    std::vector<kernels::Parameter> parameters;
    prepare_copies(core, updates);
    for (const Update& update : updates) describe_state(update, parameters.emplace_back(describe(update)));
    const Device device = updates[0].parameter.device();
    for (const kernels::Parameter& p : parameters) {
      if (!p.is_lean || p.block_length == 1 || p.curvature == nullptr) continue;
      kernels::backend(device).run(kernels::BlockSquares{std::get<kernels::AdaHessian>(rule), p, core.step.on(device)});
    }
    kernels::backend(device).update(rule, parameters, core.step.on(device));
    for (const Update& update : updates) OptimizerCore::note_written(*update.slot);
  };
  const auto plain = [&] {
    for (const Update& update : updates) {
      const Tensor counts = counts_of(update);
      assign(counts, counts + tensor({1, update.curvature.defined() ? 1.0 : 0.0}, {2}, {int64, counts.device()}));
      twin(update, counts.to_vector<double>()[0], counts.to_vector<double>()[1]);
    }
  };
  kernel_or_twin(kernel, plain, core.is_fused);
}

}  // namespace halfstep::detail
