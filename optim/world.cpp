#include "halfstep/optim/world.h"

#include <algorithm>

#include "halfstep/core/check.h"
#include "halfstep/core/layout.h"
#include "halfstep/core/storage.h"
#include "halfstep/optim/peers.h"

namespace halfstep::optim {

World World::join() {
  static detail::Peers* const peers = [] {
    kernels::Network* network = kernels::launched_network();
    return network != nullptr ? new detail::Peers(*network) : nullptr;
  }();
  World world;
  world.peers_ = peers;
  return world;
}

int World::rank() const { return peers_ != nullptr ? peers_->network.rank() : 0; }
int World::size() const { return peers_ != nullptr ? peers_->network.size() : 1; }

Device World::device() const {
  const auto gpus = std::ssize(Device::all()) - 1;
  if (peers_ == nullptr || gpus == 0) return Device::best();
  require(peers_->gpu_sharers <= gpus,
          "{} ranks on this machine need a GPU each, and it has {}. Start fewer here, or use the CPU (--device cpu).",
          peers_->gpu_sharers, gpus);
  return Device::cuda(peers_->gpu_index);
}

Part World::part_of(std::int64_t count) const {
  require(count >= 0, "part_of: the count must be 0 or more, got {}", count);
  const auto start_of = [&](std::int64_t r) { return count / size() * r + std::min(r, count % size()); };
  const std::int64_t length = start_of(rank() + 1) - start_of(rank());
  return {start_of(rank()), length, length > 0 ? static_cast<double>(length * size()) / static_cast<double>(count) : 0};
}

std::vector<std::string> World::gather(const std::string& message) const {
  return peers_ != nullptr ? peers_->network.gather(message) : std::vector{message};
}

double World::sum(double value) const {
  double total = 0;
  for (const detail::Json& each : detail::gather_json(*this, value)) total += each.get<double>();
  return total;
}

void World::broadcast(const std::vector<Tensor>& tensors) const {
  if (peers_ == nullptr) return;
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
    peers_->collectives(tensor.device()).broadcast(tensor.data(), tensor.numel() * size_of(tensor.dtype()));
    tensor.impl().storage->mark_written();
  }
}

}  // namespace halfstep::optim
