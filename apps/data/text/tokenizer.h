// T5's tokens: a SentencePiece vocabulary, an end token, and 100 sentinels that count down from the highest id.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep::data {

struct Encoded {
  /// The last is the end token.
  std::vector<std::int64_t> ids = {};
  /// Each run of characters that the vocabulary lacks, and that became the unknown token.
  std::vector<std::string> unknown = {};
};

/// Copies share one vocabulary, which several threads may use at once.
class Tokenizer {
 public:
  static constexpr const char* file_name = "spiece.model";

  static Tokenizer load(const std::filesystem::path& file);
  /// Learns up to `pieces` pieces, and more if there are more characters than that.
  static Tokenizer train(const std::vector<std::string_view>& texts, std::int64_t pieces);

  /// Writes the files that transformers' AutoTokenizer reads, too.
  void save(const std::filesystem::path& folder) const;
  /// Their bytes, by their names.
  std::map<std::string, std::string> files() const;

  /// With the sentinels.
  std::int64_t size() const;

  /// `<extra_id_N>`, `</s>`, `<pad>` and `<unk>` in the text are those tokens.
  Encoded encode(std::string_view text) const;
  /// The padding, end and unknown tokens, and ids beyond `size()`, give nothing.
  std::string decode(const std::vector<std::int64_t>& ids) const;

 private:
  struct Vocabulary;

  explicit Tokenizer(std::shared_ptr<const Vocabulary> vocabulary) : vocabulary_(std::move(vocabulary)) {}

  std::shared_ptr<const Vocabulary> vocabulary_;
};

}  // namespace halfstep::data
