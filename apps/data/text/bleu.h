#pragma once

#include <string>
#include <vector>

namespace halfstep::data {

/// Corpus BLEU (Papineni et al., 2002) from 0 to 100, with sacreBLEU's defaults: one reference, mixed case, the 13a
/// tokens, n-grams up to 4 and exponential smoothing. It is 0 if no output has four tokens.
double bleu(const std::vector<std::string>& outputs, const std::vector<std::string>& references);

}  // namespace halfstep::data
