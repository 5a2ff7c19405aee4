#include "halfstep/apps/cli/results.h"

#include <algorithm>
#include <regex>

#include "halfstep/apps/cli/ranks.h"
#include "halfstep/apps/data/folders.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"

namespace halfstep::app {
namespace {

namespace fs = std::filesystem;

/// An apostrophe keeps a spreadsheet from taking a text for a formula. A signed number needs none.
std::string csv_cell(const Json& value, char delimiter) {
  static const std::regex number(R"([-+]\d*\.?\d+([eE][-+]?\d+)?)");
  if (!value.is_string()) return value.is_null() ? "" : dump(value);
  std::string text = value;
  const std::size_t first = text.find_first_not_of(" \t\r\n");
  const bool is_formula = first != std::string::npos && first == text.find_first_of("=+-@");
  if (is_formula && (text.size() > 30 || !std::regex_match(text, number))) text.insert(0, 1, '\'');
  if (text.find_first_of({delimiter, ';', '"', '\n', '\r'}) == std::string::npos) return text;
  return '"' + std::regex_replace(text, std::regex("\""), "\"\"") + '"';
}

std::string csv_line(const std::vector<Json>& cells, char delimiter) {
  std::string line;
  for (const Json& cell : cells) line += csv_cell(cell, delimiter) + delimiter;
  line.back() = '\n';
  return line;
}

/// The input's, and then the results', with a number after any that is taken.
std::vector<std::string> column_names(const data::Table* input, const Json& results) {
  std::vector<std::string> names;
  const auto add = [&](const std::string& name) {
    std::string unique = name;
    for (int number = 2; std::ranges::count(names, unique) > 0; ++number) unique = fmt::format("{}_{}", name, number);
    names.push_back(unique);
  };
  for (std::size_t i = 0; input != nullptr && i < input->width; ++i) {
    add(input->names.empty() ? fmt::format("column_{}", i + 1) : input->names[i]);
  }
  for (const auto& [name, value] : results.items()) add(name);
  return names;
}

void refuse_to_overwrite(const fs::path& output, const fs::path& input) {
  std::error_code absent;
  refuse_if(fs::equivalent(output, input, absent), "--output would overwrite the input, " + input.string());
}

}  // namespace

ResultTable::ResultTable(const Flags& flags) : file_(flags.output) {
  if (!is_wanted()) return;
  refuse_if(!data::has_extension(file_, {".csv", ".tsv", ".jsonl"}),
            "--output must end in .csv, .tsv or .jsonl, got " + flags.output);
  refuse_to_overwrite(file_, flags.data);
  for (const std::string& input : flags.files) refuse_to_overwrite(file_, input);
  if (world().rank() > 0) return;
  detail::make_folder(fs::absolute(file_).parent_path());
  const detail::AtomicFile trial(file_);
}

std::string ResultTable::write(const data::Table* input) const {
  if (input != nullptr) refuse_to_overwrite(file_, input->file);  // It may have been found in a folder.
  const std::vector<std::string> names = column_names(input, rows_.empty() ? Json::object() : rows_[0].second);
  const char delimiter = data::has_extension(file_, {".tsv"}) ? '\t' : ',';
  const bool is_json = data::has_extension(file_, {".jsonl"});
  std::string text = is_json || names.empty() ? "" : csv_line({names.begin(), names.end()}, delimiter);
  for (const auto& [index, results] : rows_) {
    const data::Record own = input != nullptr ? input->rows[index] : data::Record();
    std::vector<Json> cells(names.size() - results.size());
    for (std::size_t i = 0; i < std::min(cells.size(), own.cells.size()); ++i) cells[i] = if_given(own.cells[i]);
    cells.insert(cells.end(), results.begin(), results.end());
    if (!is_json) {
      text += csv_line(cells, delimiter);
      continue;
    }
    // A record of JSON keeps its numbers and its nesting.
    Json record = own.json.empty() ? Json::object() : Json::parse(own.json);
    for (std::size_t i = own.json.empty() ? 0 : names.size() - results.size(); i < names.size(); ++i) {
      record[names[i]] = cells[i];
    }
    text += dump(record) + '\n';
  }
  if (world().rank() == 0) detail::write_file(file_, text);
  return fmt::format("Wrote {} rows to {}", rows_.size(), printable(file_.string()));
}

}  // namespace halfstep::app
