// A table from JSON Lines, or from one JSON value in any of the forms that Python and pandas write. A nested key, or a
// place in a list, is joined to its parent's key with a dot.
#include <algorithm>
#include <unordered_map>

#include "halfstep/apps/data/tables/table.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/json.h"

namespace halfstep::data {
namespace {

/// Keeps an object's keys in their order. The library's own would search all earlier keys for each new one.
template <class Key, class Value, class... Others>
struct KeysInOrder : nlohmann::ordered_map<Key, Value, Others...> {
  using nlohmann::ordered_map<Key, Value, Others...>::ordered_map;
  Value& operator[](const Key& key) { return this->emplace_back(key, Value()).second; }
};

using Document = nlohmann::basic_json<KeysInOrder>;

/// Python writes NaN, which is not JSON, for what is missing.
std::string with_null_for_nan(std::string_view text) {
  std::string valid;
  bool in_string = false;
  while (!text.empty()) {
    std::size_t count = in_string && text[0] == '\\' ? std::min<std::size_t>(2, text.size()) : 1;
    std::string_view piece = text.substr(0, count);
    if (piece == "\"") in_string = !in_string;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (!in_string && text.starts_with(word)) std::tie(count, piece) = std::pair(word.size(), "null");
    }
    valid += piece;
    text.remove_prefix(count);
  }
  return valid;
}

Document parse_at(std::string_view text, const std::string& place) {
  try {
    detail::require_modest(text, SIZE_MAX);
    return Document::parse(text);
  } catch (const Error& error) {
    fail("{}: {}", place, error.what());
  } catch (const Document::exception& error) {
    const std::string_view reason = error.what();
    fail("{}: it is not valid JSON: {:.200}", place, reason.substr(reason.find("] ") + 2));
  }
}

class TableBuilder {
 public:
  TableBuilder(const std::string& file, bool keep_rows) : table_{file}, keeps_rows_(keep_rows) {}

  void add_row(std::size_t line, const Document& record) {
    require(record.is_structured(),
            R"({}:{}: a record must be an object, such as {{"source": "...", "target": "..."}})", table_.file, line);
    Record& row = table_.rows.emplace_back(Record{line});
    if (record.is_object() && keeps_rows_) row.json = record.dump();
    if (record.is_object()) return set(row, "", record);
    for (const Document& cell : record) row.cells.emplace_back(text_of(cell));
  }

  /// The value of a whole file.
  void add_all(const Document& whole) {
    if (whole.is_array()) {
      for (const Document& record : whole) add_row(table_.rows.size() + 1, record);
      return;
    }
    std::vector<std::string> lists;
    for (const auto& [key, value] : whole.items()) {
      if (value.is_array() && !value.empty() && value[0].is_structured()) lists.push_back(key);
    }
    require(lists.size() < 2, "{}: it holds several lists of records ({}). Save each as a file.", table_.file,
            list_of(lists));
    if (lists.size() == 1) {
      for (const Document& name : whole.value("columns", Document::array())) column_of(text_of(name));
      return add_all(whole.at(lists[0]));
    }
    if (is_indexed(whole)) {
      for (const Document& record : whole) add_row(table_.rows.size() + 1, record);
    } else if (whole.is_object() && std::all_of(whole.begin(), whole.end(), is_indexed)) {
      add_columns(whole);
    } else {
      add_row(1, whole);
    }
  }

  Table finish() {
    table_.width = table_.names.size();
    return std::move(table_);
  }

 private:
  static std::string text_of(const Document& value) {
    return value.is_string() ? value.get<std::string>() : (value.is_null() ? "" : value.dump());
  }

  /// A list, or an object whose keys are the numbers of rows.
  static bool is_indexed(const Document& value) {
    return value.is_array() || (value.is_object() && !value.empty() && is_number(value.begin().key()));
  }

  void add_columns(const Document& columns) {
    std::unordered_map<std::string, std::size_t> rows;
    for (const auto& [name, column] : columns.items()) {
      for (const auto& [index, value] : column.items()) {
        const auto [row, is_new] = rows.try_emplace(index, rows.size());
        if (is_new) table_.rows.push_back({rows.size()});
        set(table_.rows[row->second], name, value);
      }
    }
  }

  std::size_t column_of(const std::string& name) {
    constexpr std::size_t most_columns = 1000;
    const auto [column, is_new] = columns_.try_emplace(name, columns_.size());
    if (is_new) table_.names.push_back(name);
    if (columns_.size() > most_columns) {
      fail("{}: its records have over {} keys ({}). Save it as a list of records that have the same keys.", table_.file,
           most_columns, list_of(table_.names));
    }
    return column->second;
  }

  /// A list of one stands for its element. Of a longer one, only the first few become columns.
  void set(Record& row, const std::string& name, const Document& value) {
    if (value.is_array() && value.size() <= 1) return set(row, name, value.empty() ? Document() : value[0]);
    if (value.is_structured()) {
      for (const auto& [key, part] : value.items()) {
        if (value.is_array() && key == "4") break;
        set(row, name.empty() ? key : name + '.' + key, part);
      }
      return;
    }
    const std::size_t column = column_of(name);
    row.cells.resize(std::max(row.cells.size(), column + 1));
    row.cells[column] = text_of(value);
  }

  Table table_;
  bool keeps_rows_;
  std::unordered_map<std::string, std::size_t> columns_;
};

}  // namespace

Table parse_json_table(std::string text, const std::string& file, bool keep_rows) {
  text = with_null_for_nan(text);
  TableBuilder builder(file, keep_rows);
  std::string_view rest = trimmed(text);
  if (rest.empty()) return builder.finish();
  const std::string_view first_line = take_line(rest);
  if (rest.empty() || !Document::accept(first_line)) {
    builder.add_all(parse_at(text, file));
    return builder.finish();
  }
  rest = text;
  for (std::size_t number = 1; !rest.empty(); ++number) {
    const std::string_view line = trimmed(take_line(rest));
    if (!line.empty()) builder.add_row(number, parse_at(line, fmt::format("{}:{}", file, number)));
  }
  return builder.finish();
}

}  // namespace halfstep::data
