// The readers behind pairs.h.
#pragma once

#include <cstddef>
#include <string_view>

#include "halfstep/apps/data/text/pairs.h"

namespace halfstep::data {

/// Gathers a file's pairs, and accounts for the rows that lack one side.
class PairCollector {
 public:
  explicit PairCollector(std::string name) : result_{std::move(name)} {}

  const std::string& name() const { return result_.name; }
  void note(const std::string& text);
  void note_columns(std::string_view source, std::string_view target);
  void add(std::size_t line, std::string_view source, std::string_view target);
  /// It throws if there are none.
  Pairs finish();

 private:
  Pairs result_;
  std::size_t incomplete_ = 0;
  std::size_t first_incomplete_ = 0;
};

void read_table_pairs(std::string_view text, const PairOptions& options, PairCollector& collector);
void read_json_pairs(std::string_view text, const PairOptions& options, PairCollector& collector);
PairSplits number_sample();

}  // namespace halfstep::data
