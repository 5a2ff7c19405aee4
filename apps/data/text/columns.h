// Which of a table's columns make the source, and which is the target.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "halfstep/apps/data/tables/table.h"
#include "halfstep/apps/data/text/pairs.h"

namespace halfstep::data {

/// Columns with texts around them, as in 'question: {question} context: {context}'. A single column is one too.
struct Template {
  /// `{{` and `}}` are braces.
  static Template parse(const std::string& text, const Table& table);

  /// It is empty if all its cells are.
  std::string fill(const Table& table, const Record& row) const;

  std::vector<std::size_t> columns = {};
  /// One before each column, and one after the last.
  std::vector<std::string> texts = {"", ""};
};

struct Columns {
  Template source;
  std::optional<std::size_t> target;
};

/// Settles where the table starts, too. It throws if that or the columns are in doubt.
Columns choose_columns(Table& table, const PairOptions& options, bool needs_target);

}  // namespace halfstep::data
