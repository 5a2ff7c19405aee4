#pragma once

#include <string>
#include <vector>

namespace halfstep::data {

/// Mean F-measures, from 0 to 1: of words, of pairs of words, and of the longest common subsequence.
struct Rouge {
  double one = 0;
  double two = 0;
  double longest = 0;
};

/// As Google's rouge-score gives them with no stemmer. A word is a run of a to z and digits, in lower case.
Rouge rouge(const std::vector<std::string>& outputs, const std::vector<std::string>& references);

}  // namespace halfstep::data
