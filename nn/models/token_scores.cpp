#include "halfstep/nn/models/token_scores.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "halfstep/core/check.h"

namespace halfstep::detail {

void check_options(const nn::GenerateOptions& o, std::int64_t vocabulary) {
  const std::int64_t most_beams = vocabulary / (1 + std::ssize(o.end_tokens));
  require(o.beams > 0 && o.beams <= most_beams, "generate: .beams must be from 1 to {} for this vocabulary, got {}",
          most_beams, o.beams);
  require(!o.sample || o.beams == 1, "generate: sampling needs one beam, got {}", o.beams);
  require_positive("generate", "max_length", static_cast<double>(o.max_length));
  require_not_negative("generate", "no_repeat_ngram", static_cast<double>(o.no_repeat_ngram));
  require_positive("generate", "repetition_penalty", o.repetition_penalty);
  require(std::isfinite(o.length_penalty), "generate: .length_penalty must be finite");
  if (o.sample) require_positive("generate", "temperature", o.temperature);
  require_not_negative("generate", "top_k", static_cast<double>(o.top_k));
  require_fraction("generate", "top_p", o.top_p);
  for (const auto* tokens : {&o.banned_tokens, &o.end_tokens}) {
    for (const std::int64_t token : *tokens) {
      require(token >= 0 && token < vocabulary, "generate: token {} is not among the model's {}", token, vocabulary);
    }
  }
}

bool changes_scores(const nn::GenerateOptions& o) {
  return o.sample || o.repetition_penalty != 1 || o.no_repeat_ngram > 0 || o.min_length > 0 || !o.banned_tokens.empty();
}

void penalise(std::span<float> scores, const std::vector<std::int64_t>& earlier, const nn::GenerateOptions& o) {
  const auto penalty = static_cast<float>(o.repetition_penalty);
  for (const std::int64_t token : std::set(earlier.begin(), earlier.end())) {
    scores[token] = scores[token] < 0 ? scores[token] * penalty : scores[token] / penalty;
  }
  // A token may not follow the last n - 1 if it has followed them before.
  for (auto at = earlier.begin(); o.no_repeat_ngram > 0 && earlier.end() - at >= o.no_repeat_ngram; ++at) {
    const std::int64_t context = o.no_repeat_ngram - 1;
    if (std::equal(at, at + context, earlier.end() - context)) scores[at[context]] = -INFINITY;
  }
  for (const std::int64_t token : o.banned_tokens) scores[token] = -INFINITY;
  if (std::ssize(earlier) > o.min_length) return;
  for (const std::int64_t token : o.end_tokens) scores[token] = -INFINITY;
}

void keep_one_sample(std::span<float> scores, double uniform, const nn::GenerateOptions& o) {
  std::vector<std::int64_t> tokens(scores.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  const std::int64_t kept = o.top_k > 0 ? std::min(o.top_k, std::ssize(tokens)) : std::ssize(tokens);
  std::ranges::partial_sort(tokens, tokens.begin() + kept, std::greater(), [&](std::int64_t i) { return scores[i]; });
  std::vector<double> cumulative(kept);
  double total = 0;
  for (std::int64_t i = 0; i < kept; ++i) {
    cumulative[i] = total += std::exp((scores[tokens[i]] - scores[tokens[0]]) / o.temperature);
  }
  const auto reaching = [&](double mass) {
    return std::min(std::ranges::lower_bound(cumulative, mass), cumulative.end() - 1);
  };
  const std::int64_t drawn = tokens[reaching(uniform * *reaching(o.top_p * total)) - cumulative.begin()];
  std::ranges::fill(scores, -INFINITY);
  scores[drawn] = 0;
}

}  // namespace halfstep::detail
