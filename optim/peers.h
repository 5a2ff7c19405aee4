// What is behind a World of several ranks, and the ways in which they come to agree.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "halfstep/amp/mender.h"
#include "halfstep/core/json.h"
#include "halfstep/kernels/network.h"
#include "halfstep/optim/world.h"

namespace halfstep::detail {

struct Peers {
  explicit Peers(kernels::Network& network);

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

/// Throws on every rank, with a line for each key whose value on another rank is not rank 0's.
void require_alike(const optim::World& world, const Json& settings);

/// Gives every rank the promotions that any has made.
void share_promotions(const optim::World& world, Mender& mender);

/// `Mender::mend` for a step that all ranks took. They all promote, return or throw alike.
bool mend_together(const optim::World& world, Mender& mender, const StepWork& work);

}  // namespace halfstep::detail
