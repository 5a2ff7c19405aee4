#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/autograd/context.h"

namespace halfstep::amp {

/// Exceptions to the dispatch table.
class Policy {
 public:
  /// Runs the modules that a shell-style glob matches, and those inside them, in FP32.
  Policy& keep_fp32(const std::string& glob);
  bool keeps_fp32(const std::string& module_path) const;

 private:
  std::vector<std::string> fp32_globs_;
};

struct AutocastOptions {
  /// False also turns off an enclosing Autocast.
  bool enabled = true;
  /// By default, that of the enclosing Autocast.
  std::optional<Policy> policy = {};
};

/// While it lives, each op on this thread runs in the precision that the dispatch table gives it, with `dtype` as the
/// low one. float32 makes an FP32 island. Backward passes and optimizer steps ignore it, so it may span a whole step.
class Autocast {
 public:
  [[nodiscard]] explicit Autocast(DType dtype, const AutocastOptions& options = {});
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast();

 private:
  std::shared_ptr<const detail::CastHook> outer_;
};

}  // namespace halfstep::amp
