// Ctrl-C and SIGTERM during training only raise a flag, so that the run can save before it stops.
#pragma once

#include "halfstep/core/error.h"

namespace halfstep::app {

class Interrupted : public Error {
 public:
  using Error::Error;
};

/// From now on. One that comes a second or more after the first ends the process at once.
void catch_interrupts();

/// Throws `Interrupted` if one has come.
void check_interrupt();

}  // namespace halfstep::app
