// Hutchinson's estimate of the Hessian's diagonal. For a probe z of random signs, the mean of z * Hz is that diagonal,
// and Hz is the gradient of (gradient . z): a second backward pass, through the first.
//
// The size of z is known, so in FP16 no op needs a scale of its own. The second pass runs at the probe scale, and
// shares the first one's lift. `BeginPass` keeps the two scales close enough for their ratio to be safe.
#pragma once

#include <cstdint>
#include <vector>

#include "halfstep/amp/scaler.h"

namespace halfstep::detail {

struct Slot;

class Curvature {
 public:
  Curvature(std::int64_t probes, std::int64_t update_every, bool needs_tiny_values);
  Curvature(const Curvature&) = delete;
  Curvature& operator=(const Curvature&) = delete;
  ~Curvature();

  bool is_due(std::int64_t step) const { return step % update_every_ == 0; }

  std::int64_t probes() const { return probes_; }
  /// Whether the update would notice curvatures that one scale loses in FP16.
  bool needs_tiny_values() const { return needs_tiny_values_; }

  /// The second pass overflows at other scales than the first, so it has a scaler of its own.
  const amp::GradScaler& scaler() const { return scaler_; }

  std::uint64_t seed() const { return seed_; }
  void set_seed(std::uint64_t seed) { seed_ = seed; }

  /// The mean of z * Hz for each slot that has a gradient, which is still on the tape. A step's micro-batches get the
  /// same probes, so that their sum is the estimate for the whole batch. `like` says how to run the second pass.
  std::vector<Tensor> estimate(const std::vector<Slot>& slots, const std::vector<Tensor>& gradients, std::int64_t step,
                               const ScaledRun& like) const;

  /// Notes a pass whose `gradients` are about to be delivered. `estimates` is empty if no probe was due.
  static void accumulate(std::vector<Slot>& slots, const std::vector<Tensor>& gradients,
                         const std::vector<Tensor>& estimates);

  /// Throws if some gradient came from another pass. Otherwise it returns the estimates' sum of squares.
  static Tensor check(const std::vector<Slot>& slots, Device device);

 private:
  Tensor signs(const Tensor& gradient, std::size_t slot, std::int64_t draw) const;

  std::int64_t probes_;
  std::int64_t update_every_;
  bool needs_tiny_values_;
  std::uint64_t seed_;
  amp::GradScaler scaler_{{.init_scale = 1}};
};

}  // namespace halfstep::detail
