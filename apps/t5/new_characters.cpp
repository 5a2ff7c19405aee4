#include "halfstep/apps/t5/new_characters.h"

#include <fmt/format.h>

#include <bit>
#include <set>

#include "halfstep/apps/data/text/text_file.h"

namespace halfstep::app {
namespace {

std::vector<std::string> characters_in(const data::TokenLosses& losses) {
  std::set<std::string> all;
  for (const auto& [run, count] : losses.unknown) {
    for (std::size_t at = 0, size = 0; at < run.size(); at += size) {
      size = std::max(std::countl_one(static_cast<unsigned char>(run[at])), 1);
      all.insert(run.substr(at, size));
    }
  }
  return {all.begin(), all.end()};
}

/// Fine-tuning barely moves an embedding, so a row must start well. The model has learnt to give the unknown token
/// where the character belongs, and a related letter, or else noise, sets it apart from the others.
Tensor new_row(const Tensor& rows, const data::Tokenizer& tokenizer, const std::string& character) {
  constexpr std::int64_t unknown_id = 2;
  const Tensor unknown = select(rows, 0, unknown_id);
  const data::Encoded relative = tokenizer.encode(data::case_folded(character));
  const bool has_relative = relative.unknown.empty() && relative.ids.size() > 1;
  const Tensor other = has_relative ? select(rows, 0, relative.ids.end()[-2]) : randn(unknown.shape());
  return unknown + other * (norm(unknown) / (norm(other) + 1e-12));
}

}  // namespace

bool add_missing_characters(Translator& translator, const TokenPairs& tokens) {
  const std::vector<std::string> characters =
      characters_in(data::TokenLosses(tokens.sources.losses()) += tokens.targets.losses());
  if (characters.empty()) return false;
  if (const std::int64_t count = tokens.targets.losses().mostly_unknown; count > 0) {
    say(fmt::format(
        "Targets that are mostly characters which this model has never seen: {}. They are added, but a model of "
        "that language, or --weights none, will do better.",
        count));
  }
  const NoGrad no_grad;
  nn::T5Options options = translator.model->options();
  const std::int64_t first = translator.tokenizer.size();
  StateDict weights;
  for (const auto& [name, parameter] : translator.model->named_parameters()) weights[name] = detach(parameter);
  translator.model.reset();
  for (const char* name : {"shared.weight", "lm_head.weight"}) {
    if (!weights.contains(name)) continue;
    const Tensor rows = weights[name];
    std::vector<Tensor> parts = {slice(rows, 0, 0, first)};
    for (const std::string& character : characters) {
      parts.push_back(unsqueeze(new_row(rows, translator.tokenizer, character), 0));
    }
    parts.push_back(slice(rows, 0, first + std::ssize(characters)));  // Google's models have 28 rows to spare.
    weights[name] = cat(parts, 0);
    options.vocab_size = weights[name].size(0);
  }
  translator.model = nn::T5::from_weights(options, std::move(weights));
  translator.tokenizer = translator.tokenizer.with_pieces(characters);
  for (const std::string& character : characters) translator.added_characters += character;
  empty_cache();
  return true;
}

}  // namespace halfstep::app
