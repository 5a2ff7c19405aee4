// GenerateOptions in transformers' generation_config.json.
#include "halfstep/core/check.h"
#include "halfstep/core/io/json.h"
#include "halfstep/nn/models/t5.h"

namespace halfstep::nn {
namespace {

namespace fs = std::filesystem;
using detail::Json;
using Stop = GenerateOptions::Stop;

template <class Options, class Visitor>
void for_each_generation_key(Options& o, const Visitor& visitor) {
  visitor("num_beams", o.beams);
  visitor("max_new_tokens", o.max_length);
  visitor("min_new_tokens", o.min_length);
  visitor("length_penalty", o.length_penalty);
  visitor("repetition_penalty", o.repetition_penalty);
  visitor("no_repeat_ngram_size", o.no_repeat_ngram);
  visitor("suppress_tokens", o.banned_tokens);
  visitor("do_sample", o.sample);
  visitor("temperature", o.temperature);
  visitor("top_k", o.top_k);
  visitor("top_p", o.top_p);
}

/// Those of transformers' keys that change the answers and are not followed, with the values that do nothing.
void refuse_other_keys(const Json& config) {
  const Json idle = Json::parse(R"({"num_beam_groups": 1, "diversity_penalty": 0, "penalty_alpha": 0, "typical_p": 1,
      "min_p": 0, "top_h": null, "epsilon_cutoff": 0, "eta_cutoff": 0, "encoder_repetition_penalty": 1,
      "encoder_no_repeat_ngram_size": 0, "bad_words_ids": [], "force_words_ids": [], "constraints": [],
      "sequence_bias": [], "forced_bos_token_id": null, "forced_eos_token_id": null, "forced_decoder_ids": [],
      "begin_suppress_tokens": [], "exponential_decay_length_penalty": null, "guidance_scale": 1, "dola_layers": null,
      "renormalize_logits": false, "stop_strings": [], "watermarking_config": null, "token_healing": false})");
  for (const auto& [key, value] : idle.items()) {
    const Json given = config.value(key, Json());
    require(given.is_null() || given == value,
            "its {} changes the answers, and is not supported. Remove it to go on without.", key);
  }
}

void read_keys(const Json& config, GenerateOptions& options) {
  refuse_other_keys(config);
  const auto has = [&](const char* key) { return !config.value(key, Json()).is_null(); };
  if (has("max_length")) options.max_length = config["max_length"].get<std::int64_t>() - 1;
  if (has("min_length")) options.min_length = std::max<std::int64_t>(config["min_length"].get<std::int64_t>() - 1, 0);
  for_each_generation_key(options, [&](const char* key, auto& field) {
    if (has(key)) config[key].get_to(field);
  });
  if (has("early_stopping") && config["early_stopping"] != false) {
    options.stop = config["early_stopping"] == "never" ? Stop::when_sure : Stop::when_all_beams_end;
  }
  if (has("eos_token_id")) {
    const Json& ends = config["eos_token_id"];
    (ends.is_array() ? ends : Json::array({ends})).get_to(options.end_tokens);
  }
}

}  // namespace

GenerateOptions read_generate_options(const std::string& folder, GenerateOptions defaults) {
  const fs::path model = fs::path(folder) / "config.json";
  const fs::path own = fs::path(folder) / "generation_config.json";
  const fs::path& file = fs::exists(own) ? own : model;
  const Json config = detail::read_json(file);
  try {
    read_keys(config, defaults);
    const Json start = config.value("decoder_start_token_id", Json());
    require(start.is_null() || start == read_t5_config(model).decoder_start_token_id,
            "its decoder_start_token_id is not that of config.json");
  } catch (const std::exception& error) {
    fail("{}: {}", file.string(), error.what());
  }
  return defaults;
}

std::string T5::generation_config(const GenerateOptions& options) const {
  Json config = {{"decoder_start_token_id", options_.decoder_start_token_id},
                 {"pad_token_id", options_.pad_token_id},
                 {"eos_token_id", Json::parse(this->config())["eos_token_id"]}};
  if (options.end_tokens.size() == 1) config["eos_token_id"] = options.end_tokens[0];
  if (options.end_tokens.size() > 1) config["eos_token_id"] = options.end_tokens;
  // transformers objects to a key that has no effect, so only those that differ from its defaults are written.
  Json usual;
  const GenerateOptions defaults{.max_length = 0};
  for_each_generation_key(defaults, [&](const char* key, const auto& field) { usual[key] = field; });
  for_each_generation_key(options, [&](const char* key, const auto& field) {
    if (usual[key] != Json(field)) config[key] = field;
  });
  if (options.stop != defaults.stop) {
    config["early_stopping"] = options.stop == Stop::when_sure ? Json("never") : Json(true);
  }
  for (const char* key : options.sample ? std::vector<const char*>() : std::vector{"temperature", "top_k", "top_p"}) {
    config.erase(key);
  }
  return config.dump(2) + '\n';
}

}  // namespace halfstep::nn
