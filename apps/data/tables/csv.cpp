#include "halfstep/apps/data/tables/csv.h"

#include <algorithm>
#include <set>

#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

constexpr std::size_t most_columns = 16384;  // As in a spreadsheet.

bool has_any(const Cell& cell, std::string_view characters) {
  return cell.text.find_first_of(characters) != std::string::npos;
}

/// Whether, below any title, every line has the same number of cells.
bool lines_are_even(std::string_view text) {
  std::set<std::size_t> widths;
  RowReader reader(text, {'\t', false});
  for (Row row; reader.next(row);) {
    if (row.width() > 1 || !widths.empty()) widths.insert(row.width());
  }
  return widths.size() == 1;
}

}  // namespace

std::size_t Row::filled() const {
  return std::ranges::count_if(cells, [](const Cell& cell) { return !trimmed(cell.text).empty(); });
}

std::size_t Row::width() const {
  std::size_t count = cells.size();
  while (count > 0 && trimmed(cells[count - 1].text).empty()) --count;
  return count;
}

bool RowReader::next(Row& row) {
  while (!rest_.empty()) {
    row = {line_};
    read_cell(row);
    while (row.fault.empty() && rest_.starts_with(dialect_.delimiter)) {
      rest_.remove_prefix(1);
      read_cell(row);
      if (row.cells.size() > most_columns) row.fault = fmt::format("the row has over {} cells", most_columns);
    }
    if (!row.fault.empty()) rest_ = {};
    take_line(rest_);
    ++line_;
    if (row.filled() > 0 || !row.fault.empty()) return true;
  }
  return false;
}

void RowReader::read_cell(Row& row) {
  const std::size_t indent = std::min(rest_.find_first_not_of(' '), rest_.size());
  const bool is_quoted = dialect_.quoted && rest_.substr(indent).starts_with('"');
  if (is_quoted) {
    rest_.remove_prefix(indent + 1);
    read_quoted(row);
  }
  const auto ends_cell = [&](char c) { return c == dialect_.delimiter || c == '\n' || c == '\r'; };
  const std::string_view plain(rest_.begin(), std::ranges::find_if(rest_, ends_cell));
  rest_.remove_prefix(plain.size());
  if (plain.size() > longest_cell) {
    row.fault = fmt::format("a cell is longer than the limit of {} MiB. Is it a table?", longest_cell >> 20);
  } else if (!is_quoted) {
    row.cells.push_back({std::string(plain)});
  } else if (row.fault.empty() && !trimmed(plain).empty()) {
    row.fault = "a quoted cell goes on after its closing quote. A quote inside a cell must be doubled";
  }
}

void RowReader::read_quoted(Row& row) {
  std::string& text = row.cells.emplace_back(Cell{"", true}).text;
  for (bool is_doubled = true; is_doubled;) {
    const std::size_t quote = rest_.find('"');
    if (quote == std::string_view::npos || text.size() + quote > longest_cell) {
      row.fault = fmt::format("a quote opens a cell, and none closes it within {} MiB", longest_cell >> 20);
      return;
    }
    is_doubled = rest_.substr(quote + 1).starts_with('"');
    text += rest_.substr(0, quote + (is_doubled ? 1 : 0));
    rest_.remove_prefix(quote + (is_doubled ? 2 : 1));
  }
  line_ += count_line_ends(text);
}

bool is_quoted_tsv(std::string_view text) {
  if (text.find('"') == std::string_view::npos) return false;
  bool spans_lines = false;
  bool has_needed_quotes = false;
  bool has_needless_quotes = false;
  bool has_bare_text = false;
  RowReader reader(text, {'\t', true});
  for (Row row; reader.next(row);) {
    if (!row.fault.empty()) return false;
    for (const Cell& cell : row.cells) {
      if (!cell.was_quoted && has_any(cell, "\"")) return false;  // No program that quotes leaves a quote bare.
      spans_lines = spans_lines || has_any(cell, "\r\n");
      has_needed_quotes = has_needed_quotes || has_any(cell, "\"\t\r\n");
      // Excel also quotes a cell with a comma, and some programs quote all but numbers.
      has_needless_quotes = has_needless_quotes || (cell.was_quoted && !has_any(cell, ",;"));
      has_bare_text =
          has_bare_text || (!cell.was_quoted && cell.text.find_first_not_of("0123456789.- ") != std::string::npos);
    }
  }
  if (spans_lines) return !lines_are_even(text);
  return has_needed_quotes || !has_needless_quotes || !has_bare_text;
}

}  // namespace halfstep::data
