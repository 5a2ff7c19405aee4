// The state of the calling thread that every op consults.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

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

enum class Op : std::uint16_t;
struct Keeper;
struct ModuleTree;

/// Chooses the precision of ops. autograd only asks; amp answers.
struct CastHook {
  virtual ~CastHook() = default;

  /// The dtype that `op` should run in, or nothing to leave its inputs as they are. `widest` is of those inputs.
  virtual std::optional<DType> choose(Op op, std::span<const Tensor> inputs, DType widest) const = 0;
};

/// A module whose forward is running, and those that called it.
struct ModuleScope {
  std::shared_ptr<const ModuleTree> module;
  std::string path;
  std::shared_ptr<const ModuleScope> caller;
  /// The length of the path of the first module that was called. A policy's names may start from any module on it.
  std::size_t entered_at = 0;
  /// No module that is running has added this one.
  bool is_stray = false;
};

class Postponed;

struct Context {
  bool recording = true;
  /// Inside a user's NoGrad, which keeps converted weights until it ends.
  bool inference = false;
  /// This forward pass has run before, so it must not have its side effects again.
  bool replaying = false;
  /// Inside an Autocast, even one that is not enabled, and inside a backward pass.
  bool in_autocast = false;
  bool in_backward = false;
  std::shared_ptr<const CastHook> cast_hook = {};
  std::shared_ptr<const ModuleScope> scope = {};
  /// The checkpoint that takes what ops save, if there is one.
  Keeper* keeper = nullptr;
  Postponed* postponed = nullptr;
};

Context& context();

/// That of the module that is running. It is empty for the model itself, and outside any module.
const std::string& module_path();

/// Holds back the side effects of a forward pass that may have to be tried again. Unless `run` is called they are
/// dropped.
class Postponed {
 public:
  [[nodiscard]] Postponed();
  Postponed(const Postponed&) = delete;
  Postponed& operator=(const Postponed&) = delete;
  ~Postponed();

  /// If the veto is defined, it is a scalar on a device, and the effect must do nothing unless that is 0.
  using Effect = std::function<void(const Tensor& veto)>;

  /// Runs `effect` now, later or, in a replay, never.
  static void side_effect(Effect effect);
  void run(const Tensor& veto = {});

 private:
  Postponed* outer_;
  std::vector<Effect> effects_;
};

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
