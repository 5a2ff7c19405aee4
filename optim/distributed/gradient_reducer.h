// Data parallelism. Ranks that begin with the same weights keep them, bit for bit, because the update and the decision
// to skip read only what has been averaged. A gradient that overflowed on one rank makes the mean overflow on all.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "halfstep/autograd/tape.h"
#include "halfstep/optim/distributed/buckets.h"

namespace halfstep::detail {

struct OptimizerCore;
struct Slot;

class GradientReducer {
 public:
  /// Checks that the ranks' optimizers are alike, and gives them rank 0's weights.
  GradientReducer(const optim::World& world, OptimizerCore& core);

  const optim::World& world() const { return world_; }

  /// Before a backward pass whose gradients should leave while it runs.
  void begin();
  /// The pass is done with this leaf. Its gradient, if defined, is true-valued once it is multiplied by `inverse`.
  void offer(const Node& leaf, const Tensor& gradient, const Tensor& inverse);

  /// Makes the gradients and curvatures their means over the ranks, and the scalers alike. Gradients that no
  /// pass has just offered leave now, as do the zeros of a rank that had no example.
  void average(bool were_offered);
  /// Whether that has happened since the last step, and no pass has added to them.
  bool is_averaged() const { return averaged_passes_ == count_passes(); }
  void end_step() { averaged_passes_.reset(); }

 private:
  struct Agreement {
    /// For each of `trained_`, whether any rank has one.
    std::vector<bool> has_gradient;
    std::vector<bool> has_curvature;
  };

  void add_accumulated(std::size_t index);
  Agreement agree();
  void average_curvatures(const std::vector<bool>& present);
  std::int64_t count_passes() const;

  optim::World world_;
  OptimizerCore& core_;
  std::optional<std::int64_t> averaged_passes_;

  // From `begin` to the end of `average`.
  std::vector<Slot*> trained_;
  std::unordered_map<const Node*, std::size_t> index_;
  std::optional<Buckets> gradients_;
};

}  // namespace halfstep::detail
