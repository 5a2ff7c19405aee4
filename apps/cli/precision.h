// From the precision flags to the library's objects, and from a trace to the user.
#pragma once

#include <string>
#include <vector>

#include "halfstep/apps/cli/commands.h"
#include "halfstep/halfstep.h"

namespace halfstep::app {

/// Refuses flags that contradict each other. It is quick, so it comes before any model is loaded.
void check_precision_flags(const PrecisionFlags& flags);

DType choose_dtype(const PrecisionFlags& flags, Device device);

class Precision {
 public:
  /// `inherited` is what the weights' own run promoted.
  Precision(const PrecisionFlags& flags, Device device, nn::Module& model, std::vector<std::string> inherited = {});

  const amp::MixedPrecision& amp() const { return amp_; }

  /// As the flag spells it.
  std::string name() const;
  /// For people, with the reason if it was chosen for them.
  const std::string& description() const { return description_; }

  /// The modules in which inherited promotions and new ones lie.
  std::vector<std::string> promoted_modules() const;

 private:
  std::vector<std::string> inherited_;
  amp::MixedPrecision amp_;
  std::string description_;
};

/// Prints the table, and returns the ops as data.
Json show_trace(const amp::Trace& trace);

}  // namespace halfstep::app
