#include "halfstep/apps/train/fit.h"

#include <fmt/ranges.h>

#include <cmath>

#include "halfstep/apps/train/batch_splitting.h"
#include "halfstep/apps/train/data_loader.h"
#include "halfstep/apps/train/interrupt.h"
#include "halfstep/apps/train/run/run_writer.h"
#include "halfstep/apps/train/terminal.h"
#include "halfstep/apps/train/validation.h"
#include "halfstep/halfstep.h"
#include "halfstep/optim/distributed/process_group.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep::train {
namespace {

std::string short_name(DType dtype) { return dtype == float32 ? "fp32" : (dtype == float16 ? "fp16" : "bf16"); }

void check_dataset(const char* name, const Dataset& data) {
  require(data.size > 0, "fit: the {} dataset is empty", name);
  require(data.load != nullptr, "fit: the {} dataset has no .load", name);
}

amp::MixedPrecision precision_for(nn::Module& model, const FitOptions& options, Device device) {
  require(!options.amp || !options.dtype, "fit: give .dtype or .amp, and not both");
  if (options.amp) return *options.amp;
  return amp::initialize(model, {}, {options.dtype.value_or(device.is_native(bfloat16) ? bfloat16 : float16)});
}

Settings settings_of(const Dataset& data, const FitOptions& options, const optim::OptimizerOptions& optimizer,
                     DType dtype) {
  const auto contents = [](const Dataset& set) { return fmt::format("{} examples ({})", set.size, set.fingerprint); };
  Settings all = options.settings;
  all.insert({{"data", {"the training data", contents(data)}},
              {"valid", {"the validation data", options.valid ? contents(*options.valid) : ""}},
              {"batch", {".batch", dump(options.batch)}},
              {"accumulate", {".accumulate", dump(options.accumulate)}},
              {"seed", {".seed", dump(options.seed)}},
              {"best", {".best_by", options.best_by == "loss" ? "" : options.best_by}},
              {"no_shuffle", {"keeping the data's order", dump(!options.shuffle)}},
              {"precision", {"the precision", short_name(dtype)}},
              {"optimizer", {"the optimizer", optimizer.name}},
              {"lr", {"its learning rate", dump(optimizer.lr)}},
              {"weight_decay", {"its weight decay", dump(optimizer.weight_decay)}},
              {"clip", {"its max_grad_norm", dump(optimizer.max_grad_norm)}}});
  return all;
}

double merit_of(const Validation& validation, const std::string& best_by) {
  if (best_by == "loss") return -validation.loss;
  const bool wants_least = best_by.starts_with('-');
  const auto found = validation.measures.find(best_by.substr(wants_least ? 1 : 0));
  require(found != validation.measures.end(), "fit: .best_by is '{}', which the validation does not have: {}", best_by,
          to_string(validation));
  return wants_least ? -found->second : found->second;
}

class Trainer {
 public:
  Trainer(nn::Module& model, optim::Optimizer& optimizer, const LossOf& loss_of, const Dataset& data,
          const FitOptions& options, const RunFolder& folder)
      : loss_of_(loss_of),
        options_(options),
        folder_(folder),
        device_(optimizer.core().slots[0].parameter.device()),
        steps_(count_steps(data, options)),
        loader_(data, {options.batch, options.accumulate, options.shuffle, options.seed}, steps_),
        eval_every_(options.eval_every.value_or(loader_.epoch_steps())),
        save_every_(options.save_every.value_or(eval_every_)),
        amp_(precision_for(model, options, device_)),
        run_{model, optimizer, amp_, settings_of(data, options, optimizer.core().options, amp_.dtype())},
        graph_(optimizer, amp_, loss_of, {options.capture, [this](const std::string& reason) {
                                            tell("Steps run eagerly, and not as a CUDA graph: " + reason + ".");
                                          }}) {
    if (options.handle_signals) signals_.emplace();
    if (!model.is_training()) model.train();
    if (folder.has_state()) progress_ = run_.load(folder.path() / state_name);
    launched_ = saved_step_ = first_step_ = progress_.step;
    meet_other_ranks();

    std::string where = to_string(device_);
    if (world_.size() > 1) where = fmt::format("{} {}", world_.size(), device_.is_cpu() ? "CPU ranks" : "GPUs");
    const std::string how = fmt::format("on {} in {}", where, short_name(amp_.dtype()));
    const std::string& method = optimizer.core().options.name;
    if (world_.rank() == 0) {
      writer_.emplace(
          folder, run_, options, progress_,
          Report{options.name, options.command, method, where, short_name(amp_.dtype()), steps_, options.about_data},
          device_);
      if (options.on_start) options.on_start();
    }
    tell(fmt::format("Training {} {}: {} step{} of {} over {} {}, into {}", options.name, how, steps_,
                     steps_ == 1 ? "" : "s", method, data.size, options.unit, folder.path().string()));
    if (is_finished()) {
      tell(progress_.step < steps_ ? "The run has already run out of patience." : "The run has already finished.");
    }
    if (!is_finished() && progress_.step > 0) tell(fmt::format("Resuming after step {}.", progress_.step));
  }

  FitResult run() {
    try {
      if (options_.validate_first && validates() && progress_.step == 0) {
        progress_.before = run_validation(run_.model, amp_, loss_of_, options_, device_);
        tell("before training  validation " + to_string(*progress_.before));
      }
      while (!is_finished()) {
        if (signals_) detail::SignalGuard::check_together();
        const bool is_overdue = world_.sum(writer_ && since_save_.seconds() > 60 * options_.save_minutes ? 1 : 0) > 0;
        if (!is_validation_due()) take_step(is_overdue);
        if (writer_ && writer_->is_report_stale()) write_report("running");
        if (launched_ > progress_.step) continue;
        if (is_validation_due()) {
          // The system may kill a validation that takes too much memory. This save costs at most 5% of the time.
          if (progress_.step > saved_step_ && since_save_.seconds() > 20 * save_seconds_) save("running");
          validate();
        }
        if (is_finished() || is_overdue || progress_.step % save_every_ == 0 || progress_.best_step == progress_.step) {
          save(is_finished() ? "finished" : "running");
        }
      }
      require(progress_.skipped < progress_.step,
              "every step was skipped, since its gradients were not finite, so nothing was learnt. Use a smaller "
              "loss scale or BF16, or more steps if the scale is still falling.");
    } catch (const Interrupted&) {
      log_step(graph_.finish());
      try {
        save("stopped");
      } catch (const Error& error) {
        save_after(error.what(), false);
        throw;
      }
      world_.gather("");  // The first rank to fail ends the others, so none may until rank 0 has saved.
      throw Interrupted(fmt::format("stopped after step {} of {}, and saved", progress_.step, steps_));
    } catch (const NotFinite& error) {
      save_after(error.what(), /*are_weights_sound=*/dynamic_cast<const detail::SpoiledWeights*>(&error) == nullptr);
      throw NotFinite(fmt::format("step {}: {}", progress_.step + (is_validation_due() ? 0 : 1), error.what()));
    } catch (const std::exception& error) {
      save_after(error.what(), true);
      throw;
    } catch (...) {
      save_after("an exception", true);
      throw;
    }
    if (launched_ > first_step_) {
      tell(fmt::format("A step took {:.0f} ms, and waited for data {:.1f}% of that time.", 1000 * seconds_per_step(),
                       100 * loader_.seconds_waited() / busy_seconds_));
    }
    return {folder_.path(),
            progress_.step,
            progress_.skipped,
            world_.sum(writer_ ? writer_->last_loss() : 0),
            validates() ? std::optional(progress_.validation) : std::nullopt,
            progress_.best_step,
            progress_.best_loss,
            amp_,
            progress_.before};
  }

 private:
  bool validates() const { return options_.valid || options_.validate; }
  bool is_validation_due() const {
    return validates() && progress_.validated_step < progress_.step &&
           (progress_.step % eval_every_ == 0 || progress_.step >= steps_);
  }
  bool is_finished() const {
    const bool is_impatient = options_.patience && progress_.stale >= *options_.patience;
    return (progress_.step >= steps_ || is_impatient) && !is_validation_due();
  }
  double seconds_per_step() const { return busy_seconds_ / static_cast<double>(launched_ - first_step_); }
  void tell(const std::string& message) const {
    if (options_.verbose) say(message);
  }

  /// Besides what decides the weights, they must share what decides when they talk.
  void meet_other_ranks() {
    std::map<std::string, std::string> work = {
        {"the step to go on from (every rank must be able to read the run's folder)", dump(progress_.step)},
        {"the number of steps", dump(steps_)},
        {"the steps between validations", dump(validates() ? eval_every_ : 0)},
        {"the patience", dump(options_.patience.value_or(0))}};
    for (const auto& [key, setting] : run_.settings) {
      if (key != "weights") work[setting.label] = setting.value;  // Each machine may keep files in another place.
    }
    world_.require_alike(work);
    run_.optimizer.distribute(world_);
    detail::share_promotions(world_, amp_.impl());
  }

  std::int64_t batch_that_fits() const { return progress_.split_batch.value_or(options_.batch); }

  void launch(bool must_finish) {
    const std::int64_t step = launched_++;
    const bool is_a_stop = launched_ >= steps_ || launched_ % eval_every_ == 0 || launched_ % save_every_ == 0;
    const MicroBatches batches = micro_batches(loader_, step, batch_that_fits());
    log_step(graph_.step(batches.weights, batches.batch_of));
    if (device_.is_cpu() || step == first_step_ || is_a_stop || must_finish) log_step(graph_.finish());
  }

  /// For a step that is too large even with recomputation. It throws if that cannot help.
  void split_batches(const OutOfMemory& error) {
    const auto give_up = [&](const std::string& reason) {
      const std::string_view message = error.what();
      throw OutOfMemory(fmt::format("{} The batch is not split, since {}. Try {}.",
                                    message.substr(0, message.find(" Try ")), reason,
                                    fmt::join(cures_left(), ", or ")));
    };
    if (world_.size() > 1) give_up("ranks cannot take a step again");
    const std::int64_t tried = std::min(batch_that_fits(), std::ssize(loader_.own_batches(launched_)[0]));
    if (tried == 1) give_up("even one example does not fit");
    if (!progress_.split_batch) {
      if (const auto reason = why_not_to_split(run_.model, loss_of_, loader_, launched_, device_)) give_up(*reason);
    }
    progress_.split_batch = (tried + 1) / 2;
  }

  std::vector<std::string> cures_left() const {
    std::vector<std::string> cures;
    if (batch_that_fits() > 1) cures.emplace_back("a smaller batch");
    if (!is_16_bit(amp_.dtype())) cures.emplace_back("16 bits");
    if (!amp_.is_recomputing() && world_.size() > 1) cures.emplace_back("recomputation");
    if (!nn::has_lora(run_.model)) {
      if (!run_.optimizer.core().is_lean) cures.emplace_back("a lean optimizer");
      cures.emplace_back("LoRA");
    }
    cures.emplace_back("more memory");
    return cures;
  }

  std::string memory_measures() const {
    if (!amp_.is_recomputing()) return "";
    return "Memory ran out, so activations are recomputed" +
           (progress_.split_batch ? fmt::format(", and a batch is taken {} at a time.", *progress_.split_batch) : ".");
  }

  void tell_of_memory() {
    if (memory_measures() != std::exchange(told_of_memory_, memory_measures())) tell(told_of_memory_);
  }

  /// On a GPU the step is still running when this returns, and is logged while the next one runs.
  void take_step(bool must_finish) {
    const Stopwatch watch;
    for (bool fits = false; !fits;) {
      try {
        launch(must_finish);
        fits = true;
      } catch (const OutOfMemory& error) {
        log_step(graph_.finish());
        launched_ = progress_.step;
        split_batches(error);
      } catch (const NotFinite&) {
        trace_once(progress_.step);
        throw;
      }
    }
    const std::int64_t step = launched_ - 1;
    tell_of_memory();
    busy_seconds_ += watch.seconds();
    examples_seen_ += static_cast<double>(loader_.examples(step).size());
    if (options_.verbose && latest_) show_step(*latest_);
    trace_once(step);
  }

  void log(Json record) {
    record["epoch"] = (progress_.step - 1) / loader_.epoch_steps() + 1;
    if (writer_) writer_->log(std::move(record));
  }

  void log_step(const std::optional<optim::StepResult>& result) {
    if (!result) return;
    latest_ = result;
    if (!result->applied() && ++progress_.skipped == 1) {
      tell(fmt::format("Step {} was skipped, and changed nothing, since its gradients were not finite.{}",
                       progress_.step + 1,
                       result->loss_scale() > 1 ? " A dynamic loss scale finds its level by a few such skips." : ""));
    }
    Json record = {{"step", ++progress_.step},
                   {"loss", result->loss()},
                   {"lr", result->lr()},
                   {"grad_norm", result->grad_norm()},
                   {"loss_scale", result->loss_scale()},
                   {"applied", result->applied()}};
    if (dynamic_cast<const optim::AdaHessian*>(&run_.optimizer) != nullptr) {
      record["hessian_trace"] = result->hessian_trace();
    }
    if (result->probe_scale() > 0) record["probe_scale"] = result->probe_scale();
    log(std::move(record));
  }

  void show_step(const optim::StepResult& result) const {
    show_progress(
        fmt::format("step {}/{}  loss {:.3f}  scale {:g}  skipped {}  {:.0f} {}/s  {} left{}", progress_.step, steps_,
                    result.loss(), result.loss_scale(), progress_.skipped, examples_seen_ / busy_seconds_,
                    options_.unit, clock_time(seconds_per_step() * static_cast<double>(steps_ - progress_.step)),
                    result.hessian_trace() != 0 ? fmt::format("  trace {:.3g}", result.hessian_trace()) : ""));
  }

  void validate() {
    loader_.wait();
    progress_.validation = run_validation(run_.model, amp_, loss_of_, options_, device_);
    empty_cache(device_);
    progress_.validated_step = progress_.step;
    log({{"step", progress_.step}, {"validation", score_of(progress_.validation)}});
    tell(fmt::format("step {}/{}  validation {}", progress_.step, steps_, to_string(progress_.validation)));

    const double loss = progress_.validation.loss;
    const double merit = merit_of(progress_.validation, options_.best_by);
    ++progress_.stale;
    if (!std::isfinite(loss) || !std::isfinite(merit) || (progress_.best_step > 0 && merit <= progress_.best_merit)) {
      return;
    }
    progress_.best_merit = merit;
    progress_.best_step = progress_.step;
    progress_.best_loss = loss;
    progress_.stale = 0;
  }

  /// Of a step's first examples, with the weight that they have in it.
  amp::Trace trace_of(std::int64_t step, std::int64_t most_examples) {
    const Examples all = loader_.examples(step);
    const Examples some(all.begin(), all.begin() + std::min(std::ssize(all), most_examples));
    const double weight = loader_.count_terms(some) / std::max(loader_.count_terms(all), 1.0);
    Batch batch = loader_.load_now(some, step);
    for (Tensor& tensor : batch) tensor = to(tensor, device_);
    empty_cache(device_);
    amp::Trace trace =
        amp_.trace([&] { return weight == 1 ? loss_of_(batch) : weight * cast(loss_of_(batch), float32); });
    empty_cache(device_);  // No step needs the sizes of its FP32 pass.
    return trace;
  }

  /// It follows a step, so that it shows what the step promoted or, if that failed, where.
  void trace_once(std::int64_t step) {
    if (!options_.on_trace || !writer_ || std::exchange(has_traced_, true)) return;
    options_.on_trace(trace_of(step, (batch_that_fits() + world_.size() - 1) / world_.size()));
  }

  void write_report(const std::string& status) {
    const bool is_well = status == "running" || status == "finished";
    if (is_well && progress_.step > 0 && launched_ == progress_.step && writer_->wants_trace()) {
      writer_->set_trace([&] {
        try {
          // A few examples show the dtypes and magnitudes, and take less memory in FP32 than the step did.
          return trace_of(progress_.step - 1, std::clamp<std::int64_t>(batch_that_fits() / 4, 1, 4));
        } catch (const Error&) {
          return amp::Trace();  // A loss may take only whole batches. The report then has no table.
        }
      });
    }
    writer_->set_memory_measures(memory_measures());
    writer_->write_report(status, progress_);
  }

  // The report comes first, since nothing rewrites a finished run's.
  void save(const std::string& status) {
    if (!writer_) return;
    write_report(status);
    const Stopwatch watch;
    writer_->save(progress_);
    save_seconds_ = watch.seconds();
    since_save_ = {};
    saved_step_ = progress_.step;
  }

  void save_after(const std::string& error, bool are_weights_sound) noexcept {
    try {
      log_step(graph_.finish());
      if (!writer_ || progress_.step == 0) return;
      writer_->write_last_report("failed: " + error, progress_);
      if (are_weights_sound && progress_.step > saved_step_) writer_->save(progress_);
    } catch (...) {  // NOLINT(bugprone-empty-catch): the first error is the one to pass on.
    }
  }

  const LossOf& loss_of_;
  const FitOptions& options_;
  const RunFolder& folder_;
  std::optional<detail::SignalGuard> signals_;
  optim::World world_ = optim::World::join();
  Device device_;
  std::int64_t steps_;
  DataLoader loader_;
  std::int64_t eval_every_;
  std::int64_t save_every_;
  amp::MixedPrecision amp_;
  SavedRun run_;
  optim::StepGraph graph_;
  Progress progress_;
  std::optional<RunWriter> writer_;

  // Of this process alone.
  std::int64_t first_step_ = 0;
  std::int64_t saved_step_ = 0;
  Stopwatch since_save_;
  double save_seconds_ = 0;
  /// Those in `progress_`, and perhaps one that is running.
  std::int64_t launched_ = 0;
  std::optional<optim::StepResult> latest_;
  bool has_traced_ = false;
  std::string told_of_memory_;
  double busy_seconds_ = 0;
  double examples_seen_ = 0;
};

}  // namespace

std::int64_t count_steps(const Dataset& data, const FitOptions& options) {
  check_dataset("training", data);
  if (options.valid) check_dataset("validation", *options.valid);
  require(!options.measures || options.valid, "fit: .measures needs a dataset in .valid");
  require(!options.patience || options.valid || options.validate, "fit: .patience needs .valid or .validate");
  for (const auto& [name, count] :
       std::initializer_list<std::pair<const char*, std::optional<std::int64_t>>>{{"batch", options.batch},
                                                                                  {"accumulate", options.accumulate},
                                                                                  {"epochs", options.epochs},
                                                                                  {"steps", options.steps},
                                                                                  {"eval_every", options.eval_every},
                                                                                  {"save_every", options.save_every},
                                                                                  {"patience", options.patience}}) {
    require_positive("fit", name, static_cast<double>(count.value_or(1)));
  }
  require_positive("fit", "save_minutes", options.save_minutes);
  const std::int64_t window = options.batch * options.accumulate;
  return options.steps.value_or(options.epochs * ((data.size + window - 1) / window));
}

FitResult fit(nn::Module& model, optim::Optimizer& optimizer, const LossOf& loss_of, const Dataset& data,
              const FitOptions& options) {
  return fit(model, optimizer, loss_of, data, options, RunFolder(options.out, options.resume, options.name));
}

FitResult fit(nn::Module& model, optim::Optimizer& optimizer, const LossOf& loss_of, const Dataset& data,
              const FitOptions& options, const RunFolder& folder) {
  return Trainer(model, optimizer, loss_of, data, options, folder).run();
}

}  // namespace halfstep::train
