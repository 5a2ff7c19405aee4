#include "halfstep/apps/data/text/columns.h"

#include <algorithm>
#include <functional>
#include <regex>
#include <set>
#include <sstream>

#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

constexpr const char* how_to_choose =
    "Choose with --source-column and --target-column, by name or by number from 1, or join columns with --source "
    "'{one} {another}'.";

enum class Role : std::uint8_t { unknown, source, target, language, id };

/// "Source text", "source_text" and "translation.source" all give "source", and "de-DE" gives "de".
std::string key_word(const std::string& name) {
  std::string spaced = ascii_lower(name.substr(name.rfind('.') + 1));
  std::ranges::replace_if(spaced, [](char c) { return c == '_' || c == '-'; }, ' ');
  std::istringstream stream(spaced);
  std::set<std::string> words;
  for (std::string word; stream >> word;) words.insert(word);
  for (const char* filler :
       {"text", "texts", "sentence", "sentences", "phrase", "phrases", "word", "words", "us", "gb"}) {
    if (words.size() > 1) words.erase(filler);
  }
  return words.size() == 1 ? *words.begin() : "";
}

Role role_of(const std::string& name) {
  constexpr std::pair<Role, std::string_view> usual_names[] = {
      {Role::source,
       " source src input inputs prompt instruction question context article document dialogue original text "},
      {Role::target,
       " target targets tgt trg output outputs completion response answer answers summary highlights translation"
       " reference label labels "},
      {Role::language,
       " ar cs da de deu el en eng es fi fr fra ger hi hu it ita ja ko nl pl pt ro ru spa sv tr uk zh arabic chinese"
       " czech danish deutsch dutch englisch english finnish french german greek hindi hungarian italian japanese"
       " korean polish portuguese romanian russian spanish swedish turkish ukrainian "},
      {Role::id, " id idx index uid guid "}};
  const std::string word = ' ' + key_word(name) + ' ';
  for (const auto& [role, words] : usual_names) {
    if (words.find(word) != std::string_view::npos) return role;
  }
  return Role::unknown;
}

/// The texts between braces alternate with the names in them.
std::vector<std::string> split_template(const std::string& text) {
  static const std::regex part(R"(\{\{|\}\}|\{[^{}]+\}|[^])");
  std::vector<std::string> parts = {""};
  for (std::sregex_iterator at(text.begin(), text.end(), part); at != std::sregex_iterator(); ++at) {
    const std::string found = at->str();
    if (found.size() > 2) {
      parts.insert(parts.end(), {found.substr(1, found.size() - 2), ""});
    } else {
      parts.back() += found[0];
    }
  }
  return parts;
}

/// The columns that the options give by name.
std::vector<std::string> names_asked(const PairOptions& options) {
  std::vector<std::string> names = {options.source_column, options.target_column};
  const std::vector<std::string> parts = split_template(options.source);
  for (std::size_t i = 1; i < parts.size(); i += 2) names.push_back(parts[i]);
  std::erase_if(names, [](const std::string& name) { return name.empty() || is_number(name); });
  return names;
}

void find_header(Table& table, const PairOptions& options) {
  constexpr std::size_t longest_title = 10;
  const std::vector<std::string> asked = names_asked(options);
  const bool has_numbers = asked.empty() && !(options.source + options.source_column + options.target_column).empty();
  const std::size_t first = table.first_wide_row();
  for (std::size_t i = first; i < std::min(table.rows.size(), longest_title + 1); ++i) {
    Table header{table.file};
    std::set<std::string> usual;
    for (const auto& cell : table.rows[i].cells) {
      const std::string& name = header.names.emplace_back(trimmed(cell.value_or("")));
      if (role_of(name) != Role::unknown) usual.insert(key_word(name));
    }
    const std::string all = list_of(header.names);
    const auto is_named = [&](const std::string& name) {
      return std::ranges::count(header.names, ascii_lower(name), ascii_lower) > 0;
    };
    if (!asked.empty()) {
      if (std::ranges::any_of(asked, is_named) || (i == first && usual.size() >= 2)) return table.start_at(i, true);
      continue;
    }
    // Below a row that is as wide, usual names may as well be an entry in a list of words.
    const bool is_on_top = i == first || table.rows[i - 1].filled() < table.rows[i].filled();
    const bool is_from_pandas = i == first && (all == "0, 1" || all == ", 0, 1");
    if (is_on_top && (usual.size() >= std::min<std::size_t>(header.names.size(), 2) || is_from_pandas)) {
      return table.start_at(i, true);
    }
    const auto is_long = [](const std::string& word) { return word.size() > 3; };
    const auto has_side = [](const std::string& word) { return role_of(word) != Role::language; };
    const bool may_be_header =
        usual.size() >= 2 ? std::ranges::any_of(usual, is_long) : i == first && std::ranges::any_of(usual, has_side);
    require(!may_be_header || has_numbers,
            "{}:{}: this row may be a header or a pair: {}. Give --source-column and --target-column, by name if it is "
            "a header, and otherwise by number from 1.",
            table.file, table.rows[i].line, all);
  }
  table.start_at(first, false);
}

/// A column that was chosen only by its place must at least look like texts.
void check_guess(const Table& table, std::size_t source, std::size_t target) {
  constexpr std::size_t enough_rows = 20;
  if (table.rows.size() < enough_rows) return;
  std::set<std::string> sources;
  std::set<std::string> targets;
  std::size_t counted = 0;
  for (std::size_t i = 0; i < std::min<std::size_t>(table.rows.size(), 1000); ++i) {
    const std::string text = table.text(table.rows[i], source);
    counted += is_number(text) && sources.contains(std::to_string(std::stol(text) - 1)) ? 1 : 0;
    sources.insert(text);
    targets.insert(table.text(table.rows[i], target));
  }
  const bool is_count = counted + 2 >= std::max(sources.size(), enough_rows);
  require(!is_count && 4 * sources.size() > targets.size(), "{}: {} would be the source, but it looks like {}. {} {}",
          table.file, table.name_of(source), is_count ? "the rows' numbers" : "labels", how_to_choose,
          table.description());
}

}  // namespace

Template Template::parse(const std::string& text, const Table& table) {
  const std::vector<std::string> parts = split_template(text);
  require(parts.size() > 1, "--source '{}' names no column. Put one in braces, as in 'question: {{question}}'.", text);
  Template result{{}, {parts[0]}};
  for (std::size_t i = 1; i < parts.size(); i += 2) {
    result.columns.push_back(table.column("--source", parts[i]));
    result.texts.push_back(parts[i + 1]);
  }
  return result;
}

std::string Template::fill(const Table& table, const Record& row) const {
  std::string text = texts[0];
  bool has_any = false;
  for (std::size_t i = 0; i < columns.size(); ++i) {
    const std::string cell = table.text(row, columns[i]);
    has_any = has_any || !cell.empty();
    text += cell + texts[i + 1];
  }
  return has_any ? std::string(trimmed(text)) : "";
}

Columns choose_columns(Table& table, const PairOptions& options, bool needs_target) {
  require(options.source.empty() || options.source_column.empty(), "Give --source or --source-column, and not both.");
  if (table.names.empty()) find_header(table, options);
  require(table.width > 1 || !needs_target,
          "{}: it needs a tab, comma or semicolon between each source and its target, or --delimiter to name another "
          "character. {}",
          table.file, table.description());
  Template source = options.source.empty() ? Template() : Template::parse(options.source, table);
  if (!options.source_column.empty()) source.columns = {table.column("--source-column", options.source_column)};
  std::vector<std::size_t> target;
  if (!options.target_column.empty() && needs_target) target = {table.column("--target-column", options.target_column)};

  const auto name = [&](std::size_t i) { return table.names.empty() ? std::string() : table.names[i]; };
  std::vector<std::size_t> rest = table.usable_columns();
  const auto is_translation = [&](std::size_t i) { return name(i).starts_with("translation."); };
  if (std::ranges::any_of(rest, is_translation)) std::erase_if(rest, std::not_fn(is_translation));
  const auto those = [&](const auto& holds) {
    std::vector<std::size_t> found;
    for (const std::size_t i : rest) {
      if (std::ranges::count(source.columns, i) + std::ranges::count(target, i) == 0 && holds(i)) found.push_back(i);
    }
    return found;
  };
  const auto named = [&](const char* word) { return those([&](std::size_t i) { return key_word(name(i)) == word; }); };
  const auto with_role = [&](Role role) { return those([&](std::size_t i) { return role_of(name(i)) == role; }); };

  // `source` and `target` outrank other usual names only together: beside `question`, a `source` is often a citation.
  const bool has_both = named("source").size() == 1 && named("target").size() == 1;
  if (source.columns.empty()) source.columns = has_both ? named("source") : with_role(Role::source);
  if (target.empty()) target = has_both ? named("target") : with_role(Role::target);
  const std::vector<std::size_t> others = those([](std::size_t /*column*/) { return true; });
  if (!needs_target && source.columns.empty()) {
    const std::vector<std::size_t> texts = those([&](std::size_t i) { return role_of(name(i)) != Role::id; });
    if (texts.size() == 1) source.columns = texts;
  }
  if (!needs_target && source.columns.size() + 1 == source.texts.size()) return {source, std::nullopt};
  const std::size_t lacking = (source.columns.empty() ? 1 : 0) + (target.empty() ? 1 : 0);
  const bool is_by_place = lacking > 0 && others.size() == lacking && with_role(Role::id).empty();
  if (is_by_place && source.columns.empty()) source.columns = {others.front()};
  if (is_by_place && target.empty()) target = {others.back()};

  require(source.columns.size() + 1 == source.texts.size() && target.size() == 1,
          "{}: it is not plain which columns are the source and the target. {} {}", table.file, how_to_choose,
          table.description());
  require(std::ranges::count(source.columns, target[0]) == 0, "{}: {} is chosen for both the source and the target",
          table.file, table.name_of(target[0]));
  if (is_by_place && lacking == 2) check_guess(table, source.columns[0], target[0]);
  return {source, target[0]};
}

}  // namespace halfstep::data
