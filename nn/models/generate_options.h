#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace halfstep::nn {

/// They mean what transformers' keys do, but the lengths do not count the decoder's start token.
struct GenerateOptions {
  enum class Stop : std::uint8_t { when_unlikely_to_improve, when_all_beams_end, when_sure };

  /// 1 is greedy search.
  std::int64_t beams = 1;
  /// The most tokens in an answer, the end token included.
  std::int64_t max_length = 128;
  /// The fewest before the end token.
  std::int64_t min_length = 0;
  /// Beams are ranked by their log probability over length ^ length_penalty, so a larger one favours long answers.
  double length_penalty = 1;
  /// transformers' early_stopping: false, true and "never".
  Stop stop = Stop::when_unlikely_to_improve;

  /// Above 1, it lowers the tokens that an answer has already.
  double repetition_penalty = 1;
  /// No run of so many tokens comes twice. 0 is off.
  std::int64_t no_repeat_ngram = 0;
  std::vector<std::int64_t> banned_tokens = {};
  /// In place of the model's.
  std::vector<std::int64_t> end_tokens = {};

  /// Draws each token with the thread's generator, from the `top_k` likeliest, or all if that is 0, and of those from
  /// the fewest that hold `top_p` of the probability. It needs one beam.
  bool sample = false;
  double temperature = 1;
  std::int64_t top_k = 50;
  double top_p = 1;
};

/// `defaults`, with what a folder's generation_config.json says, or else its config.json. It throws for a key that
/// would change the answers and is not followed.
GenerateOptions read_generate_options(const std::string& folder, GenerateOptions defaults = {});

}  // namespace halfstep::nn
