// What an optimizer that uses second derivatives is given of each backward pass.
#pragma once

#include <cstdint>
#include <vector>

#include "halfstep/autograd/grad.h"

namespace halfstep {

namespace detail {
class Curvature;
struct ScaledRun;
}  // namespace detail

namespace optim {

struct CurvatureOptions {
  /// Only every so many steps keep their graph, and estimate the curvature. The others cost nothing more.
  std::int64_t update_every = 1;
  /// How many different sets of `signs` a step uses.
  std::int64_t probes = 1;
  /// Every vector is of signs, and the update does not notice curvatures below about 1e-6. FP16 can then use one scale
  /// for the whole product, which is faster and smaller than one for each op.
  bool is_coarse = false;
};

/// A backward pass that is still on the tape. Its lists have an entry for each parameter that the pass reached.
class BackwardGraph {
 public:
  const std::vector<Tensor>& parameters() const { return parameters_; }

  /// Random +1 and -1 in the parameters' shapes. They are the same for all of a step's micro-batches and ranks, whose
  /// estimates therefore add up to that of the whole batch, and they use none of the thread's random numbers.
  std::vector<Tensor> signs(std::int64_t probe = 0) const;
  Tensor signs_for(std::size_t parameter, std::int64_t probe = 0) const;

  /// The loss's Hessian times `vectors`: true-valued, and FP32 or wider. It frees the graph unless that is retained.
  std::vector<Tensor> hessian_times(std::vector<Tensor> vectors, const halfstep::BackwardOptions& options = {}) const;

  /// For the library's own use. It multiplies a tensor like that parameter's gradient by its signs and a factor, in
  /// place.
  void apply_signs(const Tensor& tensor, std::size_t parameter, std::int64_t probe, double factor) const;

 private:
  friend class detail::Curvature;

  const detail::Curvature* curvature_ = nullptr;
  const detail::ScaledRun* run_ = nullptr;
  std::int64_t step_ = 0;
  std::vector<std::size_t> slots_;
  std::vector<Tensor> parameters_;
  std::vector<Tensor> gradients_;
};

}  // namespace optim
}  // namespace halfstep
