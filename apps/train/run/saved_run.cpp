#include "halfstep/apps/train/run/saved_run.h"

#include <algorithm>

#include "halfstep/apps/train/run/checksum.h"
#include "halfstep/core/io/safetensors.h"

namespace halfstep::train {

namespace {

template <class SomeProgress, class Visitor>
void for_each_field(SomeProgress& progress, const Visitor& visitor) {
  visitor("step", progress.step);
  visitor("skipped", progress.skipped);
  visitor("validated_step", progress.validated_step);
  visitor("best_step", progress.best_step);
  visitor("best_loss", progress.best_loss);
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

std::int64_t checksum_of(const StateDict& state) {
  Checksum checksum;
  for (const auto& [name, tensor] : state) {
    if (name == "checksum") continue;
    checksum.add(name);
    checksum.add(tensor);
  }
  return static_cast<std::int64_t>(checksum.value());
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
    if (dump(before) == dump(setting.value)) continue;  // As they would be saved.
    changes += fmt::format("\n  {} was {}, and is now {}", setting.label, shown(before), shown(setting.value));
  }
  require(changes.empty(),
          "the run cannot be resumed, and is left as it is, since these have changed:{}\nTo train on with other "
          "settings, start a new run from this one's weights.",
          changes);
}

}  // namespace

Json score_of(const Validation& validation) {
  Json score = {{"loss", validation.loss}};
  for (const auto& [name, value] : validation.measures) score[name] = value;
  score["examples"] = validation.examples;
  return score;
}

void SavedRun::save(const std::filesystem::path& file, const Progress& progress) const {
  const Validation& validation = progress.validation;
  Json run = {{version_key, format_version},
              {"seed", rng_state().seed},
              {"offset", rng_state().offset},
              {"score", score_of(validation)},
              {"details", {{"classes", validation.classes}, {"confusion", validation.confusion}}}};
  for (const auto& [source, target, output] : validation.samples) {
    run["details"]["samples"].push_back({{"source", source}, {"target", target}, {"output", output}});
  }
  for (const auto& [key, setting] : settings) run["settings"][key] = setting.value;
  for_each_field(progress, [&](const char* key, const auto& field) { run[key] = field; });
  StateDict state = {{"run", detail::json_to_tensor(run)}};
  put_under("model.", model.state_dict(), state);
  put_under("optimizer.", optimizer.state_dict(), state);
  put_under("amp.", amp.state_dict(), state);
  state["checksum"] = tensor(std::vector{checksum_of(state)}, {});
  halfstep::save(file, state);
}

Progress SavedRun::load(const std::filesystem::path& file) const {
  StateDict state = halfstep::load(file);
  try {
    require(state.contains("run"), "it is not a state that halfstep wrote");
    const Json run = detail::json_from_tensor(state.at("run"));
    require_known_format(run);
    const bool is_format_1 = run[version_key] == 1 && !state.contains("checksum");
    require(is_format_1 || (state.contains("checksum") &&
                            state["checksum"].to_vector<std::int64_t>() == std::vector{checksum_of(state)}),
            "it is damaged: its checksum is wrong. The run is left as it is; start a new one from its weights.");
    require_same_settings(is_format_1 ? settings_of_format_1(run.at("settings")) : run.at("settings"), settings);

    Progress progress{.validation = validation_in(run.at("score"), run.at("details"))};
    for_each_field(progress, [&]<class T>(const char* key, T& field) { field = run.at(key).get<T>(); });
    require(progress.step >= 0, "it is damaged: its step is negative");
    try {
      model.load_state_dict(take_under("model.", state));
    } catch (const Error& error) {
      fail("the run cannot be resumed, and is left as it is, since it is for another model. {}", error.what());
    }
    optimizer.load_state_dict(take_under("optimizer.", state));
    amp.load_state_dict(take_under("amp.", state));
    set_rng_state({run.at("seed"), run.at("offset")});
    return progress;
  } catch (const Json::exception& error) {
    fail("{}: it is damaged: {}", file.string(), error.what());
  } catch (const Error& error) {
    fail("{}: {}", file.string(), error.what());
  }
}

}  // namespace halfstep::train
