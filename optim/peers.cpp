#include "halfstep/optim/peers.h"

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
Peers::Peers(kernels::Network& network) : network(network) {
  const auto rivals = [&](const std::string& resource) {
    const std::vector<std::string> all = network.gather(fmt::format("{} {}", network.host(), resource));
    const auto own = all.begin() + network.rank();
    return std::pair<int, int>(std::ranges::count(all, *own), std::count(all.begin(), own, *own));
  };
  kernels::share_cores(rivals(allowed_cores()).first);
  std::tie(gpu_sharers, gpu_index) = rivals(Device::best().is_cuda() ? kernels::gpu_identity(Device::best()) : "");
  set_dropout_stream(network.rank());
}

kernels::Collectives& Peers::collectives(Device device) {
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
  constexpr std::ptrdiff_t most_lines = 10;
  const std::vector<Json> all = gather_json(world, settings);
  std::string lines;
  for (const auto& [key, first] : all[0].items()) {
    const auto other = std::ranges::find_if(all, [&](const Json& own) { return own.value(key, Json()) != first; });
    if (other == all.end() || std::ranges::count(lines, '\n') >= most_lines) continue;
    lines += fmt::format("\n  {}: {} on rank 0, but {} on rank {}", key, setting_text(first),
                         setting_text(other->value(key, Json())), other - all.begin());
  }
  require(lines.empty(), "the ranks must be alike, and these differ:{}", lines);
}

void share_promotions(const optim::World& world, Mender& mender) {
  Json own = Json::array();
  for (const amp::Promotion& promotion : mender.promotions) own.push_back({promotion.kept, promotion.reason});
  for (const Json& promotions : gather_json(world, own)) {
    for (const Json& entry : promotions) mender.promote({entry[0], entry[1]});
  }
}

bool mend_together(const optim::World& world, Mender& mender, const StepWork& work) {
  if (world.size() == 1) return mender.mend(work);
  Json outcome = false;
  try {
    outcome = !work.weights.empty() && mender.mend(work);
  } catch (const NotFinite& error) {
    outcome = fmt::format("On rank {}: {}", world.rank(), error.what());
  }
  bool mended = false;
  for (const Json& other : gather_json(world, outcome)) {
    if (other.is_string()) throw NotFinite(other.get<std::string>());
    mended = mended || other.get<bool>();
  }
  share_promotions(world, mender);
  return mended;
}

}  // namespace halfstep::detail
