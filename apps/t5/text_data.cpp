#include "halfstep/apps/t5/text_data.h"

#include "halfstep/apps/cli/flags/command_line.h"
#include "halfstep/apps/cli/training.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

std::string name_of_data(const Flags& flags) { return flags.data.empty() ? data::pairs_sample_name : flags.data; }

void describe(const std::string& role, const data::Pairs& read, DataSummary& summary) {
  const auto& [source, target] = read.pairs[0];
  summary.add_split(role, read.name, read.pairs.size(),
                    {{"source_columns", read.source_columns},
                     {"target_column", read.target_column},
                     {"example", {{"source", source}, {"target", target}}}},
                    fmt::format("source: {:.200}{}{:.200}", printable(source),
                                target.empty() ? "" : "\n    target: ", printable(target)));
  summary.add_notes(read.notes);
}

data::Pairs scored_part(data::PairSplits splits) {
  return std::move(splits.validation ? *splits.validation : splits.train);
}

/// With the validation pairs always there.
std::pair<data::Pairs, data::Pairs> open_splits(const Flags& flags) {
  data::PairSplits splits = data::open_pairs(name_of_data(flags), flags.table);
  if (!flags.valid.empty()) splits.validation = scored_part(data::open_pairs(flags.valid, flags.table));
  data::Pairs& train = splits.train;
  if (splits.validation) {
    require(train.source_columns != std::vector{splits.validation->target_column},
            "{}: its columns are in the other order than in {}. Choose with --source-column and --target-column.",
            splits.validation->name, train.name);
    return {std::move(train), std::move(*splits.validation)};
  }
  std::vector<data::Pair> all = std::exchange(train.pairs, {});
  require(all.size() >= 2, "{}: a single pair cannot serve both training and validation. Add more, or give --valid.",
          train.name);
  data::Pairs held_out{train.name + ", a tenth held out", {}, {}, train.source_columns, train.target_column};
  const train::Split split = train::hold_out(std::ssize(all), flags.seed);
  for (const std::int64_t i : split.train) train.pairs.push_back(std::move(all[i]));
  for (const std::int64_t i : split.validation) held_out.pairs.push_back(std::move(all[i]));
  return {std::move(train), std::move(held_out)};
}

template <class Open>
data::Pairs open_as_trained(const Flags& flags, std::map<std::string, std::string> columns, const Open& open) {
  data::PairOptions options = flags.table;
  if (!columns.empty() && (options.source + options.source_column + options.target_column).empty()) {
    options.source = columns["source"];
    options.source_column = columns["source_column"];
    options.target_column = columns["target_column"];
    try {
      return open(options);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): this table has other columns.
    }
  }
  return open(flags.table);
}

}  // namespace

bool uses_sample(const Flags& flags) { return name_of_data(flags) == data::pairs_sample_name; }

std::string fingerprint_of(const std::vector<data::Pair>& pairs) {
  return fmt::format("{} pairs with checksum {:08x}", pairs.size(), data::digest_of(pairs));
}

TextData TextData::to_train(const Flags& flags) {
  auto [train, validation] = open_splits(flags);
  TextData texts{.summary = DataSummary(name_of_data(flags))};
  describe("training", train, texts.summary);
  describe("validation", validation, texts.summary);
  // A number would mean nothing in another table.
  if (!train.target_column.empty() && !data::is_number(train.target_column)) {
    texts.columns = {{"target_column", train.target_column},
                     flags.table.source.empty() ? std::pair("source_column", train.source_columns[0])
                                                : std::pair("source", flags.table.source)};
  }
  texts.train = std::move(train.pairs);
  texts.validation = std::move(validation.pairs);
  return texts;
}

TextData TextData::to_score(const Flags& flags, const Translator& translator, const std::string& role) {
  const std::optional<Flags> run = flags.data.empty() ? flags_of_run("t5", flags.weights) : std::nullopt;
  const auto open = [&](const data::PairOptions& options) {
    return scored_part(data::open_pairs(name_of_data(flags), options));
  };
  data::Pairs scored = run ? open_splits(*run).second : open_as_trained(flags, translator.columns, open);
  if (run) require_own_validation(*run, fingerprint_of(scored.pairs));
  TextData texts{.summary = DataSummary(name_of_data(run.value_or(flags)))};
  describe(role, scored, texts.summary);
  texts.validation = std::move(scored.pairs);
  texts.table = scored.table;
  return texts;
}

TextData TextData::to_answer(const Flags& flags, const Translator& translator) {
  data::Pairs read = open_as_trained(flags, translator.columns, [&](const data::PairOptions& options) {
    return data::read_sources(flags.data, options);
  });
  TextData texts{.summary = DataSummary(flags.data), .table = read.table};
  describe("answered", read, texts.summary);
  texts.validation = std::move(read.pairs);
  return texts;
}

}  // namespace halfstep::app
