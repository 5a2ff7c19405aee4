#include "halfstep/apps/data/tables/table.h"

#include <algorithm>
#include <map>

#include "halfstep/apps/data/folders.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

namespace fs = std::filesystem;

bool is_filled(const std::optional<std::string>& cell) { return cell && !trimmed(*cell).empty(); }

fs::path without_gz(const fs::path& file) { return has_extension(file, {".gz"}) ? file.stem() : file.filename(); }

bool is_json_name(const fs::path& file) { return has_extension(without_gz(file), {".jsonl", ".json", ".ndjson"}); }

}  // namespace

std::size_t Record::filled() const { return std::ranges::count_if(cells, is_filled); }

std::size_t Table::first_wide_row() const {
  constexpr std::size_t longest_title = 10;
  for (std::size_t i = 0; i < std::min(rows.size(), longest_title + 1); ++i) {
    if (rows[i].filled() > 1) return i;
  }
  return 0;
}

void Table::start_at(std::size_t row, bool is_header) {
  if (row > 0) notes.push_back(fmt::format("{}: what stands above line {} is taken for a title", file, rows[row].line));
  if (is_header) {
    for (const auto& cell : rows[row].cells) names.emplace_back(trimmed(cell.value_or("")));
  }
  rows.erase(rows.begin(), rows.begin() + static_cast<std::ptrdiff_t>(row) + (is_header ? 1 : 0));
  require(!rows.empty(), "{}: it holds no row below its header", file);
  std::map<std::size_t, std::size_t> widths;
  for (const Record& record : rows) ++widths[record.cells.size()];
  if (widths.size() > 1) widths.erase(1);
  width =
      is_header ? names.size() : std::ranges::max_element(widths, {}, [](auto& entry) { return entry.second; })->first;
  for (const auto& [line, cells, json] : rows) {
    require(std::none_of(cells.data() + std::min(width, cells.size()), cells.data() + cells.size(), is_filled),
            "{}:{}: the row has {} cells, where the table has {} columns. Does an unquoted cell hold the delimiter?",
            file, line, cells.size(), width);
  }
}

std::optional<std::size_t> Table::find(const std::string& column) const {
  if (is_number(column) && std::stoul(column) - 1 < width) return std::stoul(column) - 1;
  for (const bool is_whole : {true, false}) {
    std::vector<std::size_t> found;
    for (std::size_t i = 0; i < names.size(); ++i) {
      const std::string name = ascii_lower(names[i]);
      if (is_whole ? name == ascii_lower(column) : name.ends_with('.' + ascii_lower(column))) found.push_back(i);
    }
    if (found.size() > 1) {
      fail("{}: several columns are named {}. Choose one by its number. {}", file, column, description());
    }
    if (found.size() == 1) return found[0];
  }
  return std::nullopt;
}

std::size_t Table::column(const std::string& flag, const std::string& column) const {
  const std::optional<std::size_t> found = find(column);
  if (!found) fail("{}: {} {} names no column. Give a name, or a number from 1. {}", file, flag, column, description());
  return *found;
}

std::vector<std::size_t> Table::usable_columns() const {
  std::vector<std::size_t> usable;
  for (std::size_t i = 0; i < width; ++i) {
    const auto fills_it = [i](const Record& row) { return i < row.cells.size() && is_filled(row.cells[i]); };
    if (names.empty() ? std::ranges::any_of(rows, fills_it) : !names[i].empty() && !names[i].starts_with("Unnamed: ")) {
      usable.push_back(i);
    }
  }
  return usable;
}

std::string Table::text(const Record& row, std::size_t column) const {
  const std::optional<std::string> cell = column < row.cells.size() ? row.cells[column] : std::nullopt;
  if (!cell) {
    fail("{}:{}: the row has {} cell{}, and none for {}", file, row.line, row.filled(), row.filled() == 1 ? "" : "s",
         name_of(column));
  }
  return std::string(trimmed(*cell));
}

std::string Table::name_of(std::size_t column) const {
  return names.empty() ? fmt::format("column {}", column + 1) : fmt::format("'{:.40}'", names[column]);
}

std::string Table::description() const {
  std::vector<std::string> first;
  for (const auto& cell : rows[0].cells) first.push_back(cell.value_or(""));
  return fmt::format("It has {} column{}{}, and its first row is: {}", width, width == 1 ? "" : "s",
                     names.empty() ? "" : " (" + list_of(names) + ")", list_of(first));
}

bool is_table_name(const fs::path& file) {
  return is_json_name(file) || has_extension(without_gz(file), {".csv", ".tsv", ".txt"});
}

std::string table_stem(const fs::path& file) { return lower_name(without_gz(file).stem()); }

Table read_table(const fs::path& file, const TableOptions& options) {
  require(!has_extension(file, {".xlsx", ".xls", ".ods", ".parquet", ".arrow", ".zip"}),
          "{}: it is not a text file. Save or unpack it as CSV, TSV or JSON Lines.", file.string());
  std::string text = read_text(file, options.encoding);
  const bool looks_like_json = trimmed(text).starts_with("{\"") || trimmed(text).starts_with("[{");
  Table table = is_json_name(file) || (!options.delimiter && looks_like_json)
                    ? parse_json_table(std::move(text), file.string(), options.keep_rows)
                    : parse_csv(text, file.string(), options);
  require(!table.rows.empty(), "{}: it holds no row", file.string());
  return table;
}

}  // namespace halfstep::data
