#include "halfstep/apps/cli/training.h"

#include "halfstep/apps/cli/memory.h"
#include "halfstep/apps/cli/precision.h"
#include "halfstep/apps/cli/ranks.h"
#include "halfstep/apps/cli/shell.h"
#include "halfstep/apps/train/stopwatch.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"

namespace halfstep::app {
namespace {

std::int64_t warmup_of(const Flags& flags, std::int64_t steps) {
  return flags.warmup.value_or(std::min<std::int64_t>(steps / 10, 500));
}

optim::Schedule make_schedule(const Flags& flags, std::int64_t steps) {
  const std::int64_t warmup = warmup_of(flags, steps);
  if (flags.schedule == "linear") return optim::linear_schedule(steps, warmup);
  if (flags.schedule == "cosine") return optim::cosine_schedule(steps, warmup);
  if (flags.schedule == "step") return optim::step_schedule((steps + 2) / 3, 0.1, warmup);
  return optim::constant_schedule(warmup);
}

/// What decides a run's weights, besides its model, data and precision.
train::Settings training_settings(const Flags& flags, const OptimizerDefaults& defaults, std::int64_t batch,
                                  std::int64_t steps) {
  const OptimizerFlags& o = flags.optimizer;
  const PrecisionFlags& p = flags.precision;
  const double layer_decay = o.layer_decay.value_or(defaults.layer_decay);
  // A run may be lengthened, and goes on along the longer schedule. Only a constant rate lets it be shortened.
  train::Setting length = setting("the number of steps (--steps, --epochs)", steps);
  length.may_change =
      flags.schedule == "constant" || flags.saved.empty() || steps > std::stoll(flags.saved.at("steps"));
  return {{"weights",
           setting("--weights", (std::filesystem::path(flags.weights) / "").lexically_normal().parent_path().string())},
          {"batch", setting("--batch", batch)},
          {"accumulate", setting("--accumulate", flags.accumulate)},
          {"steps", length},
          {"schedule", setting("--schedule", flags.schedule)},
          {"warmup", setting("--warmup", warmup_of(flags, steps))},
          {"seed", setting("--seed", flags.seed)},
          {"no_shuffle", setting("--no-shuffle", flags.no_shuffle)},
          {"best", setting("--best", flags.best == "loss" ? Json() : Json(flags.best))},
          {"layer_decay", setting("--layer-decay", layer_decay == 1 ? Json() : Json(layer_decay))},
          {"freeze", setting("--freeze", flags.freeze)},
          {"lora", setting("--lora", if_given(flags.lora.rank))},
          {"lora_alpha", setting("--lora-alpha", if_given(flags.lora.alpha))},
          {"lora_targets", setting("--lora-targets", flags.lora.targets)},
          {"lean", setting("--lean", o.lean ? Json(true) : Json())},
          {"optimizer", setting("--optimizer", o.name)},
          {"lr", setting("--lr", o.lr.value_or(defaults.lr))},
          {"weight_decay", setting("--weight-decay", o.weight_decay.value_or(defaults.weight_decay))},
          {"no_decay", setting("--no-decay", o.no_decay)},
          {"clip", setting("--clip", o.clip.value_or(defaults.clip))},
          {"momentum", setting("--momentum", if_given(o.momentum))},
          {"dampening", setting("--dampening", if_given(o.dampening))},
          {"nesterov", setting("--nesterov", o.nesterov)},
          {"beta1", setting("--beta1", if_given(o.beta1))},
          {"beta2", setting("--beta2", if_given(o.beta2))},
          {"eps", setting("--eps", if_given(o.eps))},
          {"hessian_power", setting("--hessian-power", if_given(o.hessian_power))},
          {"block_size", setting("--block-size", if_given(o.block_size))},
          {"probes", setting("--probes", if_given(o.probes))},
          {"update_every", setting("--update-every", defaults.update_every == 1
                                                         ? if_given(o.update_every)
                                                         : Json(o.update_every.value_or(defaults.update_every)))},
          {"opt_level", setting("--opt-level", if_given(p.opt_level))},
          {"keep_fp32", setting("--keep-fp32", p.keep_fp32)},
          {"loss_scale", setting("--loss-scale", if_given(p.loss_scale))},
          {"init_scale", setting("--init-scale", if_given(p.init_scale))},
          {"growth_interval", setting("--growth-interval", if_given(p.growth_interval))}};
}

void show_samples(const char* heading, const std::vector<train::Sample>& samples) {
  if (!samples.empty()) say(fmt::format("{}:", heading));
  for (const auto& [source, target, output] : samples) {
    say(fmt::format("  {:.200}\n    gives  {:.200}\n    wanted {:.200}", printable(source), printable(output),
                    printable(target)));
  }
}

void apply_flags(const Flags& flags, train::FitOptions& options) {
  options.batch = flags.batch.value_or(options.batch);
  options.accumulate = flags.accumulate;
  options.epochs = flags.epochs.value_or(options.epochs);
  if (flags.steps || flags.epochs) options.steps = flags.steps;
  options.seed = flags.seed;
  options.shuffle = !flags.no_shuffle;
  options.eval_every = flags.eval_every;
  options.save_every = flags.save_every;
  options.save_minutes = flags.save_minutes;
  options.patience = flags.patience;
  options.best_by = flags.best;
  options.verbose = options.handle_signals = true;
  options.capture = !flags.no_graph;
  options.command = flags.command;
}

Json score_json(const train::Validation& validation) {
  Json json = {{"loss", validation.loss}};
  json.update(Json(validation.measures));
  json["examples"] = validation.examples;
  return json;
}

/// To the JSON, and for people to standard error, where many classes are cut to the worst.
void add_classes(const train::Validation& validation, bool wants_json, Output& output) {
  constexpr std::size_t most_shown = 20;
  const std::vector<train::ClassScore> scores = class_scores(validation);
  std::map<std::int64_t, std::size_t> places;
  for (const train::ClassScore& score : scores) places.emplace(score.index, places.size());
  const bool has_matrix = scores.size() <= most_shown;
  std::vector<std::vector<std::int64_t>> matrix;
  if (has_matrix || wants_json) {
    matrix.assign(scores.size(), std::vector<std::int64_t>(scores.size()));
    for (const auto& [truth, predicted, count] : validation.confusion) matrix[places[truth]][places[predicted]] = count;
    output.json["confusion"] = matrix;
  }

  std::vector<std::vector<std::string>> rows = {
      {has_matrix ? "class" : "worst classes", "examples", "precision", "recall", "F1"}};
  for (std::size_t i = 0; i < scores.size(); ++i) {
    const auto& [index, examples, precision, recall, f1] = scores[i];
    const std::string& name = validation.classes[index];
    output.json["classes"].push_back(
        {{"label", name}, {"examples", examples}, {"precision", precision}, {"recall", recall}, {"f1", f1}});
    rows.push_back({name, std::to_string(examples), fmt::format("{:.3f}", precision), fmt::format("{:.3f}", recall),
                    fmt::format("{:.3f}", f1)});
    if (!has_matrix) continue;
    rows[0].push_back(fmt::format("{}{:.5}", i == 0 ? "taken for " : "", name));
    for (const std::int64_t count : matrix[i]) rows.back().push_back(std::to_string(count));
  }
  if (!has_matrix) {
    std::stable_sort(rows.begin() + 1, rows.end(), [](const auto& a, const auto& b) { return a[4] < b[4]; });
    rows.resize(most_shown + 1);
  }
  say(train::aligned(rows));
}

Output describe_run(const train::FitResult& result, const Precision& precision, const DataSummary& data,
                    const Flags& flags, std::int64_t planned, double seconds) {
  Output output = output_of(*result.validation, data, flags);
  if (result.before) {
    output.text = fmt::format("Before training: {}\nAfter training:  {}", to_string(*result.before), output.text);
    output.json["before"] = score_json(*result.before);
  }
  if (result.steps < planned) output.text += "\nStopped early: no better in as many validations as --patience allows.";
  output.text += fmt::format("\n{} steps ({} skipped) in {}. The model is in {}, with report.html", result.steps,
                             result.skipped_steps, train::clock_time(seconds), printable(result.out.string()));
  if (result.best_step != result.steps) {
    output.text += fmt::format(". That of step {}, with loss {:.4f}, is in best/", result.best_step, result.best_loss);
  }
  output.json.update({{"steps", result.steps},
                      {"skipped_steps", result.skipped_steps},
                      {"loss_scale", result.amp.scaler().loss_scale()},
                      {"promoted", precision.promoted_modules()},
                      {"best_step", result.best_step},
                      {"best_loss", result.best_loss},
                      {"precision", precision.name()},
                      {"out", result.out.string()}});
  return output;
}

void write_flags(const Flags& flags, const train::RunFolder& folder) {
  if (world().rank() == 0) detail::write_file(folder.path() / train::RunFolder::flags_name, flags.record);
}

train::RunFolder claim(const Flags& flags, const std::string& model) {
  try {
    return {flags.out, flags.resume, model};
  } catch (const Error& error) {
    fail("{}\n--out names the folder, and --resume goes on with the run in it.", error.what());
  }
}

}  // namespace

train::RunFolder claim_folder(const Flags& flags, const std::string& model) {
  refuse_if(flags.resume && flags.out.empty(), "--resume needs the run's folder. Give it with --out.");
  train::RunFolder folder = claim(flags, model);
  if (!folder.has_state()) write_flags(flags, folder);
  for (const std::string& name : first_rank_first([&] { return folder.mend(); })) {
    say(name + " was missing or damaged, and is written again from the run's state.");
  }
  return folder;
}

std::string weights_to_load(const Flags& flags, const train::RunFolder& folder) {
  const bool has_own = folder.has_state() && std::filesystem::exists(folder.path() / train::RunFolder::config_name);
  return has_own ? folder.path().string() : flags.weights;
}

void require_own_validation(const Flags& run, const std::string& found) {
  const std::string& saved = run.saved.at("valid");
  refuse_if(setting("", found).value != saved,
            fmt::format("The run was validated on {}, and {}. Give --data.", saved,
                        run.data.empty() ? "does not say where they are" : run.data + " has changed since"));
}

train::Setting setting(const std::string& label, const Json& value) {
  if (value.is_null() || value == Json::array()) return {label, ""};
  return {label, value.is_string() ? "'" + value.get<std::string>() + "'" : dump(value)};
}

Output run_training(Training training, const train::RunFolder& folder, const Flags& flags, Device device) {
  const train::Stopwatch watch;
  nn::Module& model = training.model;
  for (const std::string& glob : flags.freeze) from_flag("--freeze", [&] { model.freeze(glob); });
  const Precision precision(flags.precision, device, model, training.promoted);
  const auto optimizer = make_optimizer(flags.optimizer, training.optimizer, model, precision.amp().scaler());

  train::FitOptions& options = training.options;
  apply_flags(flags, options);
  options.amp = precision.amp();
  options.validate = [&] { return training.validate(precision.amp()); };
  training.config["promoted"] = training.promoted;
  options.config = dump(training.config);
  options.about_data = training.summary.text();
  options.on_start = [&] { write_flags(flags, folder); };
  Json trace;
  if (flags.precision.trace) options.on_trace = [&](const amp::Trace& seen) { trace = show_trace(seen); };
  const std::int64_t steps = train::count_steps(training.data, options);
  optimizer->set_schedule(make_schedule(flags, steps));
  options.settings.merge(training_settings(flags, training.optimizer, options.batch, steps));
  options.settings["precision"] = setting("--precision", precision.name());

  refuse_if(flags.data.empty() && !flags.saved.empty() && flags.saved.at("data") != options.settings.at("data").value,
            "The run does not say where its data is. Give --data, and --valid if it had that.");

  train::Settings shared = options.settings;  // These may change on a resume, but not from rank to rank.
  shared.insert({{"on_overflow", setting("--on-overflow", flags.precision.on_overflow)},
                 {"beams", setting("--beams", if_given(flags.generation.beams))}});
  require_same_work(model, shared);
  model.train();
  limit_memory(flags, model, device);
  say(options.about_data);
  say("The precision is " + precision.description() + ".");
  if (training.samples && !folder.has_state() && world().rank() == 0) {
    show_samples("Before training", training.samples(precision.amp()));
  }
  try {
    const train::FitResult result = train::fit(model, *optimizer, training.loss, training.data, options, folder);
    show_samples("After training", result.validation->samples);
    Output output = describe_run(result, precision, training.summary, flags, steps, watch.seconds());
    if (!trace.is_null()) output.json["trace"] = trace;
    return output;
  } catch (const train::Interrupted& stop) {
    fail("{}. To go on: halfstep {} train --resume --out {}", stop.what(), options.name,
         shell_word(folder.path().string()));
  }
}

Output output_of(const train::Validation& validation, const DataSummary& data, const Flags& flags) {
  Output output{score_json(validation), to_string(validation)};
  if (!validation.confusion.empty()) add_classes(validation, flags.json, output);
  output.json["data"] = data.json();
  if (!validation.warning.empty()) {
    say(validation.warning);
    output.json["warning"] = validation.warning;
  }
  return output;
}

}  // namespace halfstep::app
