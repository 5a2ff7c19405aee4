// Pairs from JSON Lines, or from one JSON list of records. The first record names the columns, and a nested key is
// joined to its parent's with a dot.
#include <algorithm>
#include <optional>

#include "halfstep/apps/data/text/columns.h"
#include "halfstep/apps/data/text/pair_readers.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/json.h"

namespace halfstep::data {
namespace {

using detail::Json;
using Fields = std::vector<std::pair<std::string, const Json*>>;

void flatten(const Json& record, const std::string& prefix, Fields& fields) {
  for (const auto& [key, value] : record.items()) {
    if (value.is_object()) {
      flatten(value, prefix + key + '.', fields);
    } else {
      fields.emplace_back(prefix + key, &value);
    }
  }
}

class RecordReader {
 public:
  RecordReader(const PairOptions& options, PairCollector& collector) : options_(options), collector_(collector) {}

  /// `number` is its line, or its place in the list.
  void add(const Json& record, std::size_t number) {
    require(record.is_object(), R"({}:{}: a record must be an object, such as {{"source": "...", "target": "..."}})",
            collector_.name(), number);
    Fields fields;
    flatten(record, "", fields);
    if (keys_.empty()) choose_keys(fields);
    collector_.add(number, text_of(fields, keys_[0], number), text_of(fields, keys_[1], number));
  }

 private:
  void choose_keys(const Fields& fields) {
    const auto is_translation = [](const auto& field) { return field.first.starts_with("translation."); };
    const bool has_translation = std::ranges::any_of(fields, is_translation);
    std::vector<std::string> names;
    std::vector<std::size_t> usable;
    for (const auto& field : fields) {
      const bool may_be_text = field.second->is_string() || field.second->is_null() || fields.size() == 2;
      if (has_translation ? is_translation(field) : may_be_text) usable.push_back(names.size());
      names.push_back(field.first);
    }
    const Columns columns = choose_columns(collector_.name(), names, true, usable, options_);
    keys_ = {names[columns.source], names[columns.target]};
    collector_.note_columns(keys_[0], keys_[1]);
  }

  std::string text_of(const Fields& fields, const std::string& key, std::size_t number) const {
    const auto found = std::ranges::find(fields, key, &Fields::value_type::first);
    require(found != fields.end(), "{}:{}: the record has no '{}', which the first one has", collector_.name(), number,
            key);
    const Json& value = *found->second;
    require(!value.is_array(), "{}:{}: '{}' is a list, not a text", collector_.name(), number, key);
    if (value.is_string()) return value.get<std::string>();
    return value.is_null() ? "" : value.dump();
  }

  const PairOptions& options_;
  PairCollector& collector_;
  std::vector<std::string> keys_;
};

Json parse_at(std::string_view text, const std::string& file, std::optional<std::size_t> line) {
  try {
    return detail::parse_json(text);
  } catch (const Error& error) {
    if (line) fail("{}:{}: {}. Each line must hold one whole record.", file, *line, error.what());
    fail("{}: {}", file, error.what());
  }
}

}  // namespace

void read_json_pairs(std::string_view text, const PairOptions& options, PairCollector& collector) {
  RecordReader reader(options, collector);
  std::size_t number = 0;
  if (trimmed(text).starts_with('[')) {
    for (const Json& record : parse_at(text, collector.name(), std::nullopt)) reader.add(record, ++number);
    return;
  }
  while (!text.empty()) {
    ++number;
    const std::string_view line = trimmed(take_line(text));
    if (!line.empty()) reader.add(parse_at(line, collector.name(), number), number);
  }
}

}  // namespace halfstep::data
