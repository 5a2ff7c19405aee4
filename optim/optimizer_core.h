// What an Optimizer holds.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/amp/scaler.h"
#include "halfstep/optim/averager.h"
#include "halfstep/optim/curvature.h"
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

  // Since the last step, for AdaHessian: the backward passes that it made itself, and the sum of z * Hz.
  std::int64_t own_passes = 0;
  Tensor curvature = {};
};

/// A step's record, which reaches the host when somebody first asks for it.
class Verdict {
 public:
  explicit Verdict(kernels::Reading reading) : reading_(std::move(reading)) {}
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

  optim::World world() const { return averager ? averager->world() : optim::World(); }

  /// After an update's kernels: tells the tape and the cache of copies that the parameter has new values.
  static void note_written(const Slot& slot);

  void use_scaler(const amp::GradScaler& other);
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
  std::shared_ptr<Verdict> latest = std::make_shared<Verdict>(step.read_later());

  /// From `load_state_dict` to the next step, since the weights may be loaded in between.
  std::vector<double> saved_norms;

  /// Counts the times that its tensors were replaced, which ends any graph that uses them.
  std::int64_t generation = 0;

  /// The update obeys the verdict and clips on the device, so the host calls it without waiting.
  bool is_fused = false;
  /// Only AdaHessian has one.
  std::unique_ptr<Curvature> curvature;
  /// Only with several ranks.
  std::unique_ptr<Averager> averager;
};

}  // namespace halfstep::detail
