#pragma once

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "halfstep/autograd/checkpoint.h"
#include "halfstep/autograd/context.h"
#include "halfstep/core/tensor.h"

namespace halfstep::nn {

using NamedTensors = std::vector<std::pair<std::string, Tensor>>;

struct LoadOptions {
  /// False allows missing and unexpected names. A wrong shape is always an error.
  bool strict = true;
};

/// The names that a load passed over.
struct LoadResult {
  /// The model has them, and the state does not.
  std::vector<std::string> missing;
  /// The state has them, and the model does not.
  std::vector<std::string> unexpected;
};

/// A tree of named parameters, buffers and modules. Derive from `Layer`, which makes it callable.
class Module {
 public:
  Module();
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  /// These list a tied tensor once, and frozen parameters too.
  std::vector<Tensor> parameters() const;
  /// Those that a shell-style glob matches, by their own name or a module's. It throws if there are none.
  std::vector<Tensor> parameters(const std::string& glob) const;
  NamedTensors named_parameters() const;
  NamedTensors named_buffers() const;

  /// The dotted names of all the modules inside.
  std::vector<std::string> module_names() const;

  /// A line for each parameter, with its shape, and their totals.
  std::string summary() const;

  /// A snapshot of the parameters and buffers.
  StateDict state_dict() const;
  /// Converts to each tensor's dtype and device. A tied tensor needs only one of its names. If it throws, it lists
  /// every fault and has changed nothing.
  LoadResult load_state_dict(const StateDict& state, const LoadOptions& options = {});

  void train(bool on = true);
  void eval() { train(false); }
  bool is_training() const;

  /// Parameters keep their identity, so an optimizer follows them. Batch norm stays FP32 in a 16-bit model.
  void to(Device device);
  void to(DType dtype);
  void to(Device device, DType dtype);

  /// Stops training the parameters that a shell-style glob matches, by their own name or a module's. A batch norm with
  /// all its parameters frozen also stops updating its statistics, and uses them.
  void freeze(const std::string& glob = "*");

  /// Saves memory with a second forward pass, and changes no result. It checkpoints the outermost layers that have
  /// others inside, hold at most half of the modules, and take only tensors. The built-in models choose their own.
  void recompute(bool on = true);

  /// For the library's own use.
  const std::shared_ptr<detail::ModuleTree>& tree() const { return tree_; }

 protected:
  void add(const std::string& name, Module& module);
  /// These return the tensor. A parameter is made to require a gradient.
  Tensor add_parameter(const std::string& name, const Tensor& parameter);
  Tensor add_buffer(const std::string& name, const Tensor& buffer);

  bool is_frozen() const;
  /// Exempts this module's own tensors from `to` with a 16-bit dtype.
  void stay_wide();
  /// For a forward that calls `checkpoint` itself, when `recomputes()`. No layer inside is checkpointed for it.
  void place_own_checkpoints();
  bool recomputes() const;

  /// Enters the module's path, which precision policies go by. It throws if the calling module forgot to add this one.
  class Scope {
   public:
    [[nodiscard]] explicit Scope(const Module& module);
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    std::shared_ptr<const detail::ModuleScope> caller_;
  };

 private:
  template <class Derived>
  friend class Layer;
  struct AsLayer {};
  explicit Module(AsLayer tag);

  bool needs_checkpoint() const;

  template <class Self, class... Args>
  static auto call(Self& self, Args&&... args) {
    const Module& module = self;
    const Scope scope(module);
    std::optional<detail::CheckpointScope> checkpoint;
    if constexpr ((std::is_same_v<std::remove_cvref_t<Args>, Tensor> && ...)) {
      const auto again = [&self](std::vector<Tensor> inputs) {
        [&]<std::size_t... I>(std::index_sequence<I...>) {
          (void)self.forward(static_cast<Args&&>(inputs[I])...);
        }(std::index_sequence_for<Args...>());
      };
      if (module.needs_checkpoint()) checkpoint.emplace(std::vector<Tensor>{args...}, again);
    }
    return self.forward(std::forward<Args>(args)...);
  }

  std::shared_ptr<detail::ModuleTree> tree_;
};

/// A module that is called like a function: `struct Mlp : Layer<Mlp> { Tensor forward(const Tensor& x); };`.
template <class Derived>
class Layer : public Module {
 public:
  Layer() : Module(AsLayer()) {}

  template <class... Args>
  auto operator()(Args&&... args) {
    return Module::call(static_cast<Derived&>(*this), std::forward<Args>(args)...);
  }

  template <class... Args>
  auto operator()(Args&&... args) const {
    return Module::call(static_cast<const Derived&>(*this), std::forward<Args>(args)...);
  }
};

/// teacher = decay teacher + (1 - decay) student, for parameters and floating buffers; counters are copied. A 16-bit
/// teacher keeps the average in FP32 too, so that small changes add up. If a result is not finite it writes nothing and
/// returns false.
bool ema_update(Module& teacher, const Module& student, double decay);

}  // namespace halfstep::nn
