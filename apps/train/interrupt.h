// While `fit` handles signals, Ctrl-C, SIGTERM and SIGHUP only raise a flag, so that the run can save before it stops.
// A second Ctrl-C or SIGTERM, a second or more after the first, ends the process at once.
#pragma once

#include "halfstep/core/error.h"

namespace halfstep::train {

class Interrupted : public Error {
 public:
  using Error::Error;
};

/// For a long validation: throws `Interrupted` if a signal has come. Several ranks finish their work first.
void check_interrupt();

}  // namespace halfstep::train

namespace halfstep::detail {

/// Catches the signals while it lives.
class SignalGuard {
 public:
  SignalGuard();
  SignalGuard(const SignalGuard&) = delete;
  SignalGuard& operator=(const SignalGuard&) = delete;
  ~SignalGuard();

  /// Throws `Interrupted` on every rank if a signal has come to any, or its pipe has closed. They must all call it.
  static void check_together();
};

}  // namespace halfstep::detail
