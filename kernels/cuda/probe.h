// cuDNN's notes do not tell all about an engine's 16-bit arithmetic. Some turn -inf into 0, which would hide an
// overflow from the scaler, and some round a sum before they add the bias. So a plan is tried on values that show both.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "halfstep/kernels/cuda/cuda_backend.h"

namespace halfstep::kernels::cuda {

class Probe {
 public:
  /// Runs a plan on y, x and w.
  using Run = std::function<void(const std::vector<void*>&)>;

  Probe(CudaBackend& backend, const Convolution& problem);

  /// It waits for the device.
  bool passes(const Run& run) const { return keeps_overflow(run) && (!problem_.accumulate || rounds_once(run)); }

 private:
  bool keeps_overflow(const Run& run) const;
  bool rounds_once(const Run& run) const;
  void fill(View tensor, double value) const;
  double result_of(const Run& run, Reducer reducer) const;

  CudaBackend& backend_;
  Convolution problem_;
  std::vector<std::shared_ptr<void>> memory_;
  /// y, x and w, each as a vector.
  std::vector<View> tensors_;
};

}  // namespace halfstep::kernels::cuda
