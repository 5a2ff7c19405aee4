// t5 train, eval and generate.
#include <unistd.h>

#include <iostream>
#include <sstream>

#include "halfstep/apps/data/bleu.h"
#include "halfstep/apps/data/text_file.h"
#include "halfstep/apps/interrupt.h"
#include "halfstep/apps/precision.h"
#include "halfstep/apps/ranks.h"
#include "halfstep/apps/terminal.h"
#include "halfstep/apps/training.h"
#include "halfstep/apps/translator.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

constexpr std::int64_t inference_batch = 64;
constexpr std::int64_t pairs_shown = 5;

/// An answer for each of `chosen`. The batch counts sentences, whatever the beams.
std::vector<std::string> translate_all(const Translator& translator, const data::TokenRows& sources,
                                       const Order& chosen, std::int64_t batch_size, std::int64_t beams,
                                       const amp::MixedPrecision& amp) {
  std::map<std::int64_t, std::string> answers;
  const Order order = by_length(chosen, [&](std::int64_t i) { return sources.length(i); });
  for_each_batch(order, batch_size, [&](Examples batch) {
    check_interrupt();
    std::vector<std::string> texts = translator.translate(sources, batch, beams, amp);
    for (std::size_t i = 0; i < batch.size(); ++i) answers[batch[i]] = std::move(texts[i]);
    if (answers.size() < order.size()) show_progress(fmt::format("generated {} of {}", answers.size(), order.size()));
  });
  std::vector<std::string> outputs;
  for (const std::int64_t i : chosen) outputs.push_back(std::move(answers[i]));
  return outputs;
}

/// Pairs that are scored, and so keep their texts.
struct ScoredPairs {
  ScoredPairs(std::vector<data::Pair> pairs, const Translator& translator)
      : texts(std::move(pairs)), tokens(translator.encode(texts)) {}

  /// Of the first few.
  Json samples(const std::vector<std::string>& outputs) const {
    Json list = Json::array();
    for (std::int64_t i = 0; i < std::min(pairs_shown, std::ssize(texts)); ++i) {
      list.push_back({{"source", texts[i].source}, {"target", texts[i].target}, {"output", outputs[i]}});
    }
    return list;
  }

  Validation score(const Translator& translator, const Flags& flags, const amp::MixedPrecision& amp) const {
    const Order all = plain_order(std::ssize(texts));
    const Order own(own_part(all).begin(), own_part(all).end());
    const std::int64_t batch_size = per_rank(flags.batch.value_or(inference_batch));
    double loss = 0;
    double terms = 0;
    for_each_batch(
        by_length(own, [&](std::int64_t i) { return tokens.length(i); }), batch_size, [&](Examples examples) {
          check_interrupt();
          const Batch batch = translator.batch(tokens, examples).on(translator.device());
          const Tensor losses = amp.run(
              [&] { return translator.model->loss(batch.inputs, batch.targets, {.reduction = Reduction::none}); });
          loss += sum(cast(losses, float64)).item();
        });
    const std::vector<std::string> outputs =
        join_parts(translate_all(translator, tokens.sources, own, batch_size, flags.beams, amp));
    loss = world().sum(loss);
    std::vector<std::string> references;
    double exact = 0;
    for (const std::int64_t i : all) {
      terms += static_cast<double>(tokens.targets.length(i));
      exact += data::trimmed(outputs[i]) == references.emplace_back(texts[i].target) ? 1 : 0;
    }
    return {{{"loss", loss / terms},
             {"bleu", data::bleu(outputs, references)},
             {"exact_match", exact / static_cast<double>(all.size())},
             {"examples", all.size()}},
            {{"samples", samples(outputs)}}};
  }

  std::vector<data::Pair> texts;
  TokenPairs tokens;
};

bool uses_sample(const Flags& flags) { return flags.data.empty() || flags.data == data::pairs_sample_name; }

data::PairSplits open_texts(const std::string& path, const Flags& flags) {
  data::PairSplits splits = data::open_pairs(path.empty() ? data::pairs_sample_name : path, flags.table);
  for (const std::string& note : splits.train.notes) say(note);
  for (const std::string& note : splits.validation ? splits.validation->notes : std::vector<std::string>()) say(note);
  return splits;
}

std::vector<data::Pair> scored_part(data::PairSplits splits) {
  return std::move(splits.validation ? splits.validation->pairs : splits.train.pairs);
}

struct TextData {
  explicit TextData(const Flags& flags) {
    data::PairSplits splits = open_texts(flags.data, flags);
    if (!flags.valid.empty() || splits.validation) {
      train = std::move(splits.train.pairs);
      validation = scored_part(flags.valid.empty() ? std::move(splits) : open_texts(flags.valid, flags));
      return;
    }
    std::vector<data::Pair>& all = splits.train.pairs;
    const Split split = hold_out(std::ssize(all), flags.seed, splits.train.name);
    for (const std::int64_t i : split.train) train.push_back(std::move(all[i]));
    for (const std::int64_t i : split.validation) validation.push_back(std::move(all[i]));
  }

  std::vector<data::Pair> train;
  std::vector<data::Pair> validation;
};

std::string prefix_for_data(const Flags& flags) { return uses_sample(flags) ? "translate English to German: " : ""; }

std::string describe_pairs(const std::vector<data::Pair>& pairs) {
  return fmt::format("{} pairs with checksum {:08x}", pairs.size(), data::digest_of(pairs));
}

class TextTask final : public Task {
 public:
  TextTask(const Flags& flags, const std::string& weights, Device device, TextData data)
      : flags_(flags),
        device_(device),
        translator_(weights == "none" ? Translator::create(flags, data.train)
                                      : Translator::load(flags, weights, prefix_for_data(flags))),
        description_(describe_pairs(data.train)),
        train_(translator_.encode(data.train)),
        validation_(std::move(data.validation), translator_) {
    translator_.report(data::TokenLosses(train_.sources.losses()) += validation_.tokens.sources.losses(),
                       data::TokenLosses(train_.targets.losses()) += validation_.tokens.targets.losses());
    translator_.model->to(device);
  }

  nn::Module& model() override { return *translator_.model; }
  std::int64_t training_examples() const override { return train_.sources.size(); }
  std::int64_t length_of(std::int64_t example) const override { return train_.length(example); }
  std::vector<std::string> promoted() const override { return translator_.promoted; }
  Batch load(Examples examples, std::int64_t /*epoch*/) const override {
    return translator_.batch(train_, examples, device_.is_cuda());
  }
  Validation validate(const amp::MixedPrecision& amp) override { return validation_.score(translator_, flags_, amp); }
  Json config() const override { return translator_.config(); }
  void save_beside_weights(const std::filesystem::path& folder) const override { translator_.tokenizer.save(folder); }

  Tensor loss(const Batch& batch) override {
    return translator_.model->loss(batch.inputs, batch.targets, {.label_smoothing = flags_.label_smoothing});
  }

  std::int64_t count_terms(Examples examples) const override {
    std::int64_t tokens = 0;
    for (const std::int64_t example : examples) tokens += train_.targets.length(example);
    return tokens;
  }

  Json samples(const amp::MixedPrecision& amp) override {
    const Order first = plain_order(std::min(pairs_shown, std::ssize(validation_.texts)));
    return validation_.samples(translator_.translate(validation_.tokens.sources, first, flags_.beams, amp));
  }

  Json settings() const override {
    return {{"the training data (--data)", description_},
            {"the validation data (--valid)", describe_pairs(validation_.texts)},
            {"--prefix", translator_.prefix},
            {"--max-length", translator_.max_length},
            {"--max-target-length", translator_.max_target_length},
            {"--size", if_given(flags_.size)},
            {"--dropout", if_given(flags_.dropout)}};
  }

 private:
  const Flags& flags_;
  Device device_;
  Translator translator_;
  std::string description_;
  TokenPairs train_;
  ScoredPairs validation_;
};

TrainingDefaults t5_defaults(const Flags& flags) {
  const bool from_nothing = flags.weights == "none";
  const bool is_tiny = flags.size == "tiny";
  TrainingDefaults defaults{"t5", "pairs", from_nothing ? 32 : 16, from_nothing ? 10 : 3, {}};
  if (uses_sample(flags)) defaults.steps = is_tiny ? 1500 : 150;
  if (flags.optimizer.name == "sgd") defaults.optimizer = {from_nothing ? 0.1 : 0.01, 0};
  if (flags.optimizer.name == "adamw") defaults.optimizer = {is_tiny ? 1e-3 : 5e-4, 0.01};
  if (flags.optimizer.name == "adahessian") defaults.optimizer = {from_nothing ? 0.047 : 0.005, 0, 32};
  return defaults;
}

Translator trained_translator(const Flags& flags, Device device, const std::string& prefix) {
  refuse_if(flags.weights == "none", "--weights must be a trained model here, not none");
  Translator translator = Translator::load(flags, flags.weights, prefix);
  translator.model->to(device);
  translator.model->eval();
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
  const Device device = choose_device(flags.device);
  RunFolder folder(flags, "t5");
  manual_seed(flags.seed);
  TextTask task(flags, weights_to_load(flags, folder), device, TextData(flags));
  return train(task, device, folder, flags, t5_defaults(flags));
}

Output t5_eval(const Flags& flags) {
  const Device device = choose_device(flags.device);
  std::vector<data::Pair> pairs = scored_part(open_texts(flags.data, flags));
  const Translator translator = trained_translator(flags, device, prefix_for_data(flags));
  const Precision precision(flags.precision, device, *translator.model, translator.promoted);
  const ScoredPairs scored(std::move(pairs), translator);
  translator.report(scored.tokens.sources.losses(), scored.tokens.targets.losses());
  require_same_work(*translator.model, {{"the data (--data)", describe_pairs(scored.texts)},
                                        {"--prefix", translator.prefix},
                                        {"--precision", precision.name()},
                                        {"--beams", flags.beams}});
  const NoGrad no_grad;
  const Json result = scored.score(translator, flags, precision.amp()).score;
  Output output{result, describe_score(result)};
  if (flags.precision.trace) {
    const Order first = plain_order(std::min(std::ssize(scored.texts), flags.batch.value_or(inference_batch)));
    const Batch batch = translator.batch(scored.tokens, first).on(device);
    output.json["trace"] =
        show_trace(precision.amp().trace([&] { return translator.model->loss(batch.inputs, batch.targets); }));
  }
  return output;
}

Output t5_generate(const Flags& flags) {
  const Device device = choose_device(flags.device);
  const Translator translator = trained_translator(flags, device, "");
  const Precision precision(flags.precision, device, *translator.model, translator.promoted);
  const std::vector<std::string> texts = texts_to_answer(flags);
  const data::TokenRows sources =
      translator.encode_sources(std::ssize(texts), [&](std::int64_t i) { return texts[i]; });
  translator.report(sources.losses(), {});
  // An empty line gets an empty answer, so that the lines still correspond.
  Order chosen = plain_order(sources.size());
  std::erase_if(chosen, [&](std::int64_t i) { return data::trimmed(texts[i]).empty(); });

  const NoGrad no_grad;
  const std::vector<std::string> outputs =
      translate_all(translator, sources, chosen, flags.batch.value_or(inference_batch), flags.beams, precision.amp());
  std::vector<std::string> answers(texts.size());
  for (std::size_t i = 0; i < chosen.size(); ++i) answers[chosen[i]] = outputs[i];
  Output output{answers, ""};
  for (const std::string& answer : answers) output.text += printable(answer) + '\n';
  if (!answers.empty()) output.text.pop_back();
  return output;
}

}  // namespace halfstep::app
