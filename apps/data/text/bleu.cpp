#include "halfstep/apps/data/text/bleu.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <span>
#include <sstream>

#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

using Tokens = std::vector<std::string>;

constexpr std::size_t longest_gram = 4;

void replace_all(std::string& text, std::string_view from, std::string_view to) {
  for (std::size_t at = 0; (at = text.find(from, at)) != std::string::npos; at += to.size()) {
    text.replace(at, from.size(), to);
  }
}

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_stop(char c) { return c == '.' || c == ','; }

/// Puts a space inside each pair of characters that `splits`, and one before or after it. Pairs do not overlap.
std::string split_pairs(const std::string& text, bool (*splits)(char, char), bool space_before) {
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (i + 1 == text.size() || !splits(text[i], text[i + 1])) {
      result += text[i];
      continue;
    }
    const std::string apart = {text[i], ' ', text[i + 1]};
    result += space_before ? ' ' + apart : apart + ' ';
    ++i;
  }
  return result;
}

/// The rules of NIST's mteval-v13a: ASCII punctuation stands alone, but for apostrophes, hyphens within words, and the
/// stops and commas within numbers.
Tokens tokens_13a(std::string text) {
  constexpr std::array<std::pair<std::string_view, std::string_view>, 6> spellings = {
      {{"<skipped>", ""}, {"-\n", ""}, {"&quot;", "\""}, {"&amp;", "&"}, {"&lt;", "<"}, {"&gt;", ">"}}};
  for (const auto& [from, to] : spellings) replace_all(text, from, to);
  std::string spaced = " ";
  for (const char c : text + ' ') {
    const bool stands_alone = std::string_view("!\"#$%&()*+/:;<=>?@[\\]^_`{|}~").find(c) != std::string_view::npos;
    spaced += stands_alone ? std::string{' ', c, ' '} : std::string{c};
  }
  spaced = split_pairs(spaced, [](char a, char b) { return !is_digit(a) && is_stop(b); }, false);
  spaced = split_pairs(spaced, [](char a, char b) { return is_stop(a) && !is_digit(b); }, true);
  spaced = split_pairs(spaced, [](char a, char b) { return is_digit(a) && b == '-'; }, false);
  for (const char* space :
       {"\u0085", "\u00a0", "\u1680", "\u2000", "\u2001", "\u2002", "\u2003", "\u2004", "\u2005", "\u2006", "\u2007",
        "\u2008", "\u2009", "\u200a", "\u2028", "\u2029", "\u202f", "\u205f", "\u3000"}) {
    replace_all(spaced, space, " ");
  }
  std::istringstream stream(spaced);
  Tokens tokens;
  for (std::string token; stream >> token;) tokens.push_back(token);
  return tokens;
}

std::map<Tokens, int> count_grams(std::span<const std::string> tokens) {
  std::map<Tokens, int> counts;
  for (; !tokens.empty(); tokens = tokens.subspan(1)) {
    Tokens gram;
    for (const std::string& token : tokens.first(std::min(longest_gram, tokens.size()))) {
      gram.push_back(token);
      ++counts[gram];
    }
  }
  return counts;
}

}  // namespace

double bleu(const std::vector<std::string>& outputs, const std::vector<std::string>& references) {
  require(outputs.size() == references.size(), "bleu: {} outputs need as many references, got {}", outputs.size(),
          references.size());
  std::array<double, longest_gram> totals{};
  std::array<double, longest_gram> matches{};
  double reference_length = 0;
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Tokens reference = tokens_13a(references[i]);
    reference_length += static_cast<double>(reference.size());
    std::map<Tokens, int> allowed = count_grams(reference);
    for (const auto& [gram, count] : count_grams(tokens_13a(outputs[i]))) {
      totals[gram.size() - 1] += count;
      matches[gram.size() - 1] += std::min(count, allowed[gram]);
    }
  }
  if (totals.back() == 0 || matches[0] == 0) return 0;
  double log_precision = 0;
  double stand_in = 1;  // Each length with no match counts as half of what the one before did.
  for (std::size_t n = 0; n < longest_gram; ++n) {
    log_precision += std::log((matches[n] > 0 ? matches[n] : stand_in /= 2) / totals[n]) / longest_gram;
  }
  return 100 * std::exp(log_precision + std::min(0.0, 1 - reference_length / totals[0]));
}

}  // namespace halfstep::data
