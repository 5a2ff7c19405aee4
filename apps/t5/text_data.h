// The pairs that a command trains or scores on.
#pragma once

#include "halfstep/apps/cli/data_summary.h"
#include "halfstep/apps/t5/translator.h"

namespace halfstep::app {

bool uses_sample(const Flags& flags);

/// Runs store this, so it can never change.
std::string fingerprint_of(const std::vector<data::Pair>& pairs);

struct TextData {
  static TextData to_train(const Flags& flags);
  /// It has only `validation`. With no --data, that is the run's own, or for other weights the sample's. Columns that
  /// no flag names are those that the model was trained on, if the table has them.
  static TextData to_score(const Flags& flags, const Translator& translator, const std::string& role);

  /// The same for `generate --data`, whose pairs have no targets.
  static TextData to_answer(const Flags& flags, const Translator& translator);

  std::vector<data::Pair> train = {};
  std::vector<data::Pair> validation = {};
  DataSummary summary = DataSummary();
  /// As in `Translator`.
  std::map<std::string, std::string> columns = {};
  /// If results are to be written beside it, and the pairs are all of a table.
  std::shared_ptr<const data::Table> table = {};
};

}  // namespace halfstep::app
