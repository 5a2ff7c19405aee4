// Which of a table's columns are the source and the target.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "halfstep/apps/data/text/pairs.h"

namespace halfstep::data {

struct Columns {
  std::size_t source;
  std::size_t target;
};

/// Whether a row's cells are the names that the options give, or two names that such columns usually have.
bool is_header(const std::vector<std::string>& cells, const PairOptions& options);

/// `names` are a header's cells or, without one, the first row's. Only `usable` columns are chosen unasked.
Columns choose_columns(const std::string& file, const std::vector<std::string>& names, bool has_header,
                       const std::vector<std::size_t>& usable, const PairOptions& options);

}  // namespace halfstep::data
