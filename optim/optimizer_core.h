// What an Optimizer holds.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/amp/scaling/scaler.h"
#include "halfstep/optim/curvature.h"
#include "halfstep/optim/distributed/gradient_reducer.h"
#include "halfstep/optim/optimizer.h"

namespace halfstep::detail {

struct Slot {
  /// The state tensor `name`, made or moved so that it fits the parameter as it is now.
  Tensor state_tensor(const std::string& name, const Shape& shape, DType dtype);
  void drop_gradient();

  Tensor parameter;
  double lr_factor;
  double weight_decay;
  StateDict state = {};
  /// The 16-bit copy that the next forward pass will use. It is written with each update, for all slots at once.
  Tensor copy = {};
  /// For a 16-bit parameter: its FP32 master, and the storage and version that were last rounded from that.
  Tensor master = {};
  std::pair<std::uint64_t, std::uint64_t> rounded = {};

  // Since the last step, with a curvature: the optimizer's own backward passes, and the sum of their estimates.
  std::int64_t own_passes = 0;
  Tensor curvature = {};
};

/// A step's record, which reaches the host when somebody first asks for it.
class StepStatus {
 public:
  explicit StepStatus(kernels::Reading reading) : reading_(std::move(reading)) {}
  const kernels::StepState& get();

 private:
  kernels::Reading reading_;
  std::optional<kernels::StepState> state_;
};

struct OptimizerCore {
  OptimizerCore(optim::OptimizerOptions options, const std::optional<amp::GradScaler>& given);
  OptimizerCore(const OptimizerCore&) = delete;
  OptimizerCore& operator=(const OptimizerCore&) = delete;
  ~OptimizerCore() { scaler.impl().detach(); }

  optim::World world() const { return reducer ? reducer->world() : optim::World(); }

  /// After an update's kernels: tells the tape and the cache of copies that the parameter has new values.
  static void note_written(const Slot& slot);

  /// Runs `update` with each 16-bit parameter's handle on its FP32 master, then rounds the masters into the parameters.
  static void on_master_weights(const std::vector<optim::Update>& updates, const std::function<void()>& update);
  /// Throws after an update that wrote `m = 0.9 * m + g`, which points a handle elsewhere and leaves the state alone.
  void require_state_written() const;

  void use_scaler(const amp::GradScaler& other);
  /// It returns whether there were any.
  bool drop_copies();
  /// `Optimizer::state_dict` and `load_state_dict` with no copy: the state's tensors are the optimizer's own.
  StateDict live_state() const;
  void adopt_state(const StateDict& state);
  /// Throws if the parameters' `squared_norms` are `saved` in another order.
  void require_saved_order(const std::vector<double>& saved) const;

  optim::OptimizerOptions options;
  std::vector<Slot> slots;
  optim::Schedule schedule;

  amp::GradScaler scaler;
  /// By the user. Otherwise it is the optimizer's own, or that of a MixedPrecision.
  bool was_given_scaler;
  bool always_scales;
  /// `amp::initialize` has set it up for 16 bits.
  bool expects_autocast = false;
  /// That of the latest backward pass, which may be another optimizer's.
  amp::GradScaler pass_scaler;

  DeviceStruct<kernels::StepState> step{kernels::StepState()};
  std::shared_ptr<StepStatus> latest = std::make_shared<StepStatus>(step.read_later());

  /// From `load_state_dict` to the next step, since the weights may be loaded in between.
  std::vector<double> saved_norms;

  /// Counts the times that its tensors were replaced, which ends any graph that uses them.
  std::int64_t generation = 0;

  /// The update obeys the step's status and clips on the device, so the host calls it without waiting.
  bool is_fused = false;
  bool is_lean = false;
  /// Whether the update writes 16-bit copies of the weights, which spares the next step its casts. The first backward
  /// pass in 16 bits decides.
  std::optional<bool> keeps_copies;
  /// Its update has called `lr_on_device`.
  bool reads_lr_on_device = false;
  /// If the options ask for one.
  std::unique_ptr<Curvature> curvature;
  /// Only with several ranks.
  std::unique_ptr<GradientReducer> reducer;
};

}  // namespace halfstep::detail
