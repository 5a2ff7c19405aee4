#include "halfstep/apps/data/text/pairs.h"

#include <zlib.h>

#include <algorithm>

#include "halfstep/apps/data/folders.h"
#include "halfstep/apps/data/text/pair_readers.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

namespace fs = std::filesystem;

bool is_named_json(const fs::path& file) { return has_extension(file, {".jsonl", ".json", ".ndjson"}); }

}  // namespace

void PairCollector::note(const std::string& text) { result_.notes.push_back(name() + ": " + text); }

void PairCollector::note_columns(std::string_view source, std::string_view target) {
  note(
      fmt::format("the source is '{:.40}' and the target '{:.40}' (--source-column, --target-column)", source, target));
}

void PairCollector::add(std::size_t line, std::string_view source, std::string_view target) {
  if (trimmed(source).empty() || trimmed(target).empty()) {
    if (incomplete_++ == 0) first_incomplete_ = line;
    return;
  }
  result_.pairs.push_back({std::string(trimmed(source)), std::string(trimmed(target))});
}

Pairs PairCollector::finish() {
  require(!result_.pairs.empty(), "{}: it holds no row with both a source and a target", name());
  if (incomplete_ > 0) {
    note(fmt::format("rows with an empty source or target are left out: {}, from line {} on", incomplete_,
                     first_incomplete_));
  }
  return std::move(result_);
}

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
  require(!has_extension(file, {".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".gz", ".zip"}),
          "{}: it is not a text file. Save or unpack it as CSV, TSV or JSON Lines.", file.string());
  const std::string text = read_text(file, options.encoding);
  PairCollector collector(file.string());
  const bool is_json = is_named_json(file) || (!options.delimiter && trimmed(text).starts_with("{\""));
  (is_json ? read_json_pairs : read_table_pairs)(text, options, collector);
  return collector.finish();
}

PairSplits open_pairs(const fs::path& path, const PairOptions& options) {
  if (path == pairs_sample_name) return number_sample();
  if (!fs::is_directory(path)) return {read_pairs(path, options)};
  std::vector<fs::path> files = entries_of(path);
  std::erase_if(files, [](const fs::path& file) {
    return !is_named_json(file) && !has_extension(file, {".csv", ".tsv", ".txt"});
  });
  const auto [train, validation] = find_splits(files, [](const fs::path& file) { return lower_name(file.stem()); });
  if (!train) {
    fail("{}: it has no file named train.tsv, train.csv or train.jsonl. Give --data the file itself.", path.string());
  }
  return {read_pairs(*train, options), validation ? std::optional(read_pairs(*validation, options)) : std::nullopt};
}

}  // namespace halfstep::data
