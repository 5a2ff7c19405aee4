#include "halfstep/apps/data/text/pairs.h"

#include <zlib.h>

#include <algorithm>
#include <functional>

#include "halfstep/apps/data/folders.h"
#include "halfstep/apps/data/text/columns.h"
#include "halfstep/apps/data/text/number_sample.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

namespace fs = std::filesystem;

void note_columns(const Table& table, const Columns& columns, Pairs& pairs) {
  const auto key_of = [&](std::size_t i) { return table.names.empty() ? std::to_string(i + 1) : table.names[i]; };
  std::vector<std::string> sources;
  std::vector<std::string> unused;
  for (const std::size_t i : columns.source.columns) {
    pairs.source_columns.push_back(key_of(i));
    sources.push_back(table.name_of(i));
  }
  if (columns.target) pairs.target_column = key_of(*columns.target);
  for (const std::size_t i : table.usable_columns()) {
    if (i != columns.target && std::ranges::count(columns.source.columns, i) == 0) unused.push_back(table.name_of(i));
  }
  pairs.notes.push_back(fmt::format("{}: the source is {}{}{}{}", table.file, list_of(sources),
                                    columns.target ? " and the target " + table.name_of(*columns.target) : "",
                                    table.names.empty() ? "; no row is taken for a header" : "",
                                    unused.empty() ? "" : "; not used: " + list_of(unused)));
}

}  // namespace

std::uint32_t digest_of(const std::vector<Pair>& pairs) {
  uLong digest = 0;
  for (const Pair& pair : pairs) {
    for (const std::string* text : {&pair.source, &pair.target}) {
      digest = crc32_z(digest, reinterpret_cast<const Bytef*>(text->c_str()), text->size() + 1);
    }
  }
  return digest;
}

Pairs read_pairs(const fs::path& file, const PairOptions& options) {
  Table table = read_table(file, {options.encoding, options.delimiter, options.quoted, options.keep_rows});
  const Columns columns = choose_columns(table, options, /*needs_target=*/true);
  Pairs result{.name = table.file, .notes = table.notes};
  note_columns(table, columns, result);
  std::vector<std::size_t> incomplete;
  std::vector<Record> kept;
  for (Record& record : table.rows) {
    Record row = std::move(record);
    Pair pair{columns.source.fill(table, row), table.text(row, columns.target.value_or(0))};
    if (pair.source.empty() || pair.target.empty()) {
      incomplete.push_back(row.line);
      continue;
    }
    result.pairs.push_back(std::move(pair));
    if (options.keep_rows) kept.push_back(std::move(row));
  }
  require(!result.pairs.empty(), "{}: it holds no row with both a source and a target", table.file);
  if (!incomplete.empty()) {
    result.notes.push_back(fmt::format("{}: rows with an empty source or target are left out: {}, from line {} on",
                                       table.file, incomplete.size(), incomplete[0]));
  }
  table.rows = std::move(kept);
  if (options.keep_rows) result.table = std::make_shared<Table>(std::move(table));
  return result;
}

Pairs read_sources(const fs::path& file, const PairOptions& options) {
  // In plain text, commas part no columns.
  const std::optional<char> delimiter =
      has_extension(file, {".txt"}) ? options.delimiter.value_or('\t') : options.delimiter;
  const auto table =
      std::make_shared<Table>(read_table(file, {options.encoding, delimiter, options.quoted, options.keep_rows}));
  const Columns columns = choose_columns(*table, options, /*needs_target=*/false);
  Pairs result{.name = table->file, .notes = table->notes, .table = table};
  note_columns(*table, columns, result);
  for (const Record& row : table->rows) result.pairs.push_back({columns.source.fill(*table, row), ""});
  return result;
}

PairSplits open_pairs(const fs::path& path, const PairOptions& options) {
  if (path == pairs_sample_name) return number_sample();
  if (!fs::is_directory(path)) return {read_pairs(path, options)};
  std::vector<fs::path> files = entries_of(path);
  std::erase_if(files, std::not_fn(is_table_name));
  const auto [train, validation] = find_splits(files, table_stem);
  if (!train) {
    fail("{}: it has no file named train.tsv, train.csv or train.jsonl. Give --data the file itself. It has: {}",
         path.string(), names_of(entries_of(path)));
  }
  std::erase(files, train);
  std::erase(files, validation);
  require(std::ranges::count(files, table_stem(*train), table_stem) == 0,
          "{}: it has several files named {}. Choose with --data FILE and --valid FILE.", path.string(),
          table_stem(*train));
  PairSplits splits{read_pairs(*train, options)};
  if (validation) splits.validation = read_pairs(*validation, options);
  if (!files.empty()) splits.train.notes.push_back(fmt::format("{}: not used: {}", path.string(), names_of(files)));
  return splits;
}

}  // namespace halfstep::data
