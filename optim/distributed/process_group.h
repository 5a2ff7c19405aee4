// What is behind a World of several ranks, and the ways in which they come to agree.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "halfstep/amp/overflow/recovery.h"
#include "halfstep/core/io/json.h"
#include "halfstep/kernels/comm/network.h"
#include "halfstep/optim/distributed/world.h"

namespace halfstep::detail {

struct ProcessGroup {
  explicit ProcessGroup(kernels::Network& network);

  /// The first call for a GPU connects it to the other ranks'.
  kernels::Collectives& collectives(Device device);

  kernels::Network& network;
  /// How many ranks see this one's GPUs, and its place among them.
  int gpu_sharers = 0;
  int gpu_index = 0;
  std::map<int, kernels::Collectives*> gpus;
};

/// Numbers arrive exactly, also those that are not finite.
std::vector<Json> gather_json(const optim::World& world, const Json& value);

/// `World::require_alike` for an object's keys.
void require_alike(const optim::World& world, const Json& settings);

/// Gives every rank the promotions that any has made.
void share_promotions(const optim::World& world, OverflowRecovery& recovery);

/// `OverflowRecovery::recover` for a step that all ranks took. They all promote, return or throw alike.
bool recover_together(const optim::World& world, OverflowRecovery& recovery, const StepWork& work);

}  // namespace halfstep::detail
