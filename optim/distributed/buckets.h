// Many tensors' means over the ranks. A message costs time however small it is, so they travel in buckets, and each
// bucket leaves as soon as it and those before it are full.
#pragma once

#include <cstddef>
#include <vector>

#include "halfstep/optim/distributed/world.h"

namespace halfstep::kernels {
class Collectives;
}

namespace halfstep::detail {

class Buckets {
 public:
  /// Makes room for a gradient of each parameter, of which there is at least one, in the order given.
  Buckets(const optim::World& world, const std::vector<Tensor>& parameters);

  /// It starts as zeros, and ends as the mean.
  const Tensor& place(std::size_t index) const { return places_[index].view; }
  void mark_filled(std::size_t index);

  /// Once all are filled.
  void finish();

 private:
  struct Place {
    std::size_t bucket;
    Tensor view;
  };

  int ranks_;
  kernels::Collectives* collectives_;
  std::vector<Place> places_;
  std::vector<Tensor> buckets_;
  /// For each bucket, its places that are not yet filled.
  std::vector<std::size_t> missing_;
  std::size_t sent_ = 0;
};

}  // namespace halfstep::detail
