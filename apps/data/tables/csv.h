// The rows and cells of CSV and TSV text.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep::data {

/// In bytes.
inline constexpr std::size_t longest_cell = 4 << 20;

struct Dialect {
  char delimiter = ',';
  /// A cell that starts with a quote runs to the closing one, and "" inside it is one quote.
  bool quoted = true;
};

struct Cell {
  std::string text;
  bool was_quoted = false;
};

struct Row {
  /// Cells that hold more than spaces.
  std::size_t filled() const;
  /// Without the empty cells at its end.
  std::size_t width() const;

  std::size_t line = 0;
  std::vector<Cell> cells = {};
  /// What is wrong with its quotes, if anything is. No row follows such a one.
  std::string fault = {};
};

class RowReader {
 public:
  RowReader(std::string_view text, Dialect dialect) : rest_(text), dialect_(dialect) {}

  /// Passes over empty rows. It returns false at the end.
  bool next(Row& row);

 private:
  void read_cell(Row& row);
  void read_quoted(Row& row);

  std::string_view rest_;
  Dialect dialect_;
  std::size_t line_ = 1;
};

/// Spreadsheets and pandas quote the cells of a TSV file as in CSV, while most corpora leave every quote as it is. This
/// tells which kind a text is.
bool is_quoted_tsv(std::string_view text);

}  // namespace halfstep::data
