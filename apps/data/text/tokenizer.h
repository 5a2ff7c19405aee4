// T5's tokens: a SentencePiece vocabulary, an end token, sentinels, and any tokens that were added. Ids and texts are
// those of transformers 5.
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

  /// From a folder, or its spiece.model or tokenizer.json. The latter outranks the former, as in transformers.
  static Tokenizer load(const std::filesystem::path& path);
  /// Learns up to `pieces` pieces, and more if there are more characters than that.
  static Tokenizer train(const std::vector<std::string_view>& texts, std::int64_t pieces);

  /// With a piece for each of these characters, at the next ids.
  Tokenizer with_pieces(const std::vector<std::string>& characters) const;

  /// Writes the files that transformers' AutoTokenizer reads, too.
  void save(const std::filesystem::path& folder) const;
  /// Their bytes, by their names.
  std::map<std::string, std::string> files() const;

  /// With the sentinels.
  std::int64_t size() const;

  /// `<extra_id_N>`, `</s>`, `<pad>`, `<unk>` and added tokens in the text are those tokens.
  Encoded encode(std::string_view text) const;
  /// Special tokens other than sentinels, and ids beyond `size()`, give nothing.
  std::string decode(const std::vector<std::int64_t>& ids) const;

 private:
  struct Parts;

  explicit Tokenizer(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}

  std::shared_ptr<const Parts> parts_;
};

}  // namespace halfstep::data
