#include "halfstep/nn/models/beam_search.h"

#include <algorithm>
#include <cmath>

#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/factories.h"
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

/// The `count` likeliest tokens of each row, with their log probabilities. `earlier` has each row's tokens so far.
std::vector<std::vector<Candidate>> likeliest_tokens(const Tensor& logits, const std::vector<const Tokens*>& earlier,
                                                     std::int64_t count, const nn::GenerateOptions& options) {
  const Tensor values = contiguous(cast(to(logits, Device::cpu()), float32));
  const std::int64_t width = values.size(1);
  // Token 0's cross entropy is minus its log probability, and the others differ from it as their logits do.
  const std::vector<double> losses =
      cross_entropy(values, zeros({values.size(0)}, {.dtype = int64}), {.reduction = Reduction::none})
          .to_vector<double>();
  const std::vector<double> draws = options.sample ? rand({values.size(0)}).to_vector<double>() : std::vector<double>();
  std::vector<std::vector<Candidate>> rows(values.size(0));
  std::vector<float> changed;
  for (std::int64_t row = 0; row < std::ssize(rows); ++row) {
    if (!std::isfinite(losses[row])) throw NotFinite("generate: the model's output is not finite");
    const float* logit = static_cast<const float*>(values.data()) + row * width;
    double shift = logit[0] + losses[row];
    if (changes_scores(options)) {
      // transformers penalises a beam's log probabilities, and otherwise the logits themselves.
      changed.assign(logit, logit + width);
      for (float& score : changed) score -= options.beams > 1 ? static_cast<float>(shift) : 0;
      penalise(changed, *earlier[row], options);
      if (options.sample) keep_one_sample(changed, draws[row], options);
      logit = changed.data();
      shift = 0;
    }
    const auto offer = [&](const float* at) { rank(rows[row], {*at, row, at - logit}, count); };
    for (const float* at = logit; at < logit + count; ++at) offer(at);
    const auto is_better = [&](float value) { return value > static_cast<float>(rows[row].back().score); };
    for (const float* at = logit + count; (at = std::find_if(at, logit + width, is_better)) < logit + width;) {
      offer(at++);
    }
    for (Candidate& candidate : rows[row]) candidate.score -= shift;
  }
  return rows;
}

/// Each beam can end only with each end token, so among this many candidates enough go on.
std::int64_t count_candidates(const nn::GenerateOptions& options) {
  return (1 + std::ssize(options.end_tokens)) * options.beams;
}

struct Hypothesis {
  double score = 0;
  Tokens tokens = {};
};

struct Sentence {
  /// Extends the open beams by one token, to `length`. It returns the new beams' origins, or none if it has ended.
  std::vector<Candidate> advance(const nn::GenerateOptions& o, std::int64_t length, std::int64_t first_row,
                                 const std::vector<std::vector<Candidate>>& choices) {
    const auto per_length = [&](double score, std::int64_t tokens) {
      return score / std::pow(static_cast<double>(tokens), o.length_penalty);
    };
    std::vector<Candidate> candidates;
    for (std::int64_t beam = 0; beam < std::ssize(open); ++beam) {
      for (const Candidate& choice : choices[first_row + beam]) {
        rank(candidates, {open[beam].score + choice.score, choice.row, choice.token}, count_candidates(o));
      }
    }
    std::vector<Hypothesis> extended;
    std::vector<Candidate> origins;
    for (std::int64_t place = 0; std::ssize(origins) < o.beams && place < std::ssize(candidates); ++place) {
      const Candidate& candidate = candidates[place];
      Tokens tokens = open[candidate.row - first_row].tokens;
      tokens.push_back(candidate.token);
      if (std::ranges::count(o.end_tokens, candidate.token) == 0 && length < o.max_length) {
        extended.push_back({candidate.score, std::move(tokens)});
        origins.push_back(candidate);
      } else if (place < o.beams) {
        rank(finished, {per_length(candidate.score, length), {tokens.begin() + 1, tokens.end()}}, o.beams);
      }
    }
    open = std::move(extended);
    using Stop = nn::GenerateOptions::Stop;
    if (open.empty() || std::ssize(finished) < o.beams) return origins;
    const std::int64_t best_length = o.stop == Stop::when_sure && o.length_penalty > 0 ? o.max_length : length;
    const bool may_improve = o.beams > 1 && o.stop != Stop::when_all_beams_end &&
                             per_length(open[0].score, best_length) > finished.back().score;
    return may_improve ? origins : std::vector<Candidate>();
  }

  std::vector<Hypothesis> open;  ///< With the start token, and scored by the sum of their log probabilities.
  std::vector<Hypothesis> finished = {};
};

void clear_if_unchanged(Tokens& chosen, std::size_t before) {
  if (chosen.size() == before && std::ranges::adjacent_find(chosen, std::greater_equal()) == chosen.end()) {
    chosen.clear();
  }
}

}  // namespace

std::vector<Tokens> beam_search(const BeamProblem& problem, const std::function<Tensor(const BeamStep&)>& next_logits) {
  const nn::GenerateOptions& options = problem.options;
  std::vector<Sentence> all(problem.sentences, Sentence{{Hypothesis{0, {problem.start_token}}}});
  std::vector<Sentence*> active;
  active.reserve(all.size());
  for (Sentence& sentence : all) active.push_back(&sentence);
  BeamStep step{Tokens(problem.sentences, problem.start_token)};

  for (std::int64_t length = 1; !active.empty(); ++length) {
    std::vector<const Tokens*> earlier;
    for (const Sentence* sentence : active) {
      for (const Hypothesis& beam : sentence->open) earlier.push_back(&beam.tokens);
    }
    const auto choices = likeliest_tokens(next_logits(step), earlier, count_candidates(options), options);
    const std::vector<Sentence*> before = std::exchange(active, {});
    step = {};
    for (std::int64_t i = 0; i < std::ssize(before); ++i) {
      const auto origins = before[i]->advance(options, length, i * std::ssize(choices) / std::ssize(before), choices);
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
