#pragma once

#include <stdexcept>

namespace halfstep {

/// What halfstep throws. The message names the op or file, the values that it met, and what to do.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A result that holds NaN or infinity, where nothing useful can be returned.
class NotFinite : public Error {
 public:
  using Error::Error;
};

/// An allocation that the device, or `set_memory_limit`, has no room for.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

}  // namespace halfstep
