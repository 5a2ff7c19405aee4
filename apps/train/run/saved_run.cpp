#include "halfstep/apps/train/run/saved_run.h"

#include <algorithm>

#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/io/file.h"
#include "halfstep/core/io/safetensors.h"
#include "halfstep/nn/lora_parts.h"
#include "halfstep/nn/module_state.h"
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

/// The tensors whose names start with one of `prefixes`. The others have only their shapes, and take no memory.
StateDict read_only(const fs::path& file, const std::vector<std::string>& prefixes) {
  StateDict state;
  detail::load_each(file, [&](const std::string& name, const Tensor& tensor) {
    const bool is_wanted = std::ranges::any_of(prefixes, [&](const std::string& p) { return name.starts_with(p); });
    state[name] = is_wanted ? tensor : expand(zeros({}), tensor.shape());
  });
  return state;
}

StateDict weights_in(const fs::path& file) {
  StateDict state = read_only(file, {"model."});
  return take_under("model.", state);
}

StateDict tensors_to_save(const nn::Module& model) {
  StateDict tensors = detail::live_state(model);
  if (!nn::has_lora(model)) return tensors;
  std::erase_if(tensors, [](const auto& named) {
    const auto& [name, tensor] = named;
    return tensor.impl().is_parameter && !tensor.requires_grad() && !detail::is_adapter_name(name);
  });
  return tensors;
}

/// Gives `use` a state's tensors and its `run`, in the present format, and puts the file's name before any error.
template <class Use>
auto with_state(const fs::path& file, std::vector<std::string> prefixes, const Use& use) {
  prefixes.emplace_back("run");
  StateDict state = read_only(file, prefixes);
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

void save_weights(const fs::path& folder, const StateDict& tensors, bool is_adapter) {
  is_adapter ? save(folder / detail::adapter_weights_name, detail::adapter_weights(tensors))
             : save(folder / RunFolder::weights_name, tensors);
}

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
  if (progress.split_batch) run["split_batch"] = *progress.split_batch;
  if (progress.before) run["before"] = score_of(*progress.before);
  for (const auto& [key, setting] : settings) run["settings"][key] = setting.value;
  for_each_field(progress, [&](const char* key, const auto& field) { run[key] = field; });
  StateDict state = {{"run", detail::json_to_tensor(run)}};
  put_under("model.", tensors_to_save(model), state);
  put_under("optimizer.", optimizer.core().live_state(), state);
  put_under("amp.", amp.state_dict(), state);
  for (const auto& [name, bytes] : files) state["file." + name] = detail::bytes_to_tensor(bytes);
  halfstep::save(file, state);
}

Progress SavedRun::load(const std::filesystem::path& file) const {
  return with_state(file, {"optimizer.", "amp."}, [&](StateDict& state, const Json& run) {
    require_same_settings(run.at("settings"), settings);
    Progress progress{.validation = validation_in(run.at("score"), run.at("details"))};
    for_each_field(progress, [&]<class T>(const char* key, T& field) { field = run.at(key).get<T>(); });
    if (run.contains("before")) progress.before = validation_in(run["before"], Json::object());
    require(progress.step >= 0, "it is damaged: its step is negative");
    if (run.contains("split_batch")) progress.split_batch = run["split_batch"].get<std::int64_t>();
    require(progress.split_batch.value_or(1) > 0, "it is damaged: its split_batch is not above 0");
    const StateDict own = tensors_to_save(model);
    if (run[version_key] == 1) {
      require_same_weights(weights_in(file), file.parent_path() / RunFolder::weights_name,
                           optimizer.core().slots.size());
    }
    try {
      detail::require_state_fits(own, take_under("model.", state));
    } catch (const Error& error) {
      fail("the run cannot be resumed, and is left as it is, since it is for another model. {}", error.what());
    }
    // The file is sound and fits, so it is read again, into the model.
    detail::load_each(file, [&, prefix = std::string("model.")](const std::string& name, const Tensor& value) {
      if (!name.starts_with(prefix)) return;
      const Tensor& tensor = own.at(name.substr(prefix.size()));
      assign(detach(tensor), to(value, tensor.device()));
    });
    optimizer.core().adopt_state(take_under("optimizer.", state));
    amp.load_state_dict(take_under("amp.", state));
    set_rng_state({run.at("seed"), run.at("offset")});
    return progress;
  });
}

std::map<std::string, std::string> read_settings(const fs::path& folder) {
  if (!fs::exists(folder / state_name)) return {};
  return with_state(folder / state_name, {}, [](const StateDict& /*state*/, const Json& run) {
    return run.at("settings").get<std::map<std::string, std::string>>();
  });
}

std::vector<std::string> RunFolder::mend() const {
  std::vector<std::string> mended;
  if (!claim_ || !has_state()) return mended;
  with_state(path_ / state_name, {"file."}, [&](StateDict& state, const Json& /*run*/) {
    const bool is_adapter = state.contains(std::string("file.") + detail::adapter_config_name);
    const char* weights = is_adapter ? detail::adapter_weights_name : weights_name;
    for (const auto& [name, tensor] : take_under("file.", state)) {
      require(is_file_name(name), "it is damaged: '{}' is no file's name", name);
      const std::string bytes = detail::bytes_from_tensor(tensor);
      if (fs::exists(path_ / name) && detail::read_file(path_ / name) == bytes) continue;
      detail::write_file(path_ / name, bytes);
      mended.push_back(name);
    }
    try {
      read_only(path_ / weights, {});
    } catch (const Error&) {
      save_weights(path_, weights_in(path_ / state_name), is_adapter);
      mended.emplace_back(weights);
    }
  });
  return mended;
}

}  // namespace halfstep::train
