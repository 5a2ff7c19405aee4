#include "halfstep/apps/data/text/tokenizer.h"

#include <sentencepiece_processor.h>
#include <sentencepiece_trainer.h>

#include <algorithm>
#include <bit>
#include <map>
#include <set>
#include <unordered_map>

#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"

namespace halfstep::data {
namespace {

constexpr int sentinels = 100;
constexpr int pad_id = 0;
constexpr int end_id = 1;
constexpr int unknown_id = 2;
constexpr std::string_view space_mark = "▁";

std::string sentinel(std::int64_t number) { return fmt::format("<extra_id_{}>", number); }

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

struct Tokenizer::Vocabulary {
  Vocabulary(std::string model, const std::string& name) : model(std::move(model)) {
    const auto status = pieces.LoadFromSerializedProto(this->model);
    require(status.ok(), "{}: it is not a SentencePiece model, or is damaged. Copy or download it again.", name);
    require(pieces.pad_id() == pad_id && pieces.eos_id() == end_id && pieces.unk_id() == unknown_id,
            "{}: it is not a T5 vocabulary, whose first pieces are <pad>, </s> and <unk>", name);
    for (const int id : {pad_id, end_id, unknown_id}) special[pieces.IdToPiece(id)] = id;
    for (int number = 0; number < sentinels; ++number) special[sentinel(number)] = size() - 1 - number;
  }

  std::int64_t size() const { return pieces.GetPieceSize() + sentinels; }

  void encode_plain(std::string_view text, Encoded& encoded) const {
    for (const std::string& piece : pieces.EncodeAsPieces(text)) {
      if (encoded.ids.emplace_back(pieces.PieceToId(piece)) == unknown_id) encoded.unknown.push_back(piece);
    }
  }

  std::string model;
  sentencepiece::SentencePieceProcessor pieces;
  std::unordered_map<std::string, std::int64_t> special;
  /// The same vocabulary for transformers, which can then do without SentencePiece. It may be empty.
  std::string converted;
};

Tokenizer Tokenizer::load(const std::filesystem::path& file) {
  constexpr std::uintmax_t largest = 256 << 20;
  const auto vocabulary = std::make_shared<Vocabulary>(detail::read_file(file, largest), file.string());
  if (const auto beside = file.parent_path() / "tokenizer.json"; std::filesystem::exists(beside)) {
    vocabulary->converted = detail::read_file(beside, largest);
  }
  return Tokenizer(vocabulary);
}

Tokenizer Tokenizer::train(const std::vector<std::string_view>& texts, std::int64_t pieces) {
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
      {"pad_id", std::to_string(pad_id)},
      {"eos_id", std::to_string(end_id)},
      {"unk_id", std::to_string(unknown_id)},
      {"bos_id", "-1"},
      {"max_sentence_length", "65536"},
      {"num_threads", "4"},  // Fixed, since the result depends on it.
      {"minloglevel", "2"}};
  const auto status = sentencepiece::SentencePieceTrainer::Train(settings, &sentences, &model);
  require(status.ok(), "no vocabulary could be learnt from this text: {}", status.ToString());
  return Tokenizer(std::make_shared<Vocabulary>(std::move(model), "the new vocabulary"));
}

std::map<std::string, std::string> Tokenizer::files() const {
  std::map<std::string, std::string> all = {
      {file_name, vocabulary_->model},
      {"tokenizer_config.json",
       fmt::format("{{\"tokenizer_class\": \"T5Tokenizer\", \"extra_ids\": {}}}\n", sentinels)}};
  if (!vocabulary_->converted.empty()) all["tokenizer.json"] = vocabulary_->converted;
  return all;
}

void Tokenizer::save(const std::filesystem::path& folder) const {
  for (const auto& [name, bytes] : files()) detail::write_file(folder / name, bytes);
}

std::int64_t Tokenizer::size() const { return vocabulary_->size(); }

Encoded Tokenizer::encode(std::string_view text) const {
  constexpr std::size_t longest_special = 16;
  Encoded encoded;
  std::size_t done = 0;
  for (std::size_t open = text.find('<'); open != std::string_view::npos; open = text.find('<', open + 1)) {
    const std::string_view ahead = text.substr(open, longest_special);
    const auto found = vocabulary_->special.find(std::string(ahead.substr(0, ahead.find('>') + 1)));
    if (found == vocabulary_->special.end()) continue;
    vocabulary_->encode_plain(text.substr(done, open - done), encoded);
    encoded.ids.push_back(found->second);
    done = open + found->first.size();
  }
  vocabulary_->encode_plain(text.substr(done), encoded);
  encoded.ids.push_back(end_id);
  return encoded;
}

std::string Tokenizer::decode(const std::vector<std::int64_t>& ids) const {
  std::string text;
  for (const std::int64_t id : ids) {
    if (id <= unknown_id || id >= size()) continue;
    text +=
        id < size() - sentinels ? vocabulary_->pieces.IdToPiece(static_cast<int>(id)) : ' ' + sentinel(size() - 1 - id);
  }
  for (std::size_t at = 0; (at = text.find(space_mark, at)) != std::string::npos;) {
    text.replace(at, space_mark.size(), " ");
  }
  return text.erase(0, text.starts_with(' ') ? 1 : 0);
}

}  // namespace halfstep::data
