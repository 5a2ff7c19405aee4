#include <algorithm>

#include "halfstep/amp/module_tree.h"
#include "halfstep/core/check.h"
#include "halfstep/nn/module.h"

namespace halfstep::nn {

std::string Module::summary() const {
  const NamedTensors all = detail::collect(*tree_, &detail::ModuleTree::parameters);
  std::size_t width = 0;
  for (const auto& [name, parameter] : all) width = std::max(width, name.size());
  std::string text;
  std::int64_t count = 0;
  std::int64_t trainable = 0;
  std::int64_t bytes = 0;
  for (const auto& entry : all) {
    const Tensor& p = entry.second;
    const auto& first = *std::ranges::find_if(all, [&](const auto& other) { return other.second.is(p); });
    if (&first != &entry) {
      text += fmt::format("{:{}}  tied to {}\n", entry.first, width, first.first);
      continue;
    }
    text += fmt::format("{:{}}  {:18} {:8} {:>10}{}\n", entry.first, width, p.shape(), p.dtype(), p.numel(),
                        p.requires_grad() ? "" : "  frozen");
    count += p.numel();
    trainable += p.requires_grad() ? p.numel() : 0;
    bytes += p.numel() * size_of(p.dtype());
  }
  return text + fmt::format("{} parameters, {} trainable, {:.1f} MiB\n", count, trainable,
                            static_cast<double>(bytes) / (1 << 20));
}

}  // namespace halfstep::nn
