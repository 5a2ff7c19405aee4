#include "halfstep/apps/training.h"

#include <cmath>

#include "halfstep/apps/checkpoint.h"
#include "halfstep/apps/feed.h"
#include "halfstep/apps/interrupt.h"
#include "halfstep/apps/precision.h"
#include "halfstep/apps/ranks.h"
#include "halfstep/apps/report.h"
#include "halfstep/apps/stopwatch.h"
#include "halfstep/apps/terminal.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

class Trainer {
 public:
  Trainer(Task& task, Device device, RunFolder& folder, const Flags& flags, const TrainingDefaults& defaults)
      : task_(task),
        device_(device),
        folder_(folder),
        flags_(flags),
        defaults_(defaults),
        batch_(flags.batch.value_or(defaults.batch)),
        feed_(task, {batch_, flags.accumulate, flags.no_shuffle ? std::nullopt : std::optional(flags.seed)}),
        steps_(flags.steps.value_or(flags.epochs ? *flags.epochs * feed_.epoch_steps()
                                                 : defaults.steps.value_or(defaults.epochs * feed_.epoch_steps()))),
        eval_every_(flags.eval_every.value_or(feed_.epoch_steps())),
        precision_(flags.precision, device, task.model(), task.promoted()),
        optimizer_(make_optimizer(flags.optimizer, defaults.optimizer, task.model(), precision_.amp().scaler())),
        graph_(
            *optimizer_, precision_.amp(),
            [&task](const std::vector<Tensor>& batch) { return task.loss({batch[0], batch[1]}); },
            graph_options(flags)),
        settings_(task.settings()),
        report_{defaults.model_name, flags.command,
                fmt::format("{} on {} in {}", flags.optimizer.name, where(), precision_.name()), steps_} {
    optimizer_->set_schedule(make_schedule(flags, steps_));
    settings_.update(training_settings(flags, defaults.optimizer, batch_, steps_));
    settings_["--precision"] = precision_.name();
  }

  Output run() {
    begin();
    try {
      while (!is_finished()) {
        check_interrupt_together();
        if (!is_validation_due()) take_step();
        if (since_report_.seconds() > 10) write_report("running");
        if (issued_ > progress_.step) continue;
        if (is_validation_due()) validate();
        const bool is_due = progress_.step % flags_.save_every.value_or(eval_every_) == 0;
        if (is_due || is_finished() || progress_.best_step == progress_.step) save();
      }
    } catch (const Interrupted&) {
      log_step(graph_.finish());
      save("stopped");
      world().gather("");  // The first rank to fail ends the others, so none may until rank 0 has saved.
      fail("stopped after step {} of {}, and saved. To go on, run the same command with --resume --out {}",
           progress_.step, steps_, folder_.path().string());
    } catch (const NotFinite& error) {
      if (progress_.step > 0) write_report(std::string("failed: ") + error.what());
      fail("step {}: {}", progress_.step + (is_validation_due() ? 0 : 1), error.what());
    }
    show_samples("After training", progress_.validation.details.value("samples", Json::array()));
    return result();
  }

 private:
  bool ran_out_of_patience() const { return flags_.patience && progress_.stale >= *flags_.patience; }
  bool is_validation_due() const {
    return progress_.validated_step < progress_.step && (progress_.step % eval_every_ == 0 || progress_.step >= steps_);
  }
  bool is_finished() const {
    return (progress_.step >= steps_ || ran_out_of_patience()) && progress_.validated_step == progress_.step;
  }
  /// Whether the run may validate or save after this many steps.
  bool is_a_stop(std::int64_t steps) const {
    return steps >= steps_ || steps % eval_every_ == 0 || steps % flags_.save_every.value_or(eval_every_) == 0;
  }
  bool uses_graph() const { return flags_.accumulate == 1 && world().size() == 1; }
  double seconds_per_step() const { return busy_seconds_ / static_cast<double>(issued_ - first_step_); }
  std::string where() const {
    if (world().size() == 1) return to_string(device_);
    return fmt::format("{} {}", world().size(), device_.is_cpu() ? "CPU ranks" : "GPUs");
  }
  Checkpointed objects() { return {task_.model(), *optimizer_, precision_.amp()}; }

  void begin() {
    catch_interrupts();
    if (folder_.has_checkpoint()) {
      progress_ = load_checkpoint(folder_.path() / RunFolder::state_name, objects(), settings_);
    }
    issued_ = first_step_ = progress_.step;
    meet_other_ranks();
    if (is_first_rank()) open_run();
    detail::share_promotions(world(), precision_.amp().impl());  // The samples may have made some.
  }

  void open_run() {
    folder_.rewind(progress_.metrics_bytes, [&](const Json& record) { report_.add(record); });
    say(fmt::format("Training {} on {} in {}.\n{} steps of {} over {} {}, into {}", defaults_.model_name, where(),
                    precision_.description(), steps_, flags_.optimizer.name, task_.training_examples(), defaults_.unit,
                    folder_.path().string()));
    if (folder_.has_checkpoint()) {
      say(is_finished() ? "The run has already finished." : fmt::format("Resuming after step {}.", progress_.step));
      export_weights();  // The run may have been killed between its checkpoint and these.
      empty_cache();
    } else {
      show_samples("Before training", task_.samples(precision_.amp()));
    }
    if (device_.is_cuda() && !uses_graph() && !flags_.no_graph) {
      graph_options(flags_).on_eager(world().size() > 1 ? "there are several ranks"
                                                        : "they have several batches (--accumulate)");
    }
  }

  /// Besides what decides the weights, they must share what decides when they talk.
  void meet_other_ranks() {
    Json work = settings_;
    work.update({{"the step to go on from (every rank must be able to read --out)", progress_.step},
                 {"the number of steps (--steps, --epochs)", steps_},
                 {"--eval-every", eval_every_},
                 {"--patience", if_given(flags_.patience)},
                 {"--on-overflow", flags_.precision.on_overflow},
                 {"--beams", flags_.beams}});
    require_same_work(task_.model(), work);
    optimizer_->distribute(world());
  }

  /// On a GPU the step is still running when this returns, and is logged while the next one runs.
  void take_step() {
    const Stopwatch watch;
    const std::int64_t step = issued_++;
    try {
      if (!uses_graph()) {
        const auto loss_of = [&](std::size_t i) {
          return task_.loss(feed_.batch(step, static_cast<std::int64_t>(i)).on(device_));
        };
        log_step(optimizer_->step(precision_.amp(), feed_.weights(step), loss_of));
      } else {
        const Batch batch = feed_.batch(step, 0);
        log_step(graph_.step({batch.inputs, batch.targets}));
        if (device_.is_cpu() || step == first_step_ || is_a_stop(issued_)) log_step(graph_.finish());
      }
    } catch (const NotFinite&) {
      show_trace_once(progress_.step);
      throw;
    }
    busy_seconds_ += watch.seconds();
    seen_ += static_cast<double>(feed_.examples(step).size());
    if (!latest_record_.is_null()) show_step(latest_record_);
    show_trace_once(step);
  }

  void log_step(const std::optional<optim::StepResult>& result) {
    if (!result) return;
    progress_.skipped += result->applied() ? 0 : 1;
    latest_record_ = {{"step", ++progress_.step},
                      {"loss", result->loss()},
                      {"lr", result->lr()},
                      {"grad_norm", result->grad_norm()},
                      {"loss_scale", result->loss_scale()},
                      {"applied", result->applied()}};
    if (flags_.optimizer.name == "adahessian") {
      latest_record_.update({{"hessian_trace", result->hessian_trace()}, {"probe_scale", result->probe_scale()}});
    }
    log(latest_record_);
  }

  /// It follows a step, so that it shows what the step promoted or, if that failed, where.
  void show_trace_once(std::int64_t step) {
    if (!flags_.precision.trace || !trace_.is_null() || !is_first_rank()) return;
    trace_ = show_trace(trace_of(step, per_rank(batch_)));
  }

  /// Of a step's first examples, with the weight that they have in it.
  amp::Trace trace_of(std::int64_t step, std::int64_t most_examples) {
    const Examples all = feed_.examples(step);
    const Examples some = all.first(std::min(std::ssize(all), most_examples));
    const double weight = static_cast<double>(task_.count_terms(some)) / static_cast<double>(task_.count_terms(all));
    const Batch batch = task_.load(some, step / feed_.epoch_steps()).on(device_);
    feed_.wait();
    amp::Trace trace = precision_.amp().trace(
        [&] { return weight == 1 ? task_.loss(batch) : weight * cast(task_.loss(batch), float32); });
    empty_cache(device_);  // No step needs the sizes of its FP32 pass.
    return trace;
  }

  void validate() {
    const NoGrad no_grad;
    task_.model().eval();
    std::vector<Tensor> statistics;  // Rank 0's are the ones that are saved, so they are the ones to score.
    for (const auto& [name, buffer] : task_.model().named_buffers()) statistics.push_back(buffer);
    world().broadcast(statistics);
    progress_.validation = task_.validate(precision_.amp());
    detail::share_promotions(world(), precision_.amp().impl());
    task_.model().train();
    progress_.validated_step = progress_.step;
    const Json& score = progress_.validation.score;
    log({{"step", progress_.step}, {"validation", score}});
    say(fmt::format("step {}/{}  validation {}", progress_.step, steps_, describe_score(score)));

    const double loss = score["loss"];
    ++progress_.stale;
    if (!std::isfinite(loss) || (progress_.best_step > 0 && loss >= progress_.best_loss)) return;
    progress_.best_step = progress_.step;
    progress_.best_loss = loss;
    progress_.stale = 0;
  }

  void log(const Json& record) {
    if (!is_first_rank()) return;
    folder_.log(record);
    report_.add(record);
  }

  // The report comes first, since nothing rewrites a finished run's, and the weights last, since a resume rewrites
  // them.
  void save(const std::string& status = "running") {
    if (!is_first_rank()) return;
    task_.model().train();
    write_report(is_finished() ? "finished" : status);
    progress_.metrics_bytes = folder_.metrics_bytes();
    save_checkpoint(folder_.path() / RunFolder::state_name, objects(), settings_, progress_);
    export_weights();
    empty_cache();
  }

  void export_weights() {
    Json config = task_.config();
    config.update({{"promoted", precision_.kept()}, {RunFolder::version_key, RunFolder::format_version}});
    const StateDict weights = task_.model().state_dict();
    const auto export_to = [&](const std::filesystem::path& folder) {
      detail::make_folder(folder);
      task_.save_beside_weights(folder);
      detail::write_file(folder / RunFolder::config_name, dump(config, 2) + '\n');
      halfstep::save(folder / RunFolder::weights_name, weights);
    };
    if (progress_.step > 0 && progress_.best_step == progress_.step) export_to(folder_.path() / "best");
    export_to(folder_.path());
  }

  // A few examples show the dtypes and magnitudes. They are traced again only when that costs under 1% of the time.
  void write_report(const std::string& status) {
    constexpr std::int64_t examples_traced = 4;
    if (!is_first_rank()) return;
    const bool may_trace =
        progress_.step > 0 && issued_ == progress_.step && (status == "running" || status == "finished");
    if (may_trace && (since_trace_.seconds() > 200 * trace_seconds_ || report_.promoted != precision_.kept())) {
      since_trace_ = {};
      report_.trace = trace_of(progress_.step - 1, examples_traced);
      trace_seconds_ = since_trace_.seconds();
    }
    report_.status = status;
    report_.promoted = precision_.kept();
    report_.details = progress_.validation.details;
    detail::write_file(folder_.path() / RunFolder::report_name, report_.html());
    since_report_ = {};
  }

  void show_step(const Json& record) const {
    const double left = seconds_per_step() * static_cast<double>(steps_ - progress_.step);
    show_progress(fmt::format(
        "step {}/{}  loss {:.3f}  scale {:g}  skipped {}  {:.0f} {}/s  {} left{}", progress_.step, steps_,
        record["loss"].get<double>(), record["loss_scale"].get<double>(), progress_.skipped, seen_ / busy_seconds_,
        defaults_.unit, clock_time(left),
        record.contains("hessian_trace") ? fmt::format("  trace {:.3g}", record["hessian_trace"].get<double>()) : ""));
  }

  static void show_samples(const char* heading, const Json& samples) {
    if (!samples.empty()) say(fmt::format("{}:", heading));
    for (const Json& sample : samples) {
      const auto text = [&](const char* key) { return printable(sample[key]); };
      say(fmt::format("  {:.200}\n    gives  {:.200}\n    wanted {:.200}", text("source"), text("output"),
                      text("target")));
    }
  }

  Output result() const {
    Output output{progress_.validation.score, describe_score(progress_.validation.score)};
    if (progress_.step < steps_) {
      output.text += fmt::format("\nStopped early: no better in {} validations.", progress_.stale);
    }
    output.text +=
        fmt::format("\n{} steps ({} skipped) in {}. The model is in {}, with report.html", progress_.step,
                    progress_.skipped, clock_time(since_start_.seconds()), printable(folder_.path().string()));
    if (progress_.best_step != progress_.step) {
      output.text +=
          fmt::format(". That of step {}, with loss {:.4f}, is in best/", progress_.best_step, progress_.best_loss);
    }
    output.json.update({{"steps", progress_.step},
                        {"skipped_steps", progress_.skipped},
                        {"loss_scale", precision_.amp().scaler().loss_scale()},
                        {"promoted", precision_.promoted_modules()},
                        {"best_step", progress_.best_step},
                        {"best_loss", progress_.best_loss},
                        {"precision", precision_.name()},
                        {"out", folder_.path().string()}});
    if (!trace_.is_null()) output.json["trace"] = trace_;
    if (issued_ > first_step_) {
      say(fmt::format("A step took {:.0f} ms, and waited for data {:.1f}% of that time.", 1000 * seconds_per_step(),
                      100 * feed_.seconds_waited() / busy_seconds_));
    }
    return output;
  }

  Task& task_;
  Device device_;
  RunFolder& folder_;
  const Flags& flags_;
  const TrainingDefaults& defaults_;
  std::int64_t batch_;
  Feed feed_;
  std::int64_t steps_;
  std::int64_t eval_every_;
  Precision precision_;
  std::unique_ptr<optim::Optimizer> optimizer_;
  optim::StepGraph graph_;
  Json settings_;
  Progress progress_;

  // Of this process alone.
  std::int64_t first_step_ = 0;
  /// Those in `progress_`, and perhaps one that is running.
  std::int64_t issued_ = 0;
  Json latest_record_;
  Report report_;
  Json trace_;
  Stopwatch since_start_;
  Stopwatch since_report_;
  Stopwatch since_trace_;
  double trace_seconds_ = 0;
  double busy_seconds_ = 0;
  double seen_ = 0;
};

}  // namespace

Output train(Task& task, Device device, RunFolder& folder, const Flags& flags, const TrainingDefaults& defaults) {
  try {
    for (const std::string& glob : flags.freeze) task.model().freeze(glob);
  } catch (const Error& error) {
    throw UsageError(std::string("--") + error.what());
  }
  return Trainer(task, device, folder, flags, defaults).run();
}

std::string describe_score(const Json& score) {
  std::string text;
  for (const auto& [name, value] : score.items()) {
    if (name != "examples" && value.is_number()) text += fmt::format("{} {:.4f}  ", name, value.get<double>());
  }
  return text + fmt::format("on {} examples", score["examples"].get<std::int64_t>());
}

}  // namespace halfstep::app
