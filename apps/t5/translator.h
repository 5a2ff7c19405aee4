#pragma once

#include <memory>
#include <string>
#include <vector>

#include "halfstep/apps/cli/commands.h"
#include "halfstep/apps/cli/examples.h"
#include "halfstep/apps/data/text/pairs.h"
#include "halfstep/apps/data/text/token_rows.h"
#include "halfstep/nn/models/t5.h"

namespace halfstep::app {

struct TokenPairs {
  std::int64_t length(std::int64_t example) const { return std::max(sources.length(example), targets.length(example)); }

  data::TokenRows sources;
  data::TokenRows targets;
};

/// A T5 with what it takes to use it: its tokenizer, and how its texts are prepared. Flags override what a run saved.
struct Translator {
  /// `prefix` is for weights that no run of ours has saved one with. An adapter is put on its base model.
  static Translator load(const Flags& flags, const std::string& weights, const std::string& prefix = "",
                         DType linear_dtype = float32);
  /// From random weights, with a vocabulary that is learnt from `pairs`.
  static Translator create(const Flags& flags, const std::vector<data::Pair>& pairs);

  data::TokenRows encode_sources(std::int64_t count, const std::function<std::string(std::int64_t)>& text) const;
  TokenPairs encode(const std::vector<data::Pair>& pairs) const;
  /// On what was cut or unknown.
  std::vector<std::string> notes_on(const data::TokenLosses& sources, const data::TokenLosses& targets) const;

  Device device() const { return model->parameters()[0].device(); }
  /// On the CPU. `rounded` is as for `TokenRows::batch`.
  train::Batch batch(const TokenPairs& pairs, const Examples& examples, bool rounded = false) const;
  /// One batch.
  std::vector<std::string> translate(const data::TokenRows& sources, const Examples& examples,
                                     const amp::MixedPrecision& amp) const;

  Json config() const;
  /// The others that go beside the weights, by their names.
  std::map<std::string, std::string> files() const;

  std::unique_ptr<nn::T5> model;
  data::Tokenizer tokenizer;
  std::string prefix = {};
  std::int64_t max_length = 512;
  std::int64_t max_target_length = 256;
  /// Until the flags are applied, a length of 0 stands for `max_target_length`.
  nn::GenerateOptions generation = {.max_length = 0};
  std::string added_characters = {};
  /// Of the table that it was trained on: the values of --source, --source-column and --target-column.
  std::map<std::string, std::string> columns = {};
  std::vector<std::string> promoted = {};
};

}  // namespace halfstep::app
