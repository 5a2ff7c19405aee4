#include "halfstep/apps/data/text/rouge.h"

#include <algorithm>
#include <iterator>
#include <sstream>
#include <utility>

#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

using Terms = std::vector<std::string>;

Terms plain_words(const std::string& text) {
  std::string spaced = ascii_lower(text);
  std::ranges::replace_if(spaced, [](char c) { return (c < 'a' || c > 'z') && (c < '0' || c > '9'); }, ' ');
  std::istringstream stream(spaced);
  return {std::istream_iterator<std::string>(stream), {}};
}

Terms pairs_of(const Terms& words) {
  Terms pairs;
  for (std::size_t i = 1; i < words.size(); ++i) pairs.push_back(words[i - 1] + ' ' + words[i]);
  return pairs;
}

double f_measure(std::size_t shared, const Terms& a, const Terms& b) {
  return shared == 0 ? 0 : 2 * static_cast<double>(shared) / static_cast<double>(a.size() + b.size());
}

double overlap(Terms a, Terms b) {
  std::ranges::sort(a);
  std::ranges::sort(b);
  Terms shared;
  std::ranges::set_intersection(a, b, std::back_inserter(shared));
  return f_measure(shared.size(), a, b);
}

double longest_common(const Terms& a, const Terms& b) {
  std::vector<std::size_t> row(b.size() + 1);
  for (const std::string& word : a) {
    std::size_t diagonal = 0;
    for (std::size_t i = 1; i < row.size(); ++i) {
      diagonal = std::exchange(row[i], word == b[i - 1] ? diagonal + 1 : std::max<std::size_t>({row[i], row[i - 1]}));
    }
  }
  return f_measure(row.back(), a, b);
}

}  // namespace

Rouge rouge(const std::vector<std::string>& outputs, const std::vector<std::string>& references) {
  require(outputs.size() == references.size(), "rouge: got {} outputs and {} references", outputs.size(),
          references.size());
  Rouge mean;
  const auto count = static_cast<double>(outputs.size());
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    const Terms a = plain_words(outputs[i]);
    const Terms b = plain_words(references[i]);
    mean.one += overlap(a, b) / count;
    mean.two += overlap(pairs_of(a), pairs_of(b)) / count;
    mean.longest += longest_common(a, b) / count;
  }
  return mean;
}

}  // namespace halfstep::data
