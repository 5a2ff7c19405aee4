#include "halfstep/kernels/cpu/onednn/onednn.h"

namespace halfstep::kernels::cpu::onednn {

const bool available = false;

std::string version() { return {}; }
bool is_native(DType /*dtype*/) { return false; }
bool has_matrix_unit(DType /*dtype*/) { return false; }
void drop_plans() {}
bool matmul(const View& /*out*/, const View& /*a*/, const View& /*b*/, bool /*accumulate*/) { return false; }

bool convolve(const Convolution& /*problem*/, void* /*x*/, void* /*w*/, void* /*y*/,
              std::shared_ptr<void>* /*packed*/) {
  return false;
}

}  // namespace halfstep::kernels::cpu::onednn
