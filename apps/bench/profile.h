// Where a step's time goes, beside what the machine can do.
#pragma once

#include <functional>

#include "halfstep/apps/cli/commands.h"
#include "halfstep/core/device.h"

namespace halfstep::app {

/// Runs `step` once, waiting for the device around every op. It prints a table, and returns the same as data.
Json show_profile(const std::function<void()>& step, Device device, DType dtype);

}  // namespace halfstep::app
