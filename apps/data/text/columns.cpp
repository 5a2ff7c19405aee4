#include "halfstep/apps/data/text/columns.h"

#include <algorithm>
#include <cctype>
#include <optional>
#include <set>
#include <sstream>

#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

// Each list has a space on both sides of every word. The first two start with the surest.
constexpr std::string_view source_names = " source src input inputs prompt question article document original text ";
constexpr std::string_view target_names =
    " target targets tgt trg output outputs completion response answer summary highlights translation reference ";
constexpr std::string_view language_names =
    " ar cs da de deu el en eng es fi fr fra ger hi hu it ita ja ko nl pl pt ro ru spa sv tr uk zh arabic chinese czech"
    " danish deutsch dutch englisch english finnish french german greek hindi hungarian italian japanese korean polish"
    " portuguese romanian russian spanish swedish turkish ukrainian ";
constexpr std::string_view filler_words = " text texts sentence sentences phrase phrases word words us gb ";

std::size_t place_in(std::string_view list, const std::string& word) {
  return word.empty() || word.find(' ') != std::string::npos ? std::string_view::npos : list.find(' ' + word + ' ');
}

bool is_in(std::string_view list, const std::string& word) { return place_in(list, word) != std::string_view::npos; }

/// "Source text", "source_text" and "translation.source" all give "source", and "de-DE" gives "de".
std::string key_word(const std::string& name) {
  std::string spaced = ascii_lower(name.substr(name.rfind('.') + 1));
  std::ranges::replace_if(spaced, [](char c) { return c == '_' || c == '-'; }, ' ');
  std::istringstream stream(spaced);
  std::set<std::string> words;
  for (std::string word; stream >> word;) words.insert(word);
  if (words.size() > 1) std::erase_if(words, [](const std::string& word) { return is_in(filler_words, word); });
  return words.size() == 1 ? *words.begin() : "";
}

bool is_number(const std::string& text) {
  return !text.empty() && text.size() < 6 && text.find_first_not_of("0123456789") == std::string::npos;
}

/// A nested key also answers to its last part.
std::optional<std::size_t> find_named(const std::vector<std::string>& names, const std::string& wanted) {
  for (const bool is_whole : {true, false}) {
    for (std::size_t i = 0; i < names.size(); ++i) {
      const std::string name = ascii_lower(trimmed(names[i]));
      if (is_whole ? name == ascii_lower(wanted) : name.ends_with('.' + ascii_lower(wanted))) return i;
    }
  }
  return std::nullopt;
}

std::optional<std::size_t> find_usual(const std::vector<std::string>& names, const std::vector<std::size_t>& among,
                                      std::string_view list) {
  const auto place = [&](std::size_t i) { return place_in(list, key_word(names[i])); };
  const auto best = std::ranges::min_element(among, {}, place);
  if (best == among.end() || place(*best) == std::string_view::npos) return std::nullopt;
  return std::ranges::count(among, place(*best), place) == 1 ? std::optional(*best) : std::nullopt;
}

std::string list_of(const std::vector<std::string>& names) {
  std::string list;
  for (std::size_t i = 0; i < std::min<std::size_t>(names.size(), 12); ++i) {
    list += fmt::format("{}{:.40}", i > 0 ? ", " : "", names[i]);
  }
  return fmt::format("{} column{} ({})", names.size(), names.size() == 1 ? "" : "s", list);
}

}  // namespace

bool is_header(const std::vector<std::string>& cells, const PairOptions& options) {
  std::vector<std::string> asked = {options.source_column, options.target_column};
  std::erase_if(asked, [](const std::string& name) { return name.empty() || is_number(name); });
  if (!asked.empty()) {
    return std::ranges::all_of(asked, [&](const std::string& name) { return find_named(cells, name).has_value(); });
  }
  std::set<std::string> usual;
  std::string all;
  for (const std::string& cell : cells) {
    const std::string word = key_word(cell);
    if (is_in(source_names, word) || is_in(target_names, word) || is_in(language_names, word)) usual.insert(word);
    all += cell + ',';
  }
  return usual.size() >= 2 || all == "0,1," || all == ",0,1,";  // pandas numbers the columns that have no names.
}

Columns choose_columns(const std::string& file, const std::vector<std::string>& names, bool has_header,
                       const std::vector<std::size_t>& usable, const PairOptions& options) {
  const auto asked_for = [&](const char* flag, const std::string& wanted) -> std::optional<std::size_t> {
    if (wanted.empty()) return std::nullopt;
    if (is_number(wanted) && std::stoul(wanted) - 1 < names.size()) return std::stoul(wanted) - 1;
    const std::optional<std::size_t> found = has_header ? find_named(names, wanted) : std::nullopt;
    require(found.has_value(), "{}: {} {} names none of its {}. Give a name, or a number from 1.", file, flag, wanted,
            list_of(names));
    return found;
  };
  std::optional<std::size_t> source = asked_for("--source-column", options.source_column);
  std::optional<std::size_t> target = asked_for("--target-column", options.target_column);
  const auto others = [&] {
    std::vector<std::size_t> rest = usable;
    std::erase_if(rest, [&](std::size_t i) { return i == source || i == target; });
    return rest;
  };
  if (has_header && !source) source = find_usual(names, others(), source_names);
  if (has_header && !target) target = find_usual(names, others(), target_names);
  if (!source && others().size() == (target ? 1U : 2U)) source = others().front();
  if (source && !target && others().size() == 1) target = others().front();

  if (!source || !target) {
    fail("{}: {}, and none is named {}. Choose with --source-column and --target-column{}.", file, list_of(names),
         source ? "target" : "source", has_header ? "" : ", by name or by number from 1");
  }
  require(*source != *target, "{}: --source-column and --target-column both choose column {}", file, *source + 1);
  return {*source, *target};
}

}  // namespace halfstep::data
