// The public names that came after the first release. It is compiled, and never run.
#include <halfstep/halfstep.h>

namespace api {

namespace hs = halfstep;

template <class... Values>
void touch(const Values&... /*values*/) {}

void additions(hs::nn::Module& module, const hs::Tensor& x) {
  const hs::nn::LoadResult loaded = module.load_state_dict({}, {.strict = false});
  touch(loaded.missing, loaded.unexpected, hs::optim::AdaHessian({x}, {.max_update = 2}), hs::arange(0.0, 1.0, 0.5));
}

}  // namespace api
