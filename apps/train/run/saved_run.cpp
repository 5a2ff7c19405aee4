#include "halfstep/apps/train/run/saved_run.h"

#include <algorithm>

#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/core/io/file.h"
#include "halfstep/core/io/safetensors.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep::train {

namespace {

namespace fs = std::filesystem;

template <class SomeProgress, class Visitor>
void for_each_field(SomeProgress& progress, const Visitor& visitor) {
  visitor("step", progress.step);
  visitor("skipped", progress.skipped);
  visitor("validated_step", progress.validated_step);
  visitor("best_step", progress.best_step);
  visitor("best_loss", progress.best_loss);
  visitor("best_merit", progress.best_merit);
  visitor("stale", progress.stale);
}

void put_under(const std::string& prefix, const StateDict& part, StateDict& state) {
  for (const auto& [name, tensor] : part) state[prefix + name] = tensor;
}

StateDict take_under(const std::string& prefix, StateDict& state) {
  StateDict part;
  for (auto at = state.lower_bound(prefix); at != state.end() && at->first.starts_with(prefix); at = state.erase(at)) {
    part[at->first.substr(prefix.size())] = at->second;
  }
  return part;
}

Validation validation_in(const Json& score, const Json& details) {
  Validation validation;
  if (score.is_null()) return validation;
  for (const auto& [name, value] : score.items()) {
    if (name != "loss" && name != "examples") validation.measures[name] = number_in(value);
  }
  validation.loss = number_in(score.at("loss"));
  validation.examples = score.at("examples");
  validation.classes = details.value("classes", validation.classes);
  validation.confusion = details.value("confusion", validation.confusion);
  validation.warning = details.value("warning", "");
  for (const Json& sample : details.value("samples", Json::array())) {
    validation.samples.push_back({sample.at("source"), sample.at("target"), sample.at("output")});
  }
  return validation;
}

/// Format 1 keyed the settings by their labels, and had JSON values.
Json settings_of_format_1(const Json& old) {
  const std::map<std::string, std::string> phrases = {{"the training data (--data)", "data"},
                                                      {"the validation data (--valid)", "valid"},
                                                      {"the classes", "classes"},
                                                      {"the number of steps (--steps, --epochs)", "steps"}};
  Json settings;
  for (const auto& [label, value] : old.items()) {
    std::string key = phrases.contains(label) ? phrases.at(label) : label.substr(label.starts_with("--") ? 2 : 0);
    std::ranges::replace(key, '-', '_');
    const bool is_given = !value.is_null() && value != Json::array();
    settings[key] = !is_given ? "" : (value.is_string() ? "'" + value.get<std::string>() + "'" : dump(value));
  }
  return settings;
}

void require_same_settings(const Json& saved, const Settings& settings) {
  const auto shown = [](const std::string& value) { return value.empty() ? "not given" : value; };
  std::string changes;
  for (const auto& [key, setting] : settings) {
    const std::string before = saved.value(key, "");
    if (setting.may_change || dump(before) == dump(setting.value)) continue;  // As they would be saved.
    changes += fmt::format("\n  {} was {}, and is now {}", setting.label, shown(before), shown(setting.value));
  }
  require(changes.empty(),
          "the run cannot be resumed, and is left as it is, since these have changed:{}\nTo train on with other "
          "settings, start a new run from this one's weights.",
          changes);
}

/// Gives `use` a state's tensors and its `run`, in the present format, and puts the file's name before any error.
template <class Use>
auto with_state(const fs::path& file, const Use& use) {
  StateDict state = halfstep::load(file);
  try {
    require(state.contains("run"), "it is not a state that halfstep wrote");
    Json run = detail::json_from_tensor(state.at("run"));
    require_known_format(run);
    if (run[version_key] == 1) {
      run["settings"] = settings_of_format_1(run.at("settings"));
      run["best_merit"] = -run.at("best_loss").get<double>();
    }
    return use(state, run);
  } catch (const Json::exception& error) {
    fail("{}: it is damaged: {}", file.string(), error.what());
  } catch (const Error& error) {
    fail("{}: {}", file.string(), error.what());
  }
}

/// Format 1 has no checksum, but holds the weights twice. If the run was killed between the two files, most of those
/// that it trains differ. If a few do, one file is damaged.
void require_same_weights(const StateDict& weights, const fs::path& exported, std::size_t trained) {
  if (!fs::exists(exported)) return;
  std::size_t different = 0;
  for (const auto& [name, tensor] : halfstep::load(exported)) {
    const auto own = weights.find(name);
    different +=
        own == weights.end() || own->second.shape() != tensor.shape() || sum(own->second != tensor).item() > 0 ? 1 : 0;
  }
  require(different == 0 || 2 * different >= trained,
          "it or {0} is damaged, since {1} of their tensors differ. Both are left as they are. If {0} is the damaged "
          "one, remove it.",
          RunFolder::weights_name, different);
}

}  // namespace

Json score_of(const Validation& validation) {
  Json score = {{"loss", validation.loss}};
  for (const auto& [name, value] : validation.measures) score[name] = value;
  score["examples"] = validation.examples;
  return score;
}

void SavedRun::save(const std::filesystem::path& file, const Progress& progress, const Files& files) const {
  const Validation& validation = progress.validation;
  Json run = {
      {version_key, format_version},
      {"seed", rng_state().seed},
      {"offset", rng_state().offset},
      {"score", score_of(validation)},
      {"details",
       {{"classes", validation.classes}, {"confusion", validation.confusion}, {"warning", validation.warning}}}};
  for (const auto& [source, target, output] : validation.samples) {
    run["details"]["samples"].push_back({{"source", source}, {"target", target}, {"output", output}});
  }
  if (progress.before) run["before"] = score_of(*progress.before);
  for (const auto& [key, setting] : settings) run["settings"][key] = setting.value;
  for_each_field(progress, [&](const char* key, const auto& field) { run[key] = field; });
  StateDict state = {{"run", detail::json_to_tensor(run)}};
  put_under("model.", model.state_dict(), state);
  put_under("optimizer.", optimizer.state_dict(), state);
  put_under("amp.", amp.state_dict(), state);
  for (const auto& [name, bytes] : files) state["file." + name] = detail::bytes_to_tensor(bytes);
  halfstep::save(file, state);
}

Progress SavedRun::load(const std::filesystem::path& file) const {
  return with_state(file, [&](StateDict& state, const Json& run) {
    require_same_settings(run.at("settings"), settings);
    Progress progress{.validation = validation_in(run.at("score"), run.at("details"))};
    for_each_field(progress, [&]<class T>(const char* key, T& field) { field = run.at(key).get<T>(); });
    if (run.contains("before")) progress.before = validation_in(run["before"], Json::object());
    require(progress.step >= 0, "it is damaged: its step is negative");
    const StateDict weights = take_under("model.", state);
    if (run[version_key] == 1) {
      require_same_weights(weights, file.parent_path() / RunFolder::weights_name, optimizer.core().slots.size());
    }
    try {
      model.load_state_dict(weights);
    } catch (const Error& error) {
      fail("the run cannot be resumed, and is left as it is, since it is for another model. {}", error.what());
    }
    optimizer.load_state_dict(take_under("optimizer.", state));
    amp.load_state_dict(take_under("amp.", state));
    set_rng_state({run.at("seed"), run.at("offset")});
    return progress;
  });
}

std::map<std::string, std::string> read_settings(const fs::path& folder) {
  if (!fs::exists(folder / state_name)) return {};
  return with_state(folder / state_name, [](const StateDict& /*state*/, const Json& run) {
    return run.at("settings").get<std::map<std::string, std::string>>();
  });
}

std::vector<std::string> RunFolder::mend() const {
  std::vector<std::string> mended;
  if (!claim_ || !has_state()) return mended;
  with_state(path_ / state_name, [&](StateDict& state, const Json& /*run*/) {
    for (const auto& [name, tensor] : take_under("file.", state)) {
      require(is_file_name(name), "it is damaged: '{}' is no file's name", name);
      const std::string bytes = detail::bytes_from_tensor(tensor);
      if (fs::exists(path_ / name) && detail::read_file(path_ / name) == bytes) continue;
      detail::write_file(path_ / name, bytes);
      mended.push_back(name);
    }
    try {
      halfstep::load(path_ / weights_name);
    } catch (const Error&) {
      save(path_ / weights_name, take_under("model.", state));
      mended.emplace_back(weights_name);
    }
  });
  return mended;
}

}  // namespace halfstep::train
