// Pairs from CSV and TSV. The delimiter and the header are judged from the first rows.
#include <algorithm>
#include <map>

#include "halfstep/apps/data/text/columns.h"
#include "halfstep/apps/data/text/pair_readers.h"
#include "halfstep/apps/data/text/table.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

constexpr std::size_t rows_judged = 200;
constexpr std::size_t longest_title = 10;

std::vector<std::string> texts_of(const Row& row) {
  std::vector<std::string> texts;
  texts.reserve(row.cells.size());
  for (const Cell& cell : row.cells) texts.emplace_back(trimmed(cell.text));
  return texts;
}

/// How the start of a text looks in one dialect.
struct Layout {
  Layout(std::string_view text, Dialect dialect, const PairOptions& options) : dialect(dialect) {
    RowReader reader(text, dialect);
    for (Row row; rows.size() < rows_judged && reader.next(row);) rows.push_back(row);
    const auto end = rows.begin() + std::min(std::ssize(rows), std::ptrdiff_t{longest_title + 1});
    auto first = std::find_if(rows.begin(), end,
                              [&](const Row& r) { return r.filled() > 1 && is_header(texts_of(r), options); });
    has_header = first != end;
    if (!has_header) first = std::find_if(rows.begin(), end, [](const Row& row) { return row.filled() > 1; });
    if (first == end) return;
    title_rows = first - rows.begin();

    std::map<std::size_t, std::size_t> widths;
    for (auto row = first; row != rows.end(); ++row) {
      if (row->cells.size() > 1 && row->fault.empty()) ++widths[row->cells.size()];
    }
    for (const auto& [cells, count] : widths) {
      if (count > even_rows) std::tie(width, even_rows) = std::pair(cells, count);
    }
    if (has_header) width = first->cells.size();
  }

  double evenness() const {
    return static_cast<double>(even_rows) / static_cast<double>(std::max<std::size_t>(rows.size(), 1));
  }
  std::pair<bool, double> merit() const { return {has_header, evenness()}; }

  /// Not pandas' index, which has no name, nor the empty columns at a spreadsheet's edge.
  std::vector<std::size_t> usable_columns() const {
    std::vector<std::size_t> usable;
    for (std::size_t i = 0; i < width; ++i) {
      const auto fills_it = [i](const Row& row) { return i < row.cells.size() && !trimmed(row.cells[i].text).empty(); };
      const Row& first = rows[title_rows];
      if (has_header ? fills_it(first) && !first.cells[i].text.starts_with("Unnamed: ")
                     : std::any_of(&first, rows.data() + rows.size(), fills_it)) {
        usable.push_back(i);
      }
    }
    return usable;
  }

  Dialect dialect;
  std::vector<Row> rows;
  std::size_t title_rows = 0;
  bool has_header = false;
  std::size_t width = 0;  ///< 0 if no row has two cells.
  std::size_t even_rows = 0;
};

Layout choose_layout(std::string_view text, const std::string& file, const PairOptions& options) {
  const auto layout = [&](char delimiter) {
    return Layout(text, {delimiter, delimiter != '\t' || is_quoted_tsv(text)}, options);
  };
  if (options.delimiter) return layout(*options.delimiter);
  // Commas and semicolons are common inside sentences, and tabs are not.
  if (Layout tabs = layout('\t');
      tabs.has_header || tabs.evenness() >= (ascii_lower(file).ends_with(".tsv") ? 1e-3 : 0.5)) {
    return tabs;
  }
  const Layout commas = layout(',');
  const Layout semicolons = layout(';');
  require(commas.merit() != semicolons.merit() || commas.width == 0,
          "{}: commas would make {} columns and semicolons {}, just as evenly. Choose with --delimiter.", file,
          commas.width, semicolons.width);
  return semicolons.merit() > commas.merit() ? semicolons : commas;
}

void check_row(const Row& row, const Layout& layout, Columns columns, const std::string& file) {
  require(row.fault.empty(), "{}:{}: {}", file, row.line, row.fault);
  const auto is_filled = [](const Cell& cell) { return !trimmed(cell.text).empty(); };
  const bool is_short = row.cells.size() <= std::max(columns.source, columns.target);
  if (is_short || std::any_of(row.cells.data() + std::min(layout.width, row.cells.size()),
                              row.cells.data() + row.cells.size(), is_filled)) {
    const char delimiter = layout.dialect.delimiter;
    fail("{}:{}: the row has {} cell{}, where the table has {} columns. {} a {}?", file, row.line, row.cells.size(),
         row.cells.size() == 1 ? "" : "s", layout.width, is_short ? "Does it lack" : "Does an unquoted cell hold",
         delimiter == '\t' ? "tab" : fmt::format("'{}'", delimiter));
  }
}

}  // namespace

void read_table_pairs(std::string_view text, const PairOptions& options, PairCollector& collector) {
  const std::string& file = collector.name();
  const Layout layout = choose_layout(text, file, options);
  if (layout.rows.empty()) return;
  if (layout.width == 0) {
    const Row& last = layout.rows.back();
    require(last.fault.empty(), "{}:{}: {}", file, last.line, last.fault);
    fail(
        "{}: it has one column, from '{:.60}' on. Put a tab, comma or semicolon between each source and its target, or "
        "name another character with --delimiter.",
        file, layout.rows[0].cells[0].text);
  }
  const Row& first = layout.rows[layout.title_rows];
  std::vector<std::string> names = texts_of(first);
  names.resize(layout.width);
  const Columns columns = choose_columns(file, names, layout.has_header, layout.usable_columns(), options);
  if (layout.title_rows > 0) collector.note(fmt::format("what stands above line {} is taken for a title", first.line));
  if (layout.has_header) collector.note_columns(names[columns.source], names[columns.target]);

  RowReader reader(text, layout.dialect);
  for (Row row; reader.next(row);) {
    if (row.line < first.line + (layout.has_header ? 1 : 0) && row.fault.empty()) continue;
    check_row(row, layout, columns, file);
    collector.add(row.line, row.cells[columns.source].text, row.cells[columns.target].text);
  }
}

}  // namespace halfstep::data
