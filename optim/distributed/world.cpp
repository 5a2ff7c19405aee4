#include "halfstep/optim/distributed/world.h"

#include <algorithm>
#include <cstring>
#include <mutex>

#include "halfstep/core/check.h"
#include "halfstep/core/layout.h"
#include "halfstep/core/storage.h"
#include "halfstep/optim/distributed/process_group.h"

namespace halfstep::optim {
namespace {

/// Every rank's message. Each travels with the name of its call, so that ranks that are out of step find out.
std::vector<std::string> exchange_as(std::string_view call, detail::ProcessGroup* group, const std::string& message) {
  if (group == nullptr) return {message};
  static std::mutex mutex;
  const std::unique_lock lock(mutex, std::try_to_lock);
  require(lock.owns_lock(),
          "World::{}: another thread is exchanging too, and the ranks could pair the calls wrongly. Make them all on "
          "one thread.",
          call);
  std::vector<std::string> all = group->network.gather(fmt::format("{}:{}", call, message));
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    const std::string theirs = all[rank].substr(0, all[rank].find(':'));
    require(theirs == call,
            "World::{}: rank {} is in a {}, and one would take the other's message for its own. Make each call and "
            "each step on every rank, in the same order, and not under `if (world.rank() == 0)`.",
            call, rank, theirs);
    all[rank].erase(0, call.size() + 1);
  }
  return all;
}

}  // namespace

World World::join() {
  static detail::ProcessGroup* const group = [] {
    kernels::Network* network = kernels::launched_network();
    return network != nullptr ? new detail::ProcessGroup(*network) : nullptr;
  }();
  World world;
  world.group_ = group;
  return world;
}

int World::rank() const { return group_ != nullptr ? group_->network.rank() : 0; }
int World::size() const { return group_ != nullptr ? group_->network.size() : 1; }

Device World::device() const {
  const auto gpus = std::ssize(Device::all()) - 1;
  if (group_ == nullptr || gpus == 0) return Device::best();
  require(group_->gpu_sharers <= gpus,
          "{} ranks on this machine need a GPU each, and it has {}. Start fewer here, or use the CPU.",
          group_->gpu_sharers, gpus);
  return Device::cuda(group_->gpu_index);
}

Part World::part_of(std::int64_t count) const {
  require(count >= 0, "part_of: the count must be 0 or more, got {}", count);
  const auto start_of = [&](std::int64_t r) { return count / size() * r + std::min(r, count % size()); };
  const std::int64_t length = start_of(rank() + 1) - start_of(rank());
  return {start_of(rank()), length, length > 0 ? static_cast<double>(length * size()) / static_cast<double>(count) : 0};
}

std::vector<std::string> World::gather(const std::string& message) const {
  return exchange_as("gather", group_, message);
}

double World::sum(double value) const {
  double total = 0;
  for (const std::string& bytes : exchange_as("sum", group_, {reinterpret_cast<const char*>(&value), sizeof value})) {
    double each = 0;
    std::memcpy(&each, bytes.data(), sizeof each);
    total += each;
  }
  return total;
}

void World::require_alike(const std::map<std::string, std::string>& values) const {
  constexpr std::ptrdiff_t most_lines = 10;
  const std::vector<detail::Json> all = detail::gather_json(*this, values);
  std::string lines;
  for (const auto& [name, first] : all[0].items()) {
    const auto value_in = [&key = name](const detail::Json& own) { return own.value(key, "not given"); };
    const auto other =
        std::ranges::find_if(all, [&](const detail::Json& own) { return value_in(own) != value_in(all[0]); });
    if (other == all.end() || std::ranges::count(lines, '\n') >= most_lines) continue;
    lines += fmt::format("\n  {}: {} on rank 0, but {} on rank {}", name, value_in(all[0]), value_in(*other),
                         other - all.begin());
  }
  require(lines.empty(), "the ranks must be alike, and these differ:{}", lines);
}

void World::broadcast(const std::vector<Tensor>& tensors) const {
  if (group_ == nullptr) return;
  exchange_as("broadcast", group_, "");
  detail::Json layouts = {{"the number of tensors", tensors.size()}};
  for (const Tensor& tensor : tensors) {
    require(detail::is_dense(tensor.shape(), tensor.strides()),
            "broadcast: a tensor of shape {} is a view with gaps or repeats. Make it contiguous.", tensor.shape());
    layouts[fmt::format("tensor {}", layouts.size() - 1)] =
        fmt::format("{} {} with strides {} on {}", tensor.dtype(), tensor.shape(), tensor.strides(),
                    tensor.device().is_cpu() ? "the CPU" : "a GPU");
  }
  detail::require_alike(*this, layouts);
  for (const Tensor& tensor : tensors) {
    if (tensor.numel() == 0) continue;
    group_->collectives(tensor.device()).broadcast(tensor.data(), tensor.numel() * size_of(tensor.dtype()));
    tensor.impl().storage->mark_written();
  }
}

}  // namespace halfstep::optim
