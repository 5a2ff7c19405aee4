// What oneDNN's matmul and convolution have in common: the engine, and primitives that are planned once.
#pragma once

#include <dnnl.hpp>
#include <map>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "halfstep/core/check.h"
#include "halfstep/kernels/cpu/parallel.h"

namespace halfstep::kernels::cpu::onednn {

using Layout = dnnl::memory::desc;
using Arguments = std::unordered_map<int, dnnl::memory>;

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

/// The calling thread's plan for `key`, made by `make` the first time.
template <class Key, class Make>
auto cached(const Key& key, const Make& make) {
  constexpr std::size_t most_kept = 2048;
  thread_local std::map<std::pair<int, Key>, decltype(make())> plans;
  const std::pair full_key(apply_thread_count(), key);
  if (const auto found = plans.find(full_key); found != plans.end()) return found->second;
  if (plans.size() >= most_kept) plans.clear();
  try {
    return plans.emplace(full_key, make()).first->second;
  } catch (const dnnl::error& error) {
    fail("oneDNN: {}", error.what());
  }
}

}  // namespace halfstep::kernels::cpu::onednn
