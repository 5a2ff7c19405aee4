#include "halfstep/apps/checkpoint.h"

#include "halfstep/apps/run_folder.h"
#include "halfstep/core/check.h"
#include "halfstep/core/json.h"

namespace halfstep::app {
namespace {

template <class SomeProgress, class Visitor>
void for_each_field(SomeProgress& progress, const Visitor& visitor) {
  visitor("step", progress.step);
  visitor("skipped", progress.skipped);
  visitor("metrics_bytes", progress.metrics_bytes);
  visitor("validated_step", progress.validated_step);
  visitor("score", progress.validation.score);
  visitor("details", progress.validation.details);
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

void require_same_settings(const Json& saved, const Json& settings) {
  const Json now = Json::parse(dump(settings));  // As they would be saved.
  std::string changes;
  for (const auto& [flag, value] : now.items()) {
    const Json before = saved.value(flag, Json());
    if (before != value) {
      changes +=
          fmt::format("\n  {} was {}, and is now {}", flag, detail::setting_text(before), detail::setting_text(value));
    }
  }
  require(changes.empty(),
          "the run cannot be resumed, and is left as it is, since these have changed:{}\nIts report.html has the "
          "command that began it. To train on with other settings, start a new run with --weights and this folder.",
          changes);
}

}  // namespace

void save_checkpoint(const std::filesystem::path& file, const Checkpointed& objects, const Json& settings,
                     const Progress& progress) {
  Json run = {{RunFolder::version_key, RunFolder::format_version},
              {"settings", settings},
              {"seed", rng_state().seed},
              {"offset", rng_state().offset}};
  for_each_field(progress, [&](const char* key, const auto& field) { run[key] = field; });
  StateDict state = {{"run", detail::json_to_tensor(run)}};
  put_under("model.", objects.model.state_dict(), state);
  put_under("optimizer.", objects.optimizer.state_dict(), state);
  put_under("amp.", objects.amp.state_dict(), state);
  save(file, state);
}

Progress load_checkpoint(const std::filesystem::path& file, const Checkpointed& objects, const Json& settings) {
  StateDict state = load(file);
  try {
    require(state.contains("run"), "it is not a checkpoint that halfstep wrote");
    const Json run = detail::json_from_tensor(state.at("run"));
    require_known_format(run);
    require_same_settings(run.at("settings"), settings);
    Progress progress;
    for_each_field(progress, [&]<class T>(const char* key, T& field) { field = run.at(key).get<T>(); });
    require(progress.step >= 0 && progress.metrics_bytes >= 0,
            "it is damaged: its step or its place in the metrics is negative");
    objects.model.load_state_dict(take_under("model.", state));
    objects.optimizer.load_state_dict(take_under("optimizer.", state));
    objects.amp.load_state_dict(take_under("amp.", state));
    set_rng_state({run.at("seed"), run.at("offset")});
    return progress;
  } catch (const Json::exception& error) {
    fail("{}: it is damaged: {}", file.string(), error.what());
  } catch (const Error& error) {
    fail("{}: {}", file.string(), error.what());
  }
}

}  // namespace halfstep::app
