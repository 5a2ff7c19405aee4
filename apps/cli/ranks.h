// The program as one of several ranks. Without a launcher it is rank 0 of 1.
#pragma once

#include <vector>

#include "halfstep/apps/cli/commands.h"
#include "halfstep/apps/cli/examples.h"

namespace halfstep::app {

inline optim::World world() { return optim::World::join(); }

Examples own_part(const Examples& examples);

/// The largest part of a batch of this size.
inline std::int64_t per_rank(std::int64_t batch) { return (batch + world().size() - 1) / world().size(); }

/// From a result for each example of `own_part`, one for each of all the examples.
template <class T>
std::vector<T> join_parts(const std::vector<T>& own) {
  std::string bytes;
  Json::to_msgpack(own, bytes);
  std::vector<T> all;
  for (const std::string& message : world().gather(bytes)) {
    const Json part = Json::from_msgpack(message);
    all.insert(all.end(), part.begin(), part.end());
  }
  return all;
}

/// The others wait for rank 0, so that on a shared disk only that one downloads or writes.
template <class Work>
auto first_rank_first(const Work& work) {
  if (world().rank() > 0) world().sum(0);
  auto result = work();
  if (world().rank() == 0) world().sum(0);
  return result;
}

/// Stops every rank unless all have this model and these settings.
void require_same_work(const nn::Module& model, const train::Settings& settings);

}  // namespace halfstep::app
