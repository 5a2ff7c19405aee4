#include "halfstep/autograd/observer.h"

#include <utility>

namespace halfstep::detail {
namespace {

thread_local Observer* current_observer = nullptr;

}  // namespace

Observer::Observer() : outer_(std::exchange(current_observer, this)) {}
Observer::~Observer() { current_observer = outer_; }

Observer* observer() { return current_observer; }

}  // namespace halfstep::detail
