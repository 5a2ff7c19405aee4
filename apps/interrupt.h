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

/// Throws `Interrupted` on every rank if one has come to any. They must all call it.
void check_interrupt_together();

/// For work that ranks do each at its own pace, and so finish first. A process that is alone throws as above.
void check_interrupt();

}  // namespace halfstep::app
