// Pairs of texts from CSV, TSV and JSON files. docs/data.md says which forms are read.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep::data {

struct Table;

struct Pair {
  std::string source;
  std::string target;

  friend bool operator==(const Pair&, const Pair&) = default;
};

struct Pairs {
  /// For messages.
  std::string name;
  std::vector<Pair> pairs = {};
  /// What the user should know of how the file was read: the columns chosen, and what was left out.
  std::vector<std::string> notes = {};
  /// The names or numbers of the columns that were chosen.
  std::vector<std::string> source_columns = {};
  std::string target_column = {};
  /// For the program's own use: with `keep_rows`, the table, with a row for each pair.
  std::shared_ptr<const Table> table = {};
};

struct PairOptions {
  /// A name in any letter case, or a number from 1. By default the usual names, or the only two columns.
  std::string source_column = {};
  std::string target_column = {};
  std::string encoding = "UTF-8";
  /// By default, whichever of tab, comma and semicolon fits.
  std::optional<char> delimiter = {};
  /// Whether quotes enclose cells. By default they do, but for a TSV file whose quotes no program would have written.
  std::optional<bool> quoted = {};
  /// In place of `source_column`, a text with columns in braces: "question: {question} context: {context}".
  std::string source = {};
  bool keep_rows = false;
};

/// Changes if any text does.
std::uint32_t digest_of(const std::vector<Pair>& pairs);

Pairs read_pairs(const std::filesystem::path& file, const PairOptions& options = {});

/// The same for a table that may have no targets. Every row gives a pair, whose target is empty.
Pairs read_sources(const std::filesystem::path& file, const PairOptions& options = {});

struct PairSplits {
  Pairs train;
  std::optional<Pairs> validation = {};
};

/// The name by which `open_pairs` knows the built-in sample: English and German sentences with numbers in words.
inline constexpr const char* pairs_sample_name = "numbers-sample";

/// Opens a file, which is `train`; a folder with files named train and valid; or the sample.
PairSplits open_pairs(const std::filesystem::path& path, const PairOptions& options = {});

}  // namespace halfstep::data
