#include "halfstep/kernels/probing.h"

namespace halfstep::kernels {

bool& Probing::is_on() {
  thread_local bool on = false;
  return on;
}

}  // namespace halfstep::kernels
