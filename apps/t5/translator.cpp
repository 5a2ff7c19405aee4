#include "halfstep/apps/t5/translator.h"

#include <algorithm>

#include "halfstep/apps/cli/downloads.h"
#include "halfstep/apps/cli/ranks.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

namespace fs = std::filesystem;

fs::path fetch_t5(data::HubModel& hub, const std::string& id) {
  require(hub.fetch("config.json"), "{}: the model is not a T5: it has no config.json", id);
  nn::read_t5_config(hub.folder() / "config.json");  // Another kind of model is refused before its weights are fetched.
  hub.fetch(data::Tokenizer::file_name);
  hub.fetch_optional("tokenizer.json");
  require(hub.fetch(train::RunFolder::weights_name),
          "{0}: it has no model.safetensors. Convert its pytorch_model.bin with transformers: "
          "T5ForConditionalGeneration.from_pretrained('{0}').save_pretrained(FOLDER), and add its spiece.model.",
          id);
  return hub.folder();
}

Translator with_flags(Translator translator, const Flags& flags) {
  translator.prefix = flags.prefix.value_or(translator.prefix);
  translator.max_length = flags.max_length.value_or(translator.max_length);
  translator.max_target_length = flags.max_target_length.value_or(translator.max_target_length);
  return translator;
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

}  // namespace

Translator Translator::load(const Flags& flags, const std::string& weights, const std::string& prefix) {
  std::optional<data::HubModel> hub = hub_model_for(weights);
  const fs::path path = first_rank_first([&] { return hub ? fetch_t5(*hub, weights) : fs::path(weights); });
  const fs::path folder = fs::is_directory(path) ? path : path.parent_path();
  const bool has_config = fs::exists(folder / train::RunFolder::config_name);
  const Json config = has_config ? config_in(folder) : Json();
  std::unique_ptr<nn::T5> model = nn::T5::load(path, {flags.dropout, flags.recompute});
  empty_cache();

  const fs::path vocabulary = folder / data::Tokenizer::file_name;
  require(fs::exists(vocabulary),
          "{}: the tokenizer is missing. Copy spiece.model there from the model that this one was made from; a "
          "tokenizer.json is not enough.",
          vocabulary.string());
  Translator translator{std::move(model), data::Tokenizer::load(vocabulary), prefix};
  require(translator.tokenizer.size() <= translator.model->options().vocab_size,
          "{}: it has {} tokens with the sentinels, and the model only {}. Is it this model's tokenizer?",
          vocabulary.string(), translator.tokenizer.size(), translator.model->options().vocab_size);
  if (!config.contains("halfstep_format")) return with_flags(std::move(translator), flags);
  try {
    config.at("prefix").get_to(translator.prefix);
    config.at("max_source_length").get_to(translator.max_length);
    config.at("max_target_length").get_to(translator.max_target_length);
    translator.columns = config.value("columns", translator.columns);
    translator.promoted = config.value("promoted", translator.promoted);
  } catch (const Json::exception& error) {
    fail("{}: it is damaged: {}", (folder / train::RunFolder::config_name).string(), error.what());
  }
  require(std::min(translator.max_length, translator.max_target_length) > 0, "{}: its lengths must be above 0",
          (folder / train::RunFolder::config_name).string());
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
                                               std::int64_t beams, const amp::MixedPrecision& amp) const {
  const Tensor ids = to(sources.batch(examples, model->options().pad_token_id), device());
  std::vector<std::string> texts;
  for (const auto& answer : amp.run([&] { return model->generate(ids, {beams, max_target_length}); })) {
    texts.push_back(tokenizer.decode(answer));
  }
  return texts;
}

Json Translator::config() const {
  Json config = Json::parse(model->config());
  config.update({{"prefix", prefix}, {"max_source_length", max_length}, {"max_target_length", max_target_length}});
  if (!columns.empty()) config["columns"] = columns;
  return config;
}

}  // namespace halfstep::app
