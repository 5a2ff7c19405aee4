// What GenerateOptions do to the scores of the next token, in the order of transformers' logits processors.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "halfstep/nn/models/generate_options.h"

namespace halfstep::detail {

void check_options(const nn::GenerateOptions& options, std::int64_t vocabulary);

/// Whether `penalise` or `keep_one_sample` would change any score.
bool changes_scores(const nn::GenerateOptions& options);

/// `earlier` has the start token and the answer so far.
void penalise(std::span<float> scores, const std::vector<std::int64_t>& earlier, const nn::GenerateOptions& options);

/// Leaves one token with a finite score. `uniform` is from 0 to 1.
void keep_one_sample(std::span<float> scores, double uniform, const nn::GenerateOptions& options);

}  // namespace halfstep::detail
