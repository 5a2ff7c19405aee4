#include "halfstep/nn/models/beam_search.h"

#include <algorithm>
#include <cmath>

#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/nn/losses.h"

namespace halfstep::detail {
namespace {

using Tokens = std::vector<std::int64_t>;

struct Candidate {
  double score;
  std::int64_t row;
  std::int64_t token;
};

/// Adds an entry to a list that is sorted from the best down, and keeps its first `count`.
template <class Entry>
void rank(std::vector<Entry>& list, Entry entry, std::int64_t count) {
  const auto place = std::ranges::upper_bound(list, entry.score, std::greater(), &Entry::score);
  list.insert(place, std::move(entry));
  if (std::ssize(list) > count) list.pop_back();
}

/// The `count` likeliest tokens of each row, with their log probabilities.
std::vector<std::vector<Candidate>> likeliest_tokens(const Tensor& logits, std::int64_t count) {
  const Tensor values = contiguous(cast(to(logits, Device::cpu()), float32));
  const std::int64_t width = values.size(1);
  std::vector<std::vector<Candidate>> rows(values.size(0));
  Tokens best;
  for (std::int64_t row = 0; row < std::ssize(rows); ++row) {
    const float* logit = static_cast<const float*>(values.data()) + row * width;
    const auto offer = [&](const float* at) { rank(rows[row], {*at, row, at - logit}, count); };
    for (const float* at = logit; at < logit + count; ++at) offer(at);
    const auto is_better = [&](float value) { return value > static_cast<float>(rows[row].back().score); };
    for (const float* at = logit + count; (at = std::find_if(at, logit + width, is_better)) < logit + width;) {
      offer(at++);
    }
    best.push_back(rows[row][0].token);
  }
  // The best token's cross entropy is minus its log probability, and the others differ from it as their logits do.
  const std::vector<double> losses =
      cross_entropy(values, tensor(best, {std::ssize(best)}), {.reduction = Reduction::none}).to_vector<double>();
  for (std::size_t row = 0; row < rows.size(); ++row) {
    if (!std::isfinite(losses[row])) throw NotFinite("generate: the model's output is not finite");
    const double shift = rows[row][0].score + losses[row];
    for (Candidate& candidate : rows[row]) candidate.score -= shift;
  }
  return rows;
}

struct Hypothesis {
  double score = 0;
  Tokens tokens = {};
};

struct Sentence {
  /// Extends the open beams by one token, to `length`. It returns the new beams' origins, or none if it has ended.
  std::vector<Candidate> advance(const BeamProblem& problem, std::int64_t length, std::int64_t first_row,
                                 const std::vector<std::vector<Candidate>>& choices) {
    // Each beam can end only once, so among twice as many candidates enough go on.
    std::vector<Candidate> candidates;
    for (std::int64_t beam = 0; beam < std::ssize(open); ++beam) {
      for (const Candidate& choice : choices[first_row + beam]) {
        rank(candidates, {open[beam].score + choice.score, choice.row, choice.token}, 2 * problem.beams);
      }
    }
    std::vector<Hypothesis> extended;
    std::vector<Candidate> origins;
    for (std::int64_t place = 0; std::ssize(origins) < problem.beams && place < std::ssize(candidates); ++place) {
      const Candidate& candidate = candidates[place];
      Tokens tokens = open[candidate.row - first_row].tokens;
      if (candidate.token != problem.end_token) tokens.push_back(candidate.token);
      if (candidate.token != problem.end_token && length < problem.max_length) {
        extended.push_back({candidate.score, std::move(tokens)});
        origins.push_back(candidate);
      } else if (place < problem.beams) {
        rank(finished, {candidate.score / static_cast<double>(length), std::move(tokens)}, problem.beams);
      }
    }
    open = std::move(extended);
    const bool may_improve = !open.empty() && (std::ssize(finished) < problem.beams ||
                                               open[0].score / static_cast<double>(length) > finished.back().score);
    return may_improve ? origins : std::vector<Candidate>();
  }

  std::vector<Hypothesis> open{1};  ///< Scored by the sum of their log probabilities.
  std::vector<Hypothesis> finished;
};

void clear_if_unchanged(Tokens& chosen, std::size_t before) {
  if (chosen.size() == before && std::ranges::adjacent_find(chosen, std::greater_equal()) == chosen.end()) {
    chosen.clear();
  }
}

}  // namespace

std::vector<Tokens> beam_search(const BeamProblem& problem, const std::function<Tensor(const BeamStep&)>& next_logits) {
  std::vector<Sentence> all(problem.sentences);
  std::vector<Sentence*> active;
  active.reserve(all.size());
  for (Sentence& sentence : all) active.push_back(&sentence);
  BeamStep step{Tokens(problem.sentences, problem.start_token)};

  for (std::int64_t length = 1; !active.empty(); ++length) {
    const auto choices = likeliest_tokens(next_logits(step), 2 * problem.beams);
    const std::vector<Sentence*> before = std::exchange(active, {});
    step = {};
    for (std::int64_t i = 0; i < std::ssize(before); ++i) {
      const auto origins = before[i]->advance(problem, length, i * std::ssize(choices) / std::ssize(before), choices);
      if (origins.empty()) continue;
      active.push_back(before[i]);
      step.sentences.push_back(i);
      for (const Candidate& origin : origins) {
        step.tokens.push_back(origin.token);
        step.parents.push_back(origin.row);
      }
    }
    clear_if_unchanged(step.parents, choices.size());
    clear_if_unchanged(step.sentences, before.size());
  }

  std::vector<Tokens> answers;
  answers.reserve(all.size());
  for (Sentence& sentence : all) answers.push_back(std::move(sentence.finished[0].tokens));
  return answers;
}

}  // namespace halfstep::detail
