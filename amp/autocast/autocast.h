#pragma once

#include <memory>
#include <optional>

#include "halfstep/amp/autocast/policy.h"

namespace halfstep::amp {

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
  bool was_in_autocast_;
};

}  // namespace halfstep::amp
