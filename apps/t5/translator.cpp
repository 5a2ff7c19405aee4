#include "halfstep/apps/t5/translator.h"

#include <algorithm>

#include "halfstep/apps/cli/downloads.h"
#include "halfstep/apps/cli/ranks.h"
#include "halfstep/apps/data/weights/weights.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

namespace fs = std::filesystem;

fs::path fetch_t5(data::HubModel& hub, const std::string& id) {
  if (!hub.fetch("config.json")) {
    require(hub.fetch("adapter_config.json") && hub.fetch("adapter_model.safetensors"),
            "{}: the model is not a T5: it has no config.json", id);
    return hub.folder();
  }
  nn::read_t5_config(hub.folder() / "config.json");  // Another kind of model is refused before its weights are fetched.
  for (const char* file : {data::Tokenizer::file_name, "tokenizer.json", "tokenizer_config.json", "added_tokens.json",
                           "generation_config.json"}) {
    hub.fetch_optional(file);
  }
  require(data::fetch_weights(hub), "{}: it has no model.safetensors or pytorch_model.bin", id);
  return hub.folder();
}

Translator with_flags(Translator translator, const Flags& flags) {
  translator.prefix = flags.prefix.value_or(translator.prefix);
  translator.max_length = flags.max_length.value_or(translator.max_length);
  translator.max_target_length = flags.max_target_length.value_or(translator.max_target_length);
  const GenerationFlags& given = flags.generation;
  nn::GenerateOptions& options = translator.generation;
  if (flags.max_target_length || options.max_length == 0) options.max_length = translator.max_target_length;
  const bool asks_to_sample = given.sample.value_or(given.temperature || given.top_k || given.top_p);
  refuse_if(asks_to_sample && given.beams > 1,
            "Sampling needs one beam, not --beams " + std::to_string(given.beams.value_or(1)));
  options.sample = asks_to_sample || (options.sample && !given.sample && !given.beams);
  options.beams = given.beams.value_or(asks_to_sample ? 1 : options.beams);
  refuse_if(options.sample && options.beams > 1,
            "The weights' generation_config.json has do_sample with num_beams, which is not supported. Choose --sample "
            "or --beams.");
  options.length_penalty = given.length_penalty.value_or(options.length_penalty);
  options.repetition_penalty = given.repetition_penalty.value_or(options.repetition_penalty);
  options.no_repeat_ngram = given.no_repeat_ngram.value_or(options.no_repeat_ngram);
  options.temperature = given.temperature.value_or(options.temperature);
  options.top_k = given.top_k.value_or(options.top_k);
  options.top_p = given.top_p.value_or(options.top_p);
  return translator;
}

std::unique_ptr<nn::T5> load_model(const fs::path& path, const fs::path& config, const Flags& flags,
                                   DType linear_dtype) {
  require(fs::exists(config), "{}: it is missing. It gives the model's shape, and belongs beside the weights.",
          config.string());
  nn::T5Options options = nn::read_t5_config(config);
  options.dropout_rate = flags.dropout.value_or(options.dropout_rate);
  options.recompute = flags.recompute;
  options.linear_dtype = linear_dtype;
  bool all_fit = true;
  StateDict weights = data::read_weights(path, [&](const std::string& name, const Tensor& tensor) {
    const bool is_linear =
        tensor.dim() == 2 && name.find(".block.") != std::string::npos && name.find("bias") == std::string::npos;
    if (!is_linear || linear_dtype == float32) return tensor;
    Tensor rounded = cast(tensor, linear_dtype);
    all_fit = all_fit && all_finite(rounded);
    return rounded;
  });
  if (!all_fit) {  // Each layer then rounds its own weight at its first use, if it can.
    weights.clear();
    return load_model(path, config, flags, float32);
  }
  try {
    return nn::T5::from_weights(options, std::move(weights));
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
}

std::string commonest(const std::map<std::string, std::int64_t>& counts) {
  constexpr std::size_t most_shown = 8;
  std::vector<std::pair<std::string, std::int64_t>> sorted(counts.begin(), counts.end());
  std::ranges::stable_sort(sorted, std::greater(), [](const auto& entry) { return entry.second; });
  std::string list;
  for (const auto& [characters, count] : std::span(sorted).first(std::min(sorted.size(), most_shown))) {
    list += fmt::format("{}{:.12} ({})", list.empty() ? "" : ", ", characters, count);
  }
  return sorted.size() > most_shown ? list + fmt::format(" and {} more", sorted.size() - most_shown) : list;
}

fs::path find_weights(const std::string& weights) {
  std::optional<data::HubModel> hub = hub_model_for(weights);
  return first_rank_first([&] { return hub ? fetch_t5(*hub, weights) : fs::path(weights); });
}

fs::path folder_of(const fs::path& weights) { return fs::is_directory(weights) ? weights : weights.parent_path(); }

bool is_adapter(const fs::path& weights) {
  return (fs::is_directory(weights) || weights.filename() == "adapter_model.safetensors") &&
         nn::read_lora_base(folder_of(weights));
}

Translator load_plain(const fs::path& path, const Flags& flags, const std::string& prefix, DType linear_dtype) {
  const fs::path folder = folder_of(path);
  Translator translator{load_model(path, folder / train::RunFolder::config_name, flags, linear_dtype),
                        data::Tokenizer::load(folder / data::Tokenizer::file_name), prefix};
  empty_cache();
  require(translator.tokenizer.size() <= translator.model->options().vocab_size,
          "{}: its tokenizer has {} tokens with the sentinels, and the model only {}. Is it this model's tokenizer?",
          folder.string(), translator.tokenizer.size(), translator.model->options().vocab_size);
  return translator;
}

/// What a folder says of how its model is used.
void read_usage(const fs::path& folder, Translator& translator) {
  if (!fs::exists(folder / train::RunFolder::config_name)) return;  // peft saves none with an adapter.
  translator.generation = nn::read_generate_options(folder, translator.generation);
  const Json config = config_in(folder);
  if (!config.contains("halfstep_format")) return;
  try {
    config.at("prefix").get_to(translator.prefix);
    config.at("max_source_length").get_to(translator.max_length);
    config.at("max_target_length").get_to(translator.max_target_length);
    translator.columns = config.value("columns", translator.columns);
    translator.added_characters = config.value("added_characters", "");
    translator.promoted = config.value("promoted", translator.promoted);
  } catch (const Json::exception& error) {
    fail("{}: it is damaged: {}", (folder / train::RunFolder::config_name).string(), error.what());
  }
  require(std::min(translator.max_length, translator.max_target_length) > 0, "{}: its lengths must be above 0",
          (folder / train::RunFolder::config_name).string());
}

fs::path find_base(const fs::path& adapter) {
  const std::string name = nn::read_lora_base(adapter).value_or("");
  require(fs::exists(name) || data::is_model_id(name),
          "{}: the adapter's base model, '{}', is not there. Give its folder or id as base_model_name_or_path in "
          "adapter_config.json.",
          adapter.string(), name);
  fs::path base = find_weights(name);
  require(!is_adapter(base), "{}: its base model, {}, is an adapter too. Merge that first.", adapter.string(), name);
  return base;
}

}  // namespace

Translator Translator::load(const Flags& flags, const std::string& weights, const std::string& prefix,
                            DType linear_dtype) {
  const fs::path path = find_weights(weights);
  const fs::path base = is_adapter(path) ? find_base(folder_of(path)) : path;
  Translator translator = load_plain(base, flags, prefix, linear_dtype);
  read_usage(folder_of(base), translator);
  if (base != path) {
    nn::load_lora(*translator.model, folder_of(path));
    read_usage(folder_of(path), translator);
  }
  return with_flags(std::move(translator), flags);
}

Translator Translator::create(const Flags& flags, const std::vector<data::Pair>& pairs) {
  constexpr std::size_t most_pairs_read = 100'000;
  const bool is_tiny = flags.size == "tiny";
  std::vector<std::string_view> texts;
  if (flags.prefix) texts.emplace_back(*flags.prefix);
  for (std::size_t i = 0; i < pairs.size(); i += 1 + pairs.size() / most_pairs_read) {
    texts.insert(texts.end(), {pairs[i].source, pairs[i].target});
  }
  // A piece that is met only a few times cannot be learnt, so a small set gets few.
  const data::Tokenizer tokenizer =
      data::Tokenizer::train(texts, std::min<std::int64_t>(std::ssize(pairs) / 32, is_tiny ? 4000 : 32000));

  nn::T5Options options;
  if (is_tiny) options = {.d_model = 128, .d_kv = 32, .d_ff = 512, .num_layers = 2, .num_heads = 4, .dropout_rate = 0};
  options.vocab_size = (tokenizer.size() + 7) / 8 * 8;  // Tensor cores want multiples of 8.
  options.dropout_rate = flags.dropout.value_or(options.dropout_rate);
  options.recompute = flags.recompute;
  return with_flags({std::make_unique<nn::T5>(options), tokenizer}, flags);
}

data::TokenRows Translator::encode_sources(std::int64_t count,
                                           const std::function<std::string(std::int64_t)>& text) const {
  return {tokenizer, count, [&](std::int64_t i) { return prefix + text(i); }, max_length};
}

TokenPairs Translator::encode(const std::vector<data::Pair>& pairs) const {
  return {encode_sources(std::ssize(pairs), [&](std::int64_t i) { return pairs[i].source; }),
          {tokenizer, std::ssize(pairs), [&](std::int64_t i) { return pairs[i].target; }, max_target_length}};
}

std::vector<std::string> Translator::notes_on(const data::TokenLosses& sources,
                                              const data::TokenLosses& targets) const {
  std::vector<std::string> notes;
  if (!added_characters.empty()) {
    notes.push_back(fmt::format("Characters added to the vocabulary: {:.100}", added_characters));
  }
  if (sources.truncated > 0) {
    notes.push_back(fmt::format("Sources truncated to {} tokens (--max-length): {}", max_length, sources.truncated));
  }
  if (targets.truncated > 0) {
    notes.push_back(
        fmt::format("Targets truncated to {} tokens (--max-target-length): {}", max_target_length, targets.truncated));
  }
  data::TokenLosses both = sources;
  both += targets;
  if (both.with_unknown > 0) {
    notes.push_back(
        fmt::format("Texts with characters that the vocabulary lacks, which become the unknown token: {}. They are {}.",
                    both.with_unknown, commonest(both.unknown)));
  }
  if (targets.mostly_unknown > 0) {
    notes.push_back(
        fmt::format("Targets that are mostly such characters, which this model cannot write: {}. Use a model "
                    "of that language, or --weights none.",
                    targets.mostly_unknown));
  }
  return notes;
}

train::Batch Translator::batch(const TokenPairs& pairs, const Examples& examples, bool rounded) const {
  return {pairs.sources.batch(examples, model->options().pad_token_id, rounded),
          pairs.targets.batch(examples, CrossEntropyOptions().ignore_index, rounded)};
}

std::vector<std::string> Translator::translate(const data::TokenRows& sources, const Examples& examples,
                                               const amp::MixedPrecision& amp) const {
  const Tensor ids = to(sources.batch(examples, model->options().pad_token_id), device());
  std::vector<std::string> texts;
  for (const auto& answer : amp.run([&] { return model->generate(ids, generation); })) {
    texts.push_back(tokenizer.decode(answer));
  }
  return texts;
}

std::map<std::string, std::string> Translator::files() const {
  std::map<std::string, std::string> all = tokenizer.files();
  all["generation_config.json"] = model->generation_config(generation);
  return all;
}

Json Translator::config() const {
  Json config = Json::parse(model->config());
  config.update({{"prefix", prefix}, {"max_source_length", max_length}, {"max_target_length", max_target_length}});
  if (!added_characters.empty()) config["added_characters"] = added_characters;
  if (!columns.empty()) config["columns"] = columns;
  return config;
}

}  // namespace halfstep::app
