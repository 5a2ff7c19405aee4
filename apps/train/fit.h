#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/apps/train/dataset.h"
#include "halfstep/apps/train/run/run_folder.h"
#include "halfstep/apps/train/score.h"
#include "halfstep/nn/module.h"
#include "halfstep/optim/optimizer.h"

namespace halfstep::train {

/// The mean loss of a batch, which is on the model's device.
using LossOf = std::function<Tensor(const Batch& batch)>;

/// Something that decides a run's weights, which all ranks and a resume must share.
struct Setting {
  /// For messages.
  std::string label;
  std::string value;
  /// It is stored, but a resume may give another.
  bool may_change = false;
};

/// By a key that is stored with the run, and so must never change.
using Settings = std::map<std::string, Setting>;

struct FitOptions {
  /// The run's folder. By default it is a new one under runs/.
  std::filesystem::path out = {};
  /// Goes on from the last save in `out`, or starts afresh if there is none.
  bool resume = false;
  std::optional<Dataset> valid = {};
  /// Examples in a micro-batch, over all ranks, and micro-batches in a step.
  std::int64_t batch = 32;
  std::int64_t accumulate = 1;
  std::int64_t epochs = 1;
  /// In place of `epochs`.
  std::optional<std::int64_t> steps = {};
  /// Of the data's order and random numbers. The model draws from the thread's generator, which is saved with the run.
  std::uint64_t seed = 0;
  /// By default BF16 if the device has it, and otherwise FP16.
  std::optional<DType> dtype = {};
  bool shuffle = true;

  /// Means over one batch of `valid`, beside its loss. It runs as the loss does there: in eval mode, under NoGrad.
  std::function<Measures(const Batch& batch)> measures = {};
  /// In place of those, for what needs the whole set, such as BLEU. Every rank calls it, and must get the same.
  std::function<Validation()> validate = {};
  /// In steps. By default it validates after each epoch, and saves as often. It does both at the end.
  std::optional<std::int64_t> eval_every = {};
  std::optional<std::int64_t> save_every = {};
  /// It also saves when this long has passed without.
  double save_minutes = 5;
  /// Stops after so many validations in a row that are not the best.
  std::optional<std::int64_t> patience = {};
  /// The best validation has the lowest loss, the most of the measure that is named here, or the least of "-name".
  std::string best_by = "loss";
  /// Also validates before the first step, to show what training has gained.
  bool validate_first = false;

  /// Prints progress to standard error.
  bool verbose = false;
  /// Ctrl-C, SIGTERM, SIGHUP and a closed pipe make it finish its step, save, and throw `Interrupted`.
  bool handle_signals = false;
  /// False keeps a GPU's steps out of CUDA graphs.
  bool capture = true;
  /// From `amp::initialize`, in place of `dtype`, for a policy or a scaler of your own.
  std::optional<amp::MixedPrecision> amp = {};
  /// Is given the trace of a whole batch, once the first step has been taken or has failed.
  std::function<void(const amp::Trace&)> on_trace = {};
  /// Is called on rank 0 before the first step, once any resume has been accepted.
  std::function<void()> on_start = {};

  /// For the folder, the report and the progress line: what the model and its examples are called.
  std::string name = "model";
  std::string unit = "examples";
  /// For the report: what would repeat the run, and some lines on its data.
  std::string command = {};
  std::string about_data = {};
  /// Beside those that `fit` knows: the data, the batches, the seed, the precision and the optimizer.
  Settings settings = {};
  /// A JSON object for config.json, and other files to write beside each copy of the weights, by their names.
  std::string config = "{}";
  std::map<std::string, std::string> files = {};
};

struct FitResult {
  std::filesystem::path out;
  /// Since the run began. Skipped steps count among the steps.
  std::int64_t steps;
  std::int64_t skipped_steps;
  /// The last step's.
  double loss;
  /// The last one.
  std::optional<Validation> validation;
  /// That of the best validation, whose weights are in best/, or 0.
  std::int64_t best_step;
  double best_loss;
  /// With what it has promoted, for inference.
  amp::MixedPrecision amp;
  /// With `validate_first`.
  std::optional<Validation> before;
};

/// How many steps `fit` will take, which a schedule may need to know.
std::int64_t count_steps(const Dataset& data, const FitOptions& options);

/// Trains on the model's device, and on all the ranks that a launcher started. It writes the weights, the state to
/// resume from, the metrics and a report. An exception from the data, the loss or a measure is passed on once the last
/// step has been saved. It also throws if every step was skipped. If memory runs out it recomputes activations, and
/// then splits the batches where that gives the same update. Of a model with LoRA it saves only the adapter.
FitResult fit(nn::Module& model, optim::Optimizer& optimizer, const LossOf& loss_of, const Dataset& data,
              const FitOptions& options = {});
/// The same in a folder that was claimed earlier, in place of `out` and `resume`.
FitResult fit(nn::Module& model, optim::Optimizer& optimizer, const LossOf& loss_of, const Dataset& data,
              const FitOptions& options, const RunFolder& folder);

}  // namespace halfstep::train
