// The state of the calling thread that every op consults.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "halfstep/core/random.h"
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
struct SavedTensorHooks;
struct ModuleTree;
class Observer;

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

class DeferredEffects;

struct Context {
  bool recording = true;
  /// Inside a user's NoGrad, which keeps converted weights until it ends.
  bool inference = false;
  /// This forward pass has run before, so it must not have its side effects again.
  bool is_rerun = false;
  /// Inside an Autocast, even one that is not enabled, and inside a backward pass.
  bool in_autocast = false;
  bool in_backward = false;
  std::shared_ptr<const CastHook> cast_hook = {};
  std::shared_ptr<const ModuleScope> scope = {};
  /// The checkpoint that takes what ops save, if there is one.
  SavedTensorHooks* saving_hooks = nullptr;
  DeferredEffects* deferred = nullptr;
  /// If set, a scalar on the device: `assign` writes nothing where it is 0, and does not wait to find out.
  const Tensor* write_if = nullptr;
};

/// All that a thread holds above its generator. Only the context is replaced within an op or a backward pass.
struct ThreadState {
  Context context;
  /// The latest that the thread made, or null.
  Observer* observer = nullptr;
  /// Stands for the set of modules that it has put into eval mode, so that a captured graph can notice a change.
  std::uintptr_t modes_digest = 0;
};

ThreadState& thread_state();
inline Context& context() { return thread_state().context; }

/// That of the module that is running. It is empty for the model itself, and outside any module.
const std::string& module_path();

/// Holds back the side effects of a forward pass that may have to be tried again. Unless `run` is called they are
/// dropped.
class DeferredEffects {
 public:
  [[nodiscard]] DeferredEffects();
  DeferredEffects(const DeferredEffects&) = delete;
  DeferredEffects& operator=(const DeferredEffects&) = delete;
  ~DeferredEffects();

  /// If the veto is defined, it is a scalar on a device, and the effect must do nothing unless that is 0.
  using Effect = std::function<void(const Tensor& veto)>;

  /// Runs `effect` now, later or, in a rerun, never.
  static void side_effect(Effect effect);
  void run(const Tensor& veto = {});
  bool has_any() const { return !effects_.empty(); }

 private:
  DeferredEffects* outer_;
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

/// What it takes to do the thread's next work again, as a checkpoint, overflow recovery and the trace do.
struct Snapshot {
  Context context = detail::context();
  RngState rng = rng_state();
  /// For what lives outside the thread, such as a module's training mode. Each exchanges it with a copy from then.
  std::vector<std::function<void()>> swaps = {};
};

/// While it lives, ops do what they did after the snapshot, with no side effects. Then all is as it was before.
class Rerun {
 public:
  [[nodiscard]] explicit Rerun(Snapshot snapshot = {});
  Rerun(const Rerun&) = delete;
  Rerun& operator=(const Rerun&) = delete;
  ~Rerun();

 private:
  ContextGuard context_;
  RngGuard rng_;
  std::vector<std::function<void()>> swaps_;
};

}  // namespace detail
}  // namespace halfstep
