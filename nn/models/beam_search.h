// Beam search over a batch of sentences, with the results of transformers. By default an answer's score is its mean log
// probability, and a sentence ends when its best open beam scores no higher than the worst of its finished ones. With
// one beam that is greedy search, or sampling. A sentence that has ended leaves the batch.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "halfstep/core/tensor.h"
#include "halfstep/nn/models/token_scores.h"

namespace halfstep::detail {

/// What the model must do next. Rows are beams, and each sentence has as many as the others, side by side.
struct BeamStep {
  std::vector<std::int64_t> tokens;
  /// The rows of the step before that these continue. It is empty if they are just the same rows.
  std::vector<std::int64_t> parents = {};
  /// Likewise for the sentences.
  std::vector<std::int64_t> sentences = {};
};

struct BeamProblem {
  std::int64_t sentences;
  std::int64_t start_token;
  nn::GenerateOptions options;
};

/// `next_logits` returns (rows, vocabulary). The answers have their end tokens.
std::vector<std::vector<std::int64_t>> beam_search(const BeamProblem& problem,
                                                   const std::function<Tensor(const BeamStep&)>& next_logits);

}  // namespace halfstep::detail
