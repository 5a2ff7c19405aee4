// cuDNN's notes do not tell all about an engine's arithmetic. Some turn -inf into 0, which would hide an overflow from
// the scaler, and some round a sum before they add the bias. So a plan is tried on values that show such faults.
#pragma once

#include <functional>
#include <vector>

#include "halfstep/kernels/cuda/cuda_backend.h"

namespace halfstep::kernels::cuda {

class PlanCheck {
 public:
  /// Runs a plan on y, x and w, and says whether cuDNN took it.
  using Run = std::function<bool(const std::vector<void*>&)>;

  PlanCheck(CudaBackend& backend, const Convolution& problem);

  /// It waits for the device.
  bool passes(const Run& run) const;

 private:
  bool keeps_what_is_not_finite(const Run& run) const;
  bool rounds_once(const Run& run) const;
  void fill(const View& tensor, double value) const;
  double answer() const;

  CudaBackend& backend_;
  Convolution problem_;
  std::vector<std::shared_ptr<void>> memory_;
  /// Of y, x and w, which the views show as vectors.
  std::vector<void*> pointers_;
  std::vector<View> tensors_;
  /// One double, in which the device answers.
  std::shared_ptr<void> answer_;
};

}  // namespace halfstep::kernels::cuda
