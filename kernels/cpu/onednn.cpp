#include "halfstep/kernels/cpu/onednn.h"

#include <array>

#include "halfstep/kernels/cpu/line.h"
#include "halfstep/kernels/cpu/onednn_plan.h"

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
  static const auto* const cpu = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *cpu;
}

dnnl::memory::data_type data_type(DType dtype) {
  using Type = dnnl::memory::data_type;
  return dtype == float16 ? Type::f16 : (dtype == bfloat16 ? Type::bf16 : Type::f32);
}

dnnl::primitive_attr attributes(bool accumulate) {
  dnnl::primitive_attr result;
  result.set_scratchpad_mode(dnnl::scratchpad_mode::user);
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
  thread_local dnnl::stream stream(engine());
  primitive.execute(stream, arguments);
  stream.wait();
}

std::optional<Plan> plan_if_fit(const dnnl::primitive_desc_base& description, DType dtype) {
  if (!description) return std::nullopt;
  if (is_16_bit(dtype) && std::string_view(description.impl_info_str()).starts_with("ref")) return std::nullopt;
  return Plan(description);
}

bool matmul(const View& out, const View& a, const View& b, bool accumulate) {
  if (!is_native(a.dtype)) return false;
  const auto layout = [](const View& view) {
    return Layout({view.shape[0], view.shape[1], view.shape[2]}, data_type(view.dtype),
                  {view.strides[0], view.strides[1], view.strides[2]});
  };
  const std::array<std::int64_t, 15> key = {static_cast<int>(out.dtype),
                                            static_cast<int>(a.dtype),
                                            out.strides[1],
                                            accumulate ? 1 : 0,
                                            out.strides[0],
                                            a.shape[0],
                                            a.shape[1],
                                            a.shape[2],
                                            b.shape[2],
                                            a.strides[0],
                                            a.strides[1],
                                            a.strides[2],
                                            b.strides[0],
                                            b.strides[1],
                                            b.strides[2]};
  const std::optional<Plan> plan = cached(key, [&] {
    return plan_if_fit(dnnl::matmul::primitive_desc(engine(), layout(a), layout(b), layout(out), attributes(accumulate),
                                                    /*allow_empty=*/true),
                       a.dtype);
  });
  if (!plan) return false;
  plan->run({{DNNL_ARG_SRC, wrap(layout(a), a.data)},
             {DNNL_ARG_WEIGHTS, wrap(layout(b), b.data)},
             {DNNL_ARG_DST, wrap(layout(out), out.data)}});
  return true;
}

}  // namespace halfstep::kernels::cpu::onednn
