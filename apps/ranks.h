// The program as one of several ranks. Without a launcher it is rank 0 of 1.
#pragma once

#include <vector>

#include "halfstep/apps/commands.h"
#include "halfstep/apps/order.h"
#include "halfstep/halfstep.h"
#include "halfstep/optim/peers.h"

namespace halfstep::app {

inline optim::World world() { return optim::World::join(); }

/// That one alone prints and writes.
inline bool is_first_rank() { return world().rank() == 0; }

Examples own_part(Examples examples);

/// The largest part of a batch of this size.
inline std::int64_t per_rank(std::int64_t batch) { return (batch + world().size() - 1) / world().size(); }

/// From a result for each example of `own_part`, one for each of all the examples.
template <class T>
std::vector<T> join_parts(const std::vector<T>& own) {
  std::vector<T> all;
  for (const Json& part : detail::gather_json(world(), own)) all.insert(all.end(), part.begin(), part.end());
  return all;
}

/// Stops every rank unless all have this model and these settings.
void require_same_work(const nn::Module& model, Json settings);

}  // namespace halfstep::app
