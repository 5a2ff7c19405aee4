// What oneDNN's matmul and convolution have in common: the engine, and primitives that are planned once.
#pragma once

#include <array>
#include <dnnl.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <variant>

#include "halfstep/core/check.h"
#include "halfstep/kernels/cpu/parallel.h"
#include "halfstep/kernels/shared/conv_pool.h"

namespace halfstep::kernels::cpu::onednn {

using Layout = dnnl::memory::desc;
using Arguments = std::unordered_map<int, dnnl::memory>;
/// The dtypes, sizes and strides of a matmul.
using MatmulShape = std::array<std::int64_t, 15>;

// oneDNN does not tell a plan's size. These are the most resident memory that version 3.13 took for one, with AVX-512.
inline constexpr std::int64_t matmul_plan_bytes = 352 << 10;
inline constexpr std::int64_t convolution_plan_bytes = 176 << 10;
inline constexpr std::int64_t plan_cache_bytes = 128 << 20;

const dnnl::engine& engine();
dnnl::memory::data_type data_type(DType dtype);
dnnl::primitive_attr attributes(bool accumulate);
inline dnnl::memory wrap(const Layout& layout, const void* data) { return {layout, engine(), const_cast<void*>(data)}; }

/// A primitive with its description.
struct Plan {
  explicit Plan(const dnnl::primitive_desc_base& description)
      : description(description), primitive(description.get()) {}

  /// Runs it to the end, with a workspace from our allocator.
  void run(Arguments arguments) const;

  dnnl::primitive_desc_base description;
  dnnl::primitive primitive;
};

/// A plan, unless oneDNN has none or, for a 16-bit type, only its slow reference code.
std::optional<Plan> plan_if_fit(const dnnl::primitive_desc_base& description, DType dtype);

/// oneDNN compiles a plan for each shape. This keeps those that were used last, for all threads.
class PlanCache {
 public:
  using Key = std::pair<int, std::variant<MatmulShape, std::pair<Convolution, bool>>>;

  /// The plan for `problem` on the present number of threads, made by `make` if need be. It takes about `bytes`.
  template <class Problem, class Make>
  auto get(const Problem& problem, std::int64_t bytes, const Make& make) {
    const Key key(apply_thread_count(), problem);
    std::shared_ptr<void> plan = find(key);
    try {
      if (!plan) keep(key, plan = std::make_shared<decltype(make())>(make()), bytes);
    } catch (const dnnl::error& error) {
      fail("oneDNN: {}", error.what());
    }
    return *std::static_pointer_cast<decltype(make())>(plan);
  }

  void clear();

 private:
  struct Entry {
    std::shared_ptr<void> plan;
    std::int64_t bytes;
    std::uint64_t last_use;
  };

  std::shared_ptr<void> find(const Key& key);
  void keep(const Key& key, const std::shared_ptr<void>& plan, std::int64_t bytes);

  std::mutex mutex_;
  std::map<Key, Entry> entries_;
  std::int64_t bytes_ = 0;
  std::uint64_t uses_ = 0;
};

PlanCache& plans();

}  // namespace halfstep::kernels::cpu::onednn
