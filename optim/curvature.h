// Hutchinson's estimate of the Hessian's diagonal. For a probe z of random signs, the mean of z * Hz is that diagonal,
// and Hz is the gradient of (gradient . z): a second backward pass, through the first.
#pragma once

#include <cstdint>
#include <vector>

#include "halfstep/amp/grad_scaler.h"

namespace halfstep::detail {

struct Slot;

class Curvature {
 public:
  /// The second pass enters the first at probe scale / loss scale, in FP16. Much below 2^-18 that underflows, and
  /// silently, so the first pass runs at no more than this times the probe scale.
  static constexpr double widest_scale_ratio = 0x1p18;

  Curvature(std::int64_t probes, std::int64_t update_every);
  Curvature(const Curvature&) = delete;
  Curvature& operator=(const Curvature&) = delete;
  ~Curvature();

  bool is_due(std::int64_t step) const { return step % update_every_ == 0; }

  std::int64_t probes() const { return probes_; }

  /// The second pass overflows at other scales than the first, so it has a scaler of its own.
  const amp::GradScaler& scaler() const { return scaler_; }

  std::uint64_t seed() const { return seed_; }
  void set_seed(std::uint64_t seed) { seed_ = seed; }

  /// The mean of z * Hz for each slot that has a gradient, which is still on the tape. A step's micro-batches get the
  /// same probes, so that their sum is the estimate for the whole batch.
  std::vector<Tensor> estimate(const std::vector<Slot>& slots, const std::vector<Tensor>& gradients, std::int64_t step,
                               bool scaled, bool retain_graph) const;

  /// Notes a pass whose `gradients` are about to be delivered. `estimates` is empty if no probe was due.
  static void accumulate(std::vector<Slot>& slots, const std::vector<Tensor>& gradients,
                         const std::vector<Tensor>& estimates);

  /// Throws if some gradient came from another pass. Otherwise it returns the `finite_check` of the estimates.
  static Tensor check(const std::vector<Slot>& slots, Device device);

 private:
  Tensor signs(const Tensor& gradient, std::size_t slot, std::int64_t draw) const;

  std::int64_t probes_;
  std::int64_t update_every_;
  std::uint64_t seed_;
  amp::GradScaler scaler_{{.init_scale = 1}};
};

}  // namespace halfstep::detail
