// t5 train, eval and generate.
#include <unistd.h>

#include <iostream>
#include <sstream>

#include "halfstep/apps/cli/curvature.h"
#include "halfstep/apps/cli/memory.h"
#include "halfstep/apps/cli/precision.h"
#include "halfstep/apps/cli/ranks.h"
#include "halfstep/apps/cli/results.h"
#include "halfstep/apps/cli/training.h"
#include "halfstep/apps/data/text/bleu.h"
#include "halfstep/apps/data/text/rouge.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/apps/t5/adapters.h"
#include "halfstep/apps/t5/new_characters.h"
#include "halfstep/apps/t5/text_data.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

constexpr std::int64_t inference_batch = 64;
constexpr std::int64_t pairs_shown = 5;

/// An answer for each of `chosen`. The batch counts sentences, whatever the beams.
std::vector<std::string> translate_all(const Translator& translator, const data::TokenRows& sources,
                                       const Examples& chosen, std::int64_t batch_size,
                                       const amp::MixedPrecision& amp) {
  std::map<std::int64_t, std::string> answers;
  const Examples order = by_length(chosen, [&](std::int64_t i) { return sources.length(i); });
  for_each_batch(order, batch_size, [&](const Examples& batch) {
    std::vector<std::string> texts = translator.translate(sources, batch, amp);
    for (std::size_t i = 0; i < batch.size(); ++i) answers[batch[i]] = std::move(texts[i]);
    if (answers.size() < order.size()) show_progress(fmt::format("generated {} of {}", answers.size(), order.size()));
  });
  std::vector<std::string> outputs;
  for (const std::int64_t i : chosen) outputs.push_back(std::move(answers[i]));
  return outputs;
}

std::string warn_of_chance(double exact, const std::vector<std::string>& references) {
  std::map<std::string, double> counts;
  for (const std::string& reference : references) ++counts[reference];
  const auto& [commonest, count] =
      *std::ranges::max_element(counts, {}, [](const auto& entry) { return entry.second; });
  if (exact > count || exact == static_cast<double>(references.size())) return "";
  return fmt::format(
      "The answers are no better than chance: {} of {} are right, and always answering '{:.60}' gets {}.", exact,
      references.size(), commonest, count);
}

/// Pairs that are scored, and so keep their texts.
struct ScoredPairs {
  ScoredPairs(std::vector<data::Pair> pairs, const Translator& translator)
      : texts(std::move(pairs)), tokens(translator.encode(texts)) {}

  /// Of the first few.
  std::vector<train::Sample> samples(const std::vector<std::string>& outputs) const {
    std::vector<train::Sample> list;
    for (std::int64_t i = 0; i < std::min(pairs_shown, std::ssize(texts)); ++i) {
      list.push_back({texts[i].source, texts[i].target, outputs[i]});
    }
    return list;
  }

  Tensor loss_of(const Translator& translator, const Examples& examples, Reduction reduction) const {
    const train::Batch batch = translator.batch(tokens, examples);
    return translator.model->loss(to(batch[0], translator.device()), to(batch[1], translator.device()),
                                  {.reduction = reduction});
  }

  /// With `answers`, it also gives those.
  train::Validation score(const Translator& translator, const Flags& flags, const amp::MixedPrecision& amp,
                          std::vector<std::string>* answers = nullptr) const {
    const Examples all = first_examples(std::ssize(texts));
    const Examples own = own_part(all);
    const std::int64_t batch_size = per_rank(flags.batch.value_or(inference_batch));
    double loss = 0;
    double terms = 0;
    for_each_batch(by_length(own, [&](std::int64_t i) { return tokens.length(i); }), batch_size,
                   [&](const Examples& examples) {
                     const Tensor losses = amp.run([&] { return loss_of(translator, examples, Reduction::none); });
                     loss += sum(cast(losses, float64)).item();
                   });
    const std::vector<std::string> outputs =
        join_parts(translate_all(translator, tokens.sources, own, batch_size, amp));
    loss = world().sum(loss);
    std::vector<std::string> references;
    double exact = 0;
    for (const std::int64_t i : all) {
      terms += static_cast<double>(tokens.targets.length(i));
      exact += data::trimmed(outputs[i]) == references.emplace_back(texts[i].target) ? 1 : 0;
    }
    if (answers != nullptr) *answers = outputs;
    const double bleu = data::bleu(outputs, references);
    const data::Rouge rouge = data::rouge(outputs, references);
    return {.loss = loss / terms,
            .examples = std::ssize(all),
            .measures = {{"bleu", bleu},
                         {"exact_match", exact / static_cast<double>(all.size())},
                         {"rouge1", rouge.one},
                         {"rouge2", rouge.two},
                         {"rougeL", rouge.longest}},
            .samples = samples(outputs),
            .warning = bleu < 1 ? warn_of_chance(exact, references) : ""};
  }

  std::vector<data::Pair> texts;
  TokenPairs tokens;
};

std::string prefix_for_data(const Flags& flags) { return uses_sample(flags) ? "translate English to German: " : ""; }

OptimizerDefaults t5_optimizer(const Flags& flags) {
  const bool from_nothing = flags.weights == "none";
  if (flags.optimizer.name == "sgd") return {from_nothing ? 0.1 : 0.03, 0, 1, 1};
  if (flags.optimizer.name == "adamw") return {flags.size == "tiny" || flags.lora.rank ? 1e-3 : 5e-4, 0.01, 1, 1};
  return {from_nothing ? 0.047 : 0.01, 0, 32, 1};
}

train::FitOptions t5_options(const Flags& flags, const Translator& translator, const TextData& texts) {
  const bool from_nothing = flags.weights == "none";
  const std::int64_t pairs = std::ssize(texts.train);
  return {.batch = (pairs < 1000 ? 8 : 16) * std::int64_t{from_nothing || pairs >= 20'000 ? 2 : 1},
          .epochs = from_nothing ? epochs_for(pairs, 1000, 10, 50) : epochs_for(pairs, 200, 3, 10),
          .steps = uses_sample(flags) ? std::optional(flags.size == "tiny" ? 1500 : 150) : std::nullopt,
          .validate_first = !from_nothing,
          .name = "t5",
          .unit = "pairs",
          .settings = {{"data", setting("the training data (--data)", fingerprint_of(texts.train))},
                       {"valid", setting("the validation data (--valid)", fingerprint_of(texts.validation))},
                       {"prefix", setting("--prefix", translator.prefix)},
                       {"max_length", setting("--max-length", translator.max_length)},
                       {"max_target_length", setting("--max-target-length", translator.max_target_length)},
                       {"label_smoothing", setting("--label-smoothing", flags.label_smoothing.value_or(0))},
                       {"size", setting("--size", if_given(flags.size))},
                       {"dropout", setting("--dropout", if_given(flags.dropout))}},
          .files = translator.files()};
}

Translator trained_translator(const Flags& flags, Device device, const std::string& prefix) {
  refuse_if(flags.weights == "none", "--weights must be a trained model here, not none");
  Translator translator = Translator::load(flags, flags.weights, prefix);
  translator.model->to(device);
  translator.model->eval();
  manual_seed(flags.seed);
  return translator;
}

/// The arguments, or else the lines of standard input.
std::vector<std::string> texts_to_answer(const Flags& flags) {
  std::vector<std::string> texts;
  for (const std::string& argument : flags.texts) {
    std::istringstream stream(argument);
    texts.push_back(data::read_text(stream, fmt::format("text {}", texts.size() + 1), flags.table.encoding));
  }
  if (!texts.empty()) return texts;
  if (isatty(STDIN_FILENO) != 0) say("Type one text on each line, then Ctrl-D.");
  const std::string input = data::read_text(std::cin, "standard input", flags.table.encoding);
  for (std::string_view rest = input; !rest.empty();) texts.emplace_back(data::take_line(rest));
  return texts;
}

}  // namespace

Output t5_train(const Flags& flags) {
  refuse_if(flags.size && flags.weights != "none", "--size shapes a model with no weights, so it needs --weights none");
  refuse_if(flags.lora.rank && flags.weights == "none",
            "--lora adapts trained weights, so it cannot have --weights none");
  const Device device = choose_device(flags.device);
  const train::RunFolder folder = claim_folder(flags, "t5");
  manual_seed(flags.seed);
  TextData texts = TextData::to_train(flags);
  const std::string weights = weights_to_load(flags, folder);
  Translator translator = weights == "none"
                              ? Translator::create(flags, texts.train)
                              : Translator::load(flags, weights, prefix_for_data(flags),
                                                 flags.lora.rank ? choose_dtype(flags.precision, device) : float32);
  prepare_adapter(flags, *translator.model);
  TokenPairs pairs = translator.encode(texts.train);
  // An adapter leaves the embedding as it is.
  const bool may_add = flags.weights != "none" && !flags.keep_vocabulary && !flags.lora.rank && !folder.has_state();
  if (may_add && add_missing_characters(translator, pairs)) pairs = translator.encode(texts.train);
  translator.columns = texts.columns;
  translator.generation.max_length = translator.max_target_length;
  const train::FitOptions options = t5_options(flags, translator, texts);
  texts.train = std::vector<data::Pair>();
  const ScoredPairs held_out(std::move(texts.validation), translator);
  texts.summary.add_notes(
      translator.notes_on(data::TokenLosses(pairs.sources.losses()) += held_out.tokens.sources.losses(),
                          data::TokenLosses(pairs.targets.losses()) += held_out.tokens.targets.losses()));
  nn::T5& model = *translator.model;
  model.to(device);

  const train::Dataset dataset{
      .size = pairs.sources.size(),
      .load = [&](const Examples& examples,
                  std::int64_t /*epoch*/) { return translator.batch(pairs, examples, device.is_cuda()); },
      .length = [&](std::int64_t example) { return pairs.length(example); },
      .terms = [&](std::int64_t example) { return pairs.targets.length(example); }};
  const auto loss = [&](const train::Batch& batch) {
    return model.loss(batch[0], batch[1], {.label_smoothing = flags.label_smoothing.value_or(0)});
  };
  const auto validate = [&](const amp::MixedPrecision& amp) { return held_out.score(translator, flags, amp); };
  const auto samples = [&](const amp::MixedPrecision& amp) {
    const Examples first = first_examples(std::min(pairs_shown, std::ssize(held_out.texts)));
    return held_out.samples(translator.translate(held_out.tokens.sources, first, amp));
  };
  return run_training({model, loss, dataset, texts.summary, validate, t5_optimizer(flags), options, translator.config(),
                       translator.promoted, samples},
                      folder, flags, device);
}

Output t5_eval(const Flags& flags) {
  ResultTable results(flags);
  const Device device = choose_device(flags.device);
  const Translator translator = trained_translator(flags, device, prefix_for_data(flags));
  const Precision precision(flags.precision, device, *translator.model, translator.promoted);
  TextData texts = TextData::to_score(flags, translator, "scored");
  const ScoredPairs scored(std::move(texts.validation), translator);
  texts.summary.add_notes(translator.notes_on(scored.tokens.sources.losses(), scored.tokens.targets.losses()));
  say(texts.summary.text());
  require_same_work(*translator.model, {{"data", setting("the data (--data)", fingerprint_of(scored.texts))},
                                        {"prefix", setting("--prefix", translator.prefix)},
                                        {"precision", setting("--precision", precision.name())},
                                        {"beams", setting("--beams", translator.generation.beams)}});
  if (!flags.precision.trace) hold_weights_once(*translator.model);
  limit_memory(flags, *translator.model, device);
  const NoGrad no_grad;
  std::vector<std::string> answers;
  Output output = output_of(scored.score(translator, flags, precision.amp(), &answers), texts.summary, flags);
  for (std::size_t i = 0; results.is_wanted() && i < answers.size(); ++i) {
    const auto& [source, target] = scored.texts[i];
    Json row = texts.table ? Json::object() : Json{{"source", source}, {"target", target}};
    row.update({{"prediction", answers[i]}, {"correct", data::trimmed(answers[i]) == target}});
    results.add(i, std::move(row));
  }
  if (results.is_wanted()) say(results.write(texts.table.get()));
  if (flags.precision.trace) {
    const Examples first = first_examples(std::min(std::ssize(scored.texts), flags.batch.value_or(inference_batch)));
    output.json["trace"] =
        show_trace(precision.amp().trace([&] { return scored.loss_of(translator, first, Reduction::mean); }));
  }
  return output;
}

Output t5_curvature(const Flags& flags) {
  check_curvature_flags(flags);
  const Device device = choose_device(flags.device);
  const Translator translator = trained_translator(flags, device, prefix_for_data(flags));
  const Precision precision(flags.precision, device, *translator.model, translator.promoted);
  const TextData texts = TextData::to_score(flags, translator, "to draw from");
  const TokenPairs pairs = translator.encode(texts.validation);
  say(texts.summary.text());
  limit_memory(flags, *translator.model, device);
  const auto batch_of = [&](const Examples& some) {
    const train::Batch batch = translator.batch(pairs, some);
    return train::Batch{to(batch[0], device), to(batch[1], device)};
  };
  const auto loss_of = [&](const train::Batch& batch) { return translator.model->loss(batch[0], batch[1]); };
  const auto terms_of = [&](std::int64_t example) { return pairs.targets.length(example); };
  return measure_curvature(
      {*translator.model, precision.amp(), pairs.sources.size(), 16, "pairs", batch_of, loss_of, terms_of}, flags);
}

Output t5_generate(const Flags& flags) {
  refuse_if(!flags.texts.empty() && !flags.data.empty(), "Give texts or --data, and not both.");
  ResultTable results(flags);
  const Device device = choose_device(flags.device);
  const Translator translator = trained_translator(flags, device, "");
  const Precision precision(flags.precision, device, *translator.model, translator.promoted);
  const TextData table = flags.data.empty() ? TextData() : TextData::to_answer(flags, translator);
  std::vector<std::string> texts = flags.data.empty() ? texts_to_answer(flags) : std::vector<std::string>();
  for (const data::Pair& pair : table.validation) texts.push_back(pair.source);
  if (!flags.data.empty()) say(table.summary.text());
  const data::TokenRows sources =
      translator.encode_sources(std::ssize(texts), [&](std::int64_t i) { return texts[i]; });
  for (const std::string& note : translator.notes_on(sources.losses(), {})) say(note);
  // An empty line gets an empty answer, so that the lines still correspond.
  Examples chosen = first_examples(sources.size());
  std::erase_if(chosen, [&](std::int64_t i) { return data::trimmed(texts[i]).empty(); });

  hold_weights_once(*translator.model);
  limit_memory(flags, *translator.model, device);
  const NoGrad no_grad;
  const std::vector<std::string> outputs =
      translate_all(translator, sources, chosen, flags.batch.value_or(inference_batch), precision.amp());
  std::vector<std::string> answers(texts.size());
  for (std::size_t i = 0; i < chosen.size(); ++i) answers[chosen[i]] = outputs[i];
  Output output{answers, ""};
  for (std::size_t i = 0; i < answers.size(); ++i) {
    output.text += (i == 0 ? "" : "\n") + printable(answers[i]);
    results.add(
        i, table.table ? Json{{"prediction", answers[i]}} : Json{{"source", texts[i]}, {"prediction", answers[i]}});
  }
  if (results.is_wanted()) output.text = results.write(table.table.get());
  return output;
}

}  // namespace halfstep::app
