#include "halfstep/autograd/dispatch/op.h"

#include <algorithm>
#include <deque>
#include <mutex>

#include "halfstep/core/check.h"

namespace halfstep::detail {
namespace {

struct Registry {
  struct Entry {
    std::string name;
    std::uint8_t rule;
  };

  /// Ops may be defined and used while other static objects are made and destroyed.
  static Registry& get() {
    static auto* const registry = new Registry;
    return *registry;
  }

  /// An entry never moves or changes.
  const Entry& operator[](Op op) {
    const std::scoped_lock lock(mutex);
    return entries[static_cast<std::size_t>(op) - built_in_names.size()];
  }

  std::mutex mutex;
  std::deque<Entry> entries;
};

}  // namespace

const char* name_of(Op op) {
  return is_built_in(op) ? built_in_names[static_cast<std::size_t>(op)] : Registry::get()[op].name.c_str();
}

std::uint8_t registered_rule(Op op) { return Registry::get()[op].rule; }

std::vector<std::string> op_names() {
  std::vector<std::string> names(built_in_names.begin(), built_in_names.end());
  const std::scoped_lock lock(Registry::get().mutex);
  for (const Registry::Entry& entry : Registry::get().entries) names.push_back(entry.name);
  return names;
}

std::optional<Op> find_op(const std::string& name) {
  if (const auto found = std::ranges::find(built_in_names, name); found != built_in_names.end()) {
    return static_cast<Op>(found - built_in_names.begin());
  }
  auto& [mutex, entries] = Registry::get();
  const std::scoped_lock lock(mutex);
  const auto found = std::ranges::find(entries, name, &Registry::Entry::name);
  if (found == entries.end()) return std::nullopt;
  return static_cast<Op>(std::ssize(built_in_names) + (found - entries.begin()));
}

Op register_op(const std::string& name, std::uint8_t rule) {
  require(!name.empty() && name.find(':') == std::string::npos, "CustomOp: needs a .name with no colon, got '{}'",
          name);
  require(std::ranges::count(built_in_names, name) == 0, "CustomOp: '{}' is a built-in op. Choose another name.", name);
  auto& [mutex, entries] = Registry::get();
  const std::scoped_lock lock(mutex);
  const auto index =
      static_cast<std::size_t>(std::ranges::find(entries, name, &Registry::Entry::name) - entries.begin());
  require(built_in_names.size() + index <= UINT16_MAX, "CustomOp: there are too many names, {}", index);
  if (index == entries.size()) entries.push_back({name, rule});
  require(entries[index].rule == rule, "CustomOp: '{}' has been defined with another .rule. Choose another name.",
          name);
  return static_cast<Op>(built_in_names.size() + index);
}

}  // namespace halfstep::detail
