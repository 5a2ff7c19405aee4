// A table from CSV or TSV. The delimiter is judged from the first rows.
#include <algorithm>
#include <map>

#include "halfstep/apps/data/tables/csv.h"
#include "halfstep/apps/data/tables/table.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

/// How the start of a text looks in one dialect.
struct Layout {
  Layout(std::string_view text, Dialect dialect) : dialect(dialect) {
    constexpr int rows_judged = 200;
    std::map<std::size_t, int> widths;
    RowReader reader(text, dialect);
    int rows = 0;
    int even_rows = 0;
    for (Row row; rows < rows_judged && reader.next(row); ++rows) {
      if (row.cells.size() < 2 || !row.fault.empty() || ++widths[row.cells.size()] <= even_rows) continue;
      width = row.cells.size();
      even_rows = widths[width];
    }
    evenness = static_cast<double>(even_rows) / std::max(rows, 1);
  }

  Dialect dialect;
  /// The commonest number of cells above 1, and the share of rows that have it.
  std::size_t width = 0;
  double evenness = 0;
};

Layout choose_layout(std::string_view text, const std::string& file, const TableOptions& options) {
  const auto layout = [&](char delimiter) {
    return Layout(text, {delimiter, options.quoted ? *options.quoted : delimiter != '\t' || is_quoted_tsv(text)});
  };
  if (options.delimiter) return layout(*options.delimiter);
  const Layout tabs = layout('\t');
  const Layout commas = layout(',');
  const Layout semicolons = layout(';');
  // Commas and semicolons are common inside sentences, and tabs are not.
  const bool is_named_tsv = ascii_lower(file).find(".tsv") != std::string::npos;
  if (tabs.width > 0 &&
      (is_named_tsv || tabs.evenness >= std::min(0.5, std::max(commas.evenness, semicolons.evenness)))) {
    return tabs;
  }
  require(commas.evenness != semicolons.evenness || commas.width == 0,
          "{}: commas would make {} columns and semicolons {}, just as evenly. Choose with --delimiter.", file,
          commas.width, semicolons.width);
  return semicolons.evenness > commas.evenness ? semicolons : commas;
}

/// Whether the lines of a quoted cell look like rows of the table, as those between two stray quotes do.
bool holds_rows(const Cell& cell, const Layout& layout) {
  std::string_view rest = cell.text;
  take_line(rest);
  std::size_t lines = 0;
  std::size_t rows = 0;
  RowReader reader(rest, {layout.dialect.delimiter, false});
  for (Row row; reader.next(row); ++lines) rows += row.filled() > 1 && row.width() <= layout.width ? 1 : 0;
  return rows >= (layout.dialect.delimiter == '\t' ? 1 : 10) && 5 * rows >= 4 * lines;
}

}  // namespace

Table parse_csv(std::string_view text, const std::string& file, const TableOptions& options) {
  const Layout layout = choose_layout(text, file, options);
  Table table{file};
  RowReader reader(text, layout.dialect);
  for (Row row; reader.next(row);) {
    require(row.fault.empty(), "{}:{}: {}", file, row.line, row.fault);
    Record& record = table.rows.emplace_back(Record{row.line});
    for (Cell& cell : row.cells) {
      if (cell.was_quoted && !options.quoted && holds_rows(cell, layout)) {
        fail(
            "{}:{}: a quote opens a cell of {} lines that look like rows. Give --quotes text if quotes are part of "
            "the texts, or --quotes csv if that is one cell.",
            file, row.line, count_line_ends(cell.text) + 1);
      }
      record.cells.emplace_back(std::move(cell.text));
    }
  }
  return table;
}

}  // namespace halfstep::data
