// T5 in Hugging Face's files: config.json and model.safetensors.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/reductions.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"
#include "halfstep/core/io/json.h"
#include "halfstep/core/io/safetensors.h"
#include "halfstep/core/io/shards.h"
#include "halfstep/nn/models/t5.h"
#include "halfstep/nn/module_state.h"

namespace halfstep::nn {
namespace {

namespace fs = std::filesystem;
using detail::Json;

/// Calls `visitor(key, field)` for the options whose keys mean just what they say.
template <class Options, class Visitor>
void for_each_key(Options& o, const Visitor& visitor) {
  visitor("vocab_size", o.vocab_size);
  visitor("d_model", o.d_model);
  visitor("d_kv", o.d_kv);
  visitor("d_ff", o.d_ff);
  visitor("num_layers", o.num_layers);
  visitor("num_heads", o.num_heads);
  visitor("relative_attention_num_buckets", o.relative_attention_num_buckets);
  visitor("relative_attention_max_distance", o.relative_attention_max_distance);
  visitor("dropout_rate", o.dropout_rate);
  visitor("layer_norm_epsilon", o.layer_norm_epsilon);
  visitor("feed_forward_proj", o.feed_forward_proj);
  visitor("tie_word_embeddings", o.tie_word_embeddings);
  visitor("pad_token_id", o.pad_token_id);
  visitor("decoder_start_token_id", o.decoder_start_token_id);
}

StateDict read_folder(const fs::path& folder) {
  if (const fs::path file = folder / "model.safetensors"; fs::exists(file)) return halfstep::load(file);
  const fs::path index = folder / "model.safetensors.index.json";
  require(fs::exists(index),
          "{}: it has no model.safetensors. For a pytorch_model.bin, use data::read_weights and T5::from_weights.",
          folder.string());
  return detail::read_shards(index, halfstep::load);
}

bool are_equal(const Tensor& a, const Tensor& b) { return a.shape() == b.shape() && sum(a != b).item() == 0; }

/// Leaves the embedding under one name, and the head only if it differs.
void untangle(StateDict& state) {
  for (const char* alias : {"encoder.embed_tokens.weight", "decoder.embed_tokens.weight"}) {
    const auto found = state.extract(alias);
    if (!found) continue;
    const Tensor& shared = state.emplace("shared.weight", found.mapped()).first->second;
    require(are_equal(shared, found.mapped()), "{} differs from the other embedding, and T5 has only one", alias);
  }
  if (const auto head = state.find("lm_head.weight"); head != state.end()) {
    if (are_equal(state.emplace("shared.weight", head->second).first->second, head->second)) state.erase(head);
  }
  // Google's first checkpoints have this, though no layer ever read it.
  state.erase("decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight");
}

}  // namespace

T5Options read_t5_config(const std::string& path) {
  const Json config = detail::read_json(path);
  const auto read = [&](const char* key, auto& field) {
    if (!config.contains(key) || config[key].is_null()) return;
    try {
      config[key].get_to(field);
    } catch (const Json::exception& error) {
      fail("{}: {} is wrong: {}", path, key, error.what());
    }
  };
  std::string type = config.contains("d_kv") ? "t5" : "not given";
  read("model_type", type);
  require(type == "t5" || type == "mt5", "{}: the model is not a T5: its model_type is {}", path, type);

  T5Options options;
  for_each_key(options, read);
  read("num_decoder_layers", options.num_decoder_layers.emplace(options.num_layers));
  // Before the second key existed, the first also said whether to scale.
  options.scale_decoder_outputs = options.tie_word_embeddings;
  read("scale_decoder_outputs", options.scale_decoder_outputs);
  if (type == "mt5") options.scale_decoder_outputs = false;

  std::string activation;
  read("dense_act_fn", activation);
  if (!activation.empty()) options.dense_act_fn = activation;
  const bool is_named_gated = options.feed_forward_proj.starts_with("gated");
  bool is_gated = is_named_gated;
  read("is_gated_act", is_gated);
  require(is_gated == is_named_gated, "{}: is_gated_act contradicts feed_forward_proj", path);

  if (!config.value("eos_token_id", Json()).is_array()) {
    read("eos_token_id", options.eos_token_id);
    return options;
  }
  std::vector<std::int64_t>& ends = options.other_eos_token_ids;
  read("eos_token_id", ends);
  if (!ends.empty() && std::ranges::count(ends, options.eos_token_id) == 0) options.eos_token_id = ends[0];
  std::erase(ends, options.eos_token_id);
  return options;
}

std::unique_ptr<T5> T5::load(const std::string& path, const T5LoadOptions& options) {
  require(fs::exists(path), "{}: there is no such file or folder", path);
  const bool is_folder = fs::is_directory(path);
  const fs::path config = (is_folder ? fs::path(path) : fs::path(path).parent_path()) / "config.json";
  require(fs::exists(config), "{}: it is missing. It gives the model's shape, and belongs beside the weights.",
          config.string());
  T5Options shape = read_t5_config(config);
  shape.dropout_rate = options.dropout_rate.value_or(shape.dropout_rate);
  shape.recompute = options.recompute;

  StateDict state = is_folder ? read_folder(path) : halfstep::load(path);
  try {
    return from_weights(shape, std::move(state));
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
}

std::unique_ptr<T5> T5::from_weights(T5Options options, StateDict weights) {
  untangle(weights);
  options.tie_word_embeddings = !weights.contains("lm_head.weight");
  std::unique_ptr<T5> model(new T5(std::move(options), false));
  detail::adopt_state(*model, std::move(weights));
  return model;
}

std::string T5::config() const {
  Json config = {{"architectures", {"T5ForConditionalGeneration"}}, {"model_type", "t5"}, {"is_encoder_decoder", true}};
  for_each_key(options_, [&](const char* key, const auto& field) { config[key] = field; });
  config["num_decoder_layers"] = options_.num_decoder_layers.value_or(options_.num_layers);
  config["scale_decoder_outputs"] = options_.scale_decoder_outputs;
  if (options_.dense_act_fn) config["dense_act_fn"] = *options_.dense_act_fn;
  std::vector<std::int64_t> ends = options_.other_eos_token_ids;
  ends.insert(ends.begin(), options_.eos_token_id);
  config["eos_token_id"] = ends.size() == 1 ? Json(ends[0]) : Json(ends);
  return config.dump(2) + '\n';
}

void T5::save(const std::string& folder) const {
  detail::make_folder(folder);
  detail::write_file(fs::path(folder) / "config.json", config());
  halfstep::save(fs::path(folder) / "model.safetensors", detail::live_state(*this));
}

}  // namespace halfstep::nn
