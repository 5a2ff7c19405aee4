// The state of the calling thread that every op consults.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "halfstep/core/tensor.h"

namespace halfstep {

/// While it lives, this thread's ops are not recorded.
class NoGrad {
 public:
  [[nodiscard]] NoGrad();
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;
  ~NoGrad();

 private:
  bool was_recording_;
  bool was_inference_;
};

namespace detail {

enum class Op : std::uint8_t;
struct Keeper;
struct ModuleTree;

/// Chooses the precision of ops. autograd only asks; amp answers.
struct CastHook {
  virtual ~CastHook() = default;

  /// The dtype that `op` should run in, or nothing to leave its inputs as they are. `widest` is of its inputs.
  virtual std::optional<DType> choose(Op op, DType widest) const = 0;
};

/// A module whose forward is running, and those that called it.
struct ModuleScope {
  std::shared_ptr<const ModuleTree> module;
  std::string path;
  std::shared_ptr<const ModuleScope> caller;
};

struct Context {
  bool recording = true;
  /// Inside a user's NoGrad, which keeps converted weights until it ends.
  bool inference = false;
  /// This forward pass has run before, so it must not have its side effects again.
  bool replaying = false;
  std::shared_ptr<const CastHook> cast_hook = {};
  std::shared_ptr<const ModuleScope> scope = {};
  /// The checkpoint that takes what ops save, if there is one.
  Keeper* keeper = nullptr;
};

Context& context();

/// Replaces the whole context for a while. `ContextGuard({.recording = false})` is plain arithmetic: no tape, no casts.
class ContextGuard {
 public:
  [[nodiscard]] explicit ContextGuard(Context replacement);
  ContextGuard(const ContextGuard&) = delete;
  ContextGuard& operator=(const ContextGuard&) = delete;
  ~ContextGuard();

 private:
  Context saved_;
};

}  // namespace detail
}  // namespace halfstep
