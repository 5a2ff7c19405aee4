#include "halfstep/apps/training.h"

#include <chrono>

#include "halfstep/apps/run_folder.h"
#include "halfstep/apps/terminal.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

using Clock = std::chrono::steady_clock;

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

class Trainer {
 public:
  Trainer(Task& task, Device device, const Flags& flags, const TrainingDefaults& defaults)
      : task_(task),
        flags_(flags),
        unit_(defaults.unit),
        batch_(flags.batch.value_or(defaults.batch)),
        window_(batch_ * flags.accumulate),
        epoch_steps_((task.training_examples() + window_ - 1) / window_),
        steps_(flags.steps.value_or(flags.epochs ? *flags.epochs * epoch_steps_ : defaults.steps.value_or(defaults.epochs * epoch_steps_))),
        precision_(flags.precision, device, task.model()),
        optimizer_(make_optimizer(flags.optimizer, defaults.optimizer, task.model(), precision_.scaler())),
        folder_(flags.out, defaults.model_name) {
    optimizer_->set_schedule(make_schedule(flags, steps_));
    say(fmt::format("Training {} on {} in {}.\n{} steps of {} over {} {}, into {}", defaults.model_name, device,
                    precision_.description(), steps_, flags.optimizer.name, task.training_examples(), unit_,
                    folder_.path().string()));
  }

  Output run() {
    const std::int64_t eval_every = flags_.eval_every.value_or(epoch_steps_);
    Json score;
    show_samples("Before training");
    task_.save_beside_weights(folder_.path());
    for (std::int64_t step = 1; step <= steps_; ++step) {
      take_step(step, examples_of(step - 1));
      const auto is_due = [&](std::int64_t period) { return step % period == 0 || step == steps_; };
      if (is_due(flags_.save_every.value_or(eval_every))) folder_.save(task_.model(), task_.config());
      if (is_due(eval_every)) score = validate(step);
    }
    show_samples("After training");
    const std::string text =
        fmt::format("{}\n{} steps ({} skipped) in {}. The model is in {}", describe_score(score), steps_, skipped_,
                    clock_time(seconds_since(start_)), printable(folder_.path().string()));
    score.update({{"steps", steps_},
                  {"skipped_steps", skipped_},
                  {"loss_scale", precision_.scaler().loss_scale()},
                  {"promoted", Json::array()},
                  {"precision", precision_.name()},
                  {"out", folder_.path().string()}});
    return {score, text};
  }

 private:
  /// Those of the step that follows `done` others.
  Examples examples_of(std::int64_t done) {
    if (done % epoch_steps_ == 0) {
      const std::int64_t count = task_.training_examples();
      order_ = flags_.no_shuffle ? plain_order(count)
                                 : epoch_order(count, flags_.seed, done / epoch_steps_, window_,
                                               [&](std::int64_t example) { return task_.length_of(example); });
    }
    const std::int64_t first = done % epoch_steps_ * window_;
    return Examples(order_).subspan(first, std::min(window_, std::ssize(order_) - first));
  }

  void take_step(std::int64_t step, Examples examples) {
    const Clock::time_point begun = Clock::now();
    const double lr = optimizer_->lr();
    const auto terms = static_cast<double>(task_.count_terms(examples));
    Tensor mean_loss;
    for_each_batch(examples, batch_, [&](Examples batch) {
      const amp::Autocast autocast = precision_.autocast();
      const double weight = static_cast<double>(task_.count_terms(batch)) / terms;
      const Tensor loss = task_.loss(batch);
      optimizer_->backward(loss, {.weight = weight, .last = batch.end() == examples.end()});
      mean_loss = mean_loss.defined() ? mean_loss + weight * detach(loss) : weight * detach(loss);
    });
    const optim::StepResult result = optimizer_->step();

    skipped_ += result.applied() ? 0 : 1;
    Json record = {{"step", step},
                   {"loss", mean_loss.item()},
                   {"lr", lr},
                   {"grad_norm", result.grad_norm()},
                   {"loss_scale", precision_.scaler().loss_scale()},
                   {"applied", result.applied()}};
    if (const auto* second_order = dynamic_cast<const optim::AdaHessian*>(optimizer_.get())) {
      record["hessian_trace"] = second_order->hessian_trace();
      record["probe_scale"] = second_order->probe_scaler().loss_scale();
    }
    folder_.log(record);
    busy_seconds_ += seconds_since(begun);
    seen_ += static_cast<double>(examples.size());
    report(step, record);
  }

  void report(std::int64_t step, const Json& record) const {
    const double left = busy_seconds_ / static_cast<double>(step) * static_cast<double>(steps_ - step);
    show_progress(fmt::format(
        "step {}/{}  loss {:.3f}  scale {:g}  skipped {}  {:.0f} {}/s  {} left{}", step, steps_,
        record["loss"].get<double>(), record["loss_scale"].get<double>(), skipped_, seen_ / busy_seconds_, unit_,
        clock_time(left),
        record.contains("hessian_trace") ? fmt::format("  trace {:.3g}", record["hessian_trace"].get<double>()) : ""));
  }

  void show_samples(const char* heading) {
    const amp::Autocast autocast = precision_.autocast();
    const Json samples = task_.samples();
    if (!samples.empty()) say(fmt::format("{}:", heading));
    for (const Json& sample : samples) {
      const auto text = [&](const char* key) { return printable(sample[key]); };
      say(fmt::format("  {:.200}\n    gives  {:.200}\n    wanted {:.200}", text("source"), text("output"), text("target")));
    }
  }

  Json validate(std::int64_t step) {
    const NoGrad no_grad;
    const amp::Autocast autocast = precision_.autocast();
    task_.model().eval();
    Json score = task_.validate();
    task_.model().train();
    folder_.log({{"step", step}, {"validation", score}});
    say(fmt::format("step {}/{}  validation {}", step, steps_, describe_score(score)));
    return score;
  }

  Task& task_;
  const Flags& flags_;
  std::string unit_;
  std::int64_t batch_;
  std::int64_t window_;  ///< Examples in a step.
  std::int64_t epoch_steps_;
  std::int64_t steps_;
  Precision precision_;
  std::unique_ptr<optim::Optimizer> optimizer_;
  RunFolder folder_;

  std::vector<std::int64_t> order_;
  std::int64_t skipped_ = 0;
  Clock::time_point start_ = Clock::now();
  double busy_seconds_ = 0;
  double seen_ = 0;
};

}  // namespace

Output train(Task& task, Device device, const Flags& flags, const TrainingDefaults& defaults) {
  try {
    for (const std::string& glob : flags.freeze) task.model().freeze(glob);
  } catch (const Error& error) {
    throw UsageError(std::string("--") + error.what());
  }
  return Trainer(task, device, flags, defaults).run();
}

std::string describe_score(const Json& score) {
  std::string text;
  for (const auto& [name, value] : score.items()) {
    if (name != "examples") text += fmt::format("{} {:.4f}  ", name, value.get<double>());
  }
  return text + fmt::format("on {} examples", score["examples"].get<std::int64_t>());
}

}  // namespace halfstep::app
