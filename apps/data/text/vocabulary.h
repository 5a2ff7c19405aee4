// A T5's vocabulary, as both of its files give it: SentencePiece's spiece.model, and transformers' tokenizer.json.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep::data {

struct Piece {
  enum class Kind : std::uint8_t {
    /// Words are cut into the run of these with the highest sum of scores.
    plain,
    /// These are found in a text before it is cut. A special one gives no text back, unless it is a sentinel.
    added,
    special,
    /// It has an id, and is never chosen.
    unused
  };

  std::string text;
  float score = 0;
  Kind kind = Kind::plain;
};

struct Vocabulary {
  /// These throw an Error that does not name the file.
  static Vocabulary from_sentencepiece(std::string_view bytes);
  static Vocabulary from_json(const std::filesystem::path& file);

  /// Any ids that it skips are unused.
  void add_token(const std::string& text, std::int64_t id, bool is_special);

  /// A model with the same ids, in which SentencePiece chooses only plain pieces.
  std::string to_sentencepiece() const;
  std::string to_json() const;

  /// By id.
  std::vector<Piece> pieces;
  /// SentencePiece's compiled rules for normalising text. It may be empty.
  std::string normaliser;
};

/// The bytes of a spiece.model, as `Tokenizer::train` describes it.
std::string learn_sentencepiece(const std::vector<std::string_view>& texts, std::int64_t pieces);

}  // namespace halfstep::data
