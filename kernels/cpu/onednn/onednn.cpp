#include "halfstep/kernels/cpu/onednn/onednn.h"

#include <algorithm>

#include "halfstep/kernels/cpu/contention.h"
#include "halfstep/kernels/cpu/onednn/plan.h"
#include "halfstep/kernels/cpu/simd/strided_run.h"

namespace halfstep::kernels::cpu::onednn {
namespace {

/// Each instruction set's bits include those of the sets below it.
bool includes(dnnl::cpu_isa set) {
  const auto needed = static_cast<unsigned>(set);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & needed) == needed;
}

}  // namespace

const bool available = true;

std::string version() {
  return fmt::format("{}.{}.{}", dnnl_version()->major, dnnl_version()->minor, dnnl_version()->patch);
}

bool is_native(DType dtype) {
  // Before AMX, FP16 products go through FP32 anyway.
  return dtype == bfloat16 ? includes(dnnl::cpu_isa::avx512_core_bf16) : has_matrix_unit(dtype);
}

bool has_matrix_unit(DType dtype) {
  return is_16_bit(dtype) &&
         includes(dtype == bfloat16 ? dnnl::cpu_isa::avx512_core_amx : dnnl::cpu_isa::avx512_core_amx_fp16);
}

const dnnl::engine& engine() {
  static const auto* const cpu = [] {
    dnnl::set_primitive_cache_capacity(0);  // Its own cache would keep the plans that ours drops.
    return new dnnl::engine(dnnl::engine::kind::cpu, 0);
  }();
  return *cpu;
}

dnnl::memory::data_type data_type(DType dtype) {
  using Type = dnnl::memory::data_type;
  return dtype == float16 ? Type::f16 : (dtype == bfloat16 ? Type::bf16 : Type::f32);
}

dnnl::primitive_attr attributes(bool accumulate) {
  dnnl::primitive_attr result;
  result.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  // Otherwise ONEDNN_DEFAULT_FPMATH_MODE could have FP32 operands rounded to 16 bits.
  result.set_fpmath_mode(dnnl::fpmath_mode::strict);
  if (accumulate) {
    dnnl::post_ops after;
    after.append_sum();
    result.set_post_ops(after);
  }
  return result;
}

void Plan::run(Arguments arguments) const {
  const Layout layout = description.scratchpad_desc();
  const Workspace<std::byte> scratchpad(static_cast<std::int64_t>(layout.get_size()));
  if (scratchpad.data() != nullptr) arguments.emplace(DNNL_ARG_SCRATCHPAD, wrap(layout, scratchpad.data()));
  threads_with_a_core(apply_thread_count());  // A plan needs all of its threads, but they can stop spinning.
  thread_local dnnl::stream stream(engine());
  primitive.execute(stream, arguments);
  stream.wait();
}

std::optional<Plan> plan_if_fit(const dnnl::primitive_desc_base& description, DType dtype) {
  if (!description) return std::nullopt;
  if (is_16_bit(dtype) && std::string_view(description.impl_info_str()).starts_with("ref")) return std::nullopt;
  return Plan(description);
}

std::shared_ptr<void> PlanCache::find(const Key& key) {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end()) return nullptr;
  found->second.last_use = ++uses_;
  return found->second.plan;
}

void PlanCache::keep(const Key& key, const std::shared_ptr<void>& plan, std::int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  if (entries_.try_emplace(key, Entry{plan, bytes, ++uses_}).second) bytes_ += bytes;
  while (bytes_ > plan_cache_bytes) {
    const auto oldest = std::ranges::min_element(entries_, {}, [](const auto& keyed) { return keyed.second.last_use; });
    bytes_ -= oldest->second.bytes;
    entries_.erase(oldest);
  }
}

void PlanCache::clear() {
  const std::scoped_lock lock(mutex_);
  entries_.clear();
  bytes_ = 0;
}

PlanCache& plans() {
  static auto* const cache = new PlanCache;
  return *cache;
}

void drop_plans() { plans().clear(); }

}  // namespace halfstep::kernels::cpu::onednn
