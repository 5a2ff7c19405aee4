#include "halfstep/optim/distributed/process_group.h"

#include <sched.h>

#include <algorithm>

#include "halfstep/core/check.h"
#include "halfstep/core/random.h"

namespace halfstep::detail {
namespace {

/// A '1' or a '0' for each core, by whether the launcher lets this process use it.
std::string allowed_cores() {
  cpu_set_t set{};
  sched_getaffinity(0, sizeof set, &set);
  std::string cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) cores += CPU_ISSET(core, &set) ? '1' : '0';
  return cores;
}

}  // namespace

// Ranks compete for the cores and the GPUs that they both see. A launcher may have given each its own.
ProcessGroup::ProcessGroup(kernels::Network& network) : network(network) {
  const auto rivals = [&](const std::string& resource) {
    const std::vector<std::string> all = network.gather(fmt::format("{} {}", network.host(), resource));
    const auto own = all.begin() + network.rank();
    return std::pair<int, int>(std::ranges::count(all, *own), std::count(all.begin(), own, *own));
  };
  kernels::share_cores(rivals(allowed_cores()).first);
  std::tie(gpu_sharers, gpu_index) = rivals(Device::best().is_cuda() ? kernels::gpu_identity(Device::best()) : "");
  set_dropout_stream(network.rank());
}

kernels::Collectives& ProcessGroup::collectives(Device device) {
  if (device.is_cpu()) return network;
  kernels::Collectives*& gpu = gpus[device.index()];
  if (gpu == nullptr) gpu = kernels::connect(network, device);
  return *gpu;
}

std::vector<Json> gather_json(const optim::World& world, const Json& value) {
  if (world.size() == 1) return {value};
  std::string bytes;
  Json::to_msgpack(value, bytes);
  std::vector<Json> all;
  for (const std::string& message : world.gather(bytes)) all.push_back(Json::from_msgpack(message));
  return all;
}

void require_alike(const optim::World& world, const Json& settings) {
  std::map<std::string, std::string> values;
  for (const auto& [name, value] : settings.items()) values[name] = setting_text(value);
  world.require_alike(values);
}

void share_promotions(const optim::World& world, OverflowRecovery& recovery) {
  Json own = Json::array();
  for (const amp::Promotion& promotion : recovery.promotions) own.push_back({promotion.kept, promotion.reason});
  for (const Json& promotions : gather_json(world, own)) {
    for (const Json& entry : promotions) recovery.promote({entry[0], entry[1]});
  }
}

bool recover_together(const optim::World& world, OverflowRecovery& recovery, const StepWork& work) {
  if (world.size() == 1) return recovery.recover(work);
  Json outcome = false;
  try {
    outcome = !work.weights.empty() && recovery.recover(work);
  } catch (const NotFinite& error) {
    outcome = {fmt::format("On rank {}: {}", world.rank(), error.what()),
               dynamic_cast<const SpoiledWeights*>(&error) != nullptr};
  }
  bool recovered = false;
  for (const Json& other : gather_json(world, outcome)) {
    if (other.is_array() && other[1]) throw SpoiledWeights(other[0].get<std::string>());
    if (other.is_array()) throw NotFinite(other[0].get<std::string>());
    recovered = recovered || other.get<bool>();
  }
  share_promotions(world, recovery);
  return recovered;
}

}  // namespace halfstep::detail
