#include <sentencepiece_trainer.h>

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <unordered_map>

#include "halfstep/apps/data/text/vocabulary.h"
#include "halfstep/core/check.h"

namespace halfstep::data {
namespace {

class Sentences final : public sentencepiece::SentenceIterator {
 public:
  explicit Sentences(const std::vector<std::string_view>& texts) : texts_(texts) { Next(); }

  bool done() const override { return taken_ > texts_.size(); }
  void Next() override { value_ = ++taken_ <= texts_.size() ? texts_[taken_ - 1] : ""; }
  const std::string& value() const override { return value_; }
  sentencepiece::util::Status status() const override { return {}; }

 private:
  const std::vector<std::string_view>& texts_;
  std::size_t taken_ = 0;
  std::string value_;
};

std::int64_t count_characters(const std::vector<std::string_view>& texts) {
  std::set<std::string_view> beyond_ascii;
  for (const std::string_view text : texts) {
    for (std::size_t i = 0; i < text.size(); ++i) {
      const int length = std::countl_one(static_cast<unsigned char>(text[i]));
      if (length > 1) beyond_ascii.insert(text.substr(i, length));
    }
  }
  return 128 + std::ssize(beyond_ascii);
}

/// SentencePiece considers only pieces that it has seen go on in two ways. In a text of few different words that leaves
/// out even the commonest, so these lines show each of them with two endings.
std::vector<std::string> common_words_with_endings(const std::vector<std::string_view>& texts) {
  constexpr int common = 20;
  std::map<std::string_view, int> counts;
  std::vector<std::string> lines;
  for (std::string_view rest : texts) {
    while (!rest.empty()) {
      const std::string_view word = rest.substr(0, rest.find(' '));
      rest.remove_prefix(std::min(word.size() + 1, rest.size()));
      if (++counts[word] == common) lines.push_back(fmt::format("{0}, {0}.", word));
    }
  }
  return lines;
}

}  // namespace

std::string learn_sentencepiece(const std::vector<std::string_view>& texts, std::int64_t pieces) {
  const std::vector<std::string> extra = common_words_with_endings(texts);
  std::vector<std::string_view> all = texts;
  all.insert(all.end(), extra.begin(), extra.end());
  Sentences sentences(all);
  std::string model;
  const std::unordered_map<std::string, std::string> settings = {
      {"vocab_size", std::to_string(std::max(pieces, 2 * count_characters(texts)))},
      {"hard_vocab_limit", "false"},
      {"character_coverage", "1"},
      {"max_sentencepiece_length", pieces < 1000 ? "8" : "16"},  // Few pieces go further if they are short.
      {"pad_id", "0"},
      {"eos_id", "1"},
      {"unk_id", "2"},
      {"bos_id", "-1"},
      {"max_sentence_length", "65536"},
      {"num_threads", "4"},  // Fixed, since the result depends on it.
      {"minloglevel", "2"}};
  const auto status = sentencepiece::SentencePieceTrainer::Train(settings, &sentences, &model);
  require(status.ok(), "no vocabulary could be learnt from this text: {}", status.ToString());
  return model;
}

}  // namespace halfstep::data
