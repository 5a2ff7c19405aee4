// A CSV, TSV or JSON file as rows of texts. What its columns mean is for its user to say.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "halfstep/apps/data/tables/table_options.h"

namespace halfstep::data {

struct Record {
  /// For JSON that is not in lines, its place among the records.
  std::size_t line = 0;
  /// A cell that the row lacks has no value.
  std::vector<std::optional<std::string>> cells = {};
  /// With `keep_rows`, the text of a JSON record that is an object.
  std::string json = {};

  std::size_t filled() const;
};

struct Table {
  /// The first row with two cells, which is below any title, or 0.
  std::size_t first_wide_row() const;
  /// Drops the rows above `row`, and takes that one for the names if it is the header. It throws for a row that has
  /// more cells than the table has columns. A JSON file that has keys needs no such call.
  void start_at(std::size_t row, bool is_header);

  /// By a number from 1, a name in any letter case, or the last part of a nested key.
  std::optional<std::size_t> find(const std::string& column) const;
  /// The same, for a column that `flag` asks for, and so must be there.
  std::size_t column(const std::string& flag, const std::string& column) const;
  /// Not pandas' index, which has no name, nor the empty columns at a spreadsheet's edge.
  std::vector<std::size_t> usable_columns() const;
  /// Without spaces around it. It throws if the row has no such cell.
  std::string text(const Record& row, std::size_t column) const;

  /// For messages: its name, or else its number.
  std::string name_of(std::size_t column) const;
  /// For messages: the columns and the first row.
  std::string description() const;

  std::string file;
  /// Empty if there is no header.
  std::vector<std::string> names = {};
  std::size_t width = 0;
  std::vector<Record> rows = {};
  std::vector<std::string> notes = {};
};

/// By its extension, which .gz may follow.
bool is_table_name(const std::filesystem::path& file);
/// In lower case, without those extensions.
std::string table_stem(const std::filesystem::path& file);

/// It throws if there is no row.
Table read_table(const std::filesystem::path& file, const TableOptions& options);
Table parse_csv(std::string_view text, const std::string& file, const TableOptions& options);
Table parse_json_table(std::string text, const std::string& file, bool keep_rows);

}  // namespace halfstep::data
