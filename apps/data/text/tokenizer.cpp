#include "halfstep/apps/data/text/tokenizer.h"

#include <sentencepiece_processor.h>

#include <algorithm>
#include <regex>

#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/apps/data/text/vocabulary.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"
#include "halfstep/core/io/json.h"

namespace halfstep::data {
namespace {

namespace fs = std::filesystem;

constexpr int end_id = 1;
constexpr int unknown_id = 2;
constexpr const char* json_name = "tokenizer.json";
constexpr const char* settings_name = "tokenizer_config.json";

bool is_sentinel(const Piece& piece) {
  return piece.kind == Piece::Kind::special && piece.text.starts_with("<extra_id_");
}

Vocabulary with_sentinels(Vocabulary vocabulary, std::int64_t count) {
  require(count <= 100'000, "its extra_ids is {}", count);
  while (count-- > 0) vocabulary.pieces.push_back({fmt::format("<extra_id_{}>", count), 0, Piece::Kind::special});
  return vocabulary;
}

/// Before tokenizer.json, added tokens were listed in the settings, and before that in a file of their own.
void add_listed_tokens(Vocabulary& vocabulary, const detail::Json& settings, const fs::path& folder) {
  const detail::Json listed = settings.value("added_tokens_decoder", detail::Json::object());
  for (const auto& [id, token] : listed.items()) {
    vocabulary.add_token(token.at("content"), is_number(id) ? std::stoll(id) : -1, token.value("special", false));
  }
  if (!listed.empty() || !fs::exists(folder / "added_tokens.json")) return;
  const detail::Json own_file = detail::read_json(folder / "added_tokens.json");
  for (const auto& [text, id] : own_file.items()) vocabulary.add_token(text, id, text.starts_with("<extra_id_"));
}

}  // namespace

struct Tokenizer::Parts {
  /// `file` is the spiece.model that the vocabulary came from, if it is kept. `is_whole` says that this, with the
  /// sentinels, is all of the vocabulary.
  Parts(Vocabulary own, std::string file, bool is_whole, bool tidies_spaces)
      : vocabulary(std::move(own)), file(std::move(file)), is_whole(is_whole), tidies_spaces(tidies_spaces) {
    const std::vector<Piece>& pieces = vocabulary.pieces;
    require(pieces.size() > 3 && pieces[0].text == "<pad>" && pieces[end_id].text == "</s>" &&
                pieces[unknown_id].text == "<unk>",
            "it is not a T5 vocabulary, whose first pieces are <pad>, </s> and <unk>");
    for (const int id : {0, end_id, unknown_id}) vocabulary.pieces[id].kind = Piece::Kind::special;
    const auto status = cutter.LoadFromSerializedProto(vocabulary.to_sentencepiece());
    require(status.ok(), "its pieces cannot be used: {}", status.ToString());
    for (std::int64_t id = 0; id < std::ssize(pieces); ++id) {
      if (pieces[id].kind == Piece::Kind::added || pieces[id].kind == Piece::Kind::special) {
        whole_tokens[pieces[id].text] = id;
      }
    }
  }

  /// The longest added or special token that `text` starts with, or null.
  const std::pair<const std::string, std::int64_t>* find_token(std::string_view text) const {
    // The last token up to the text is that one, or else shares a longer start with the text than that one does.
    for (auto after = whole_tokens.upper_bound(text); after != whole_tokens.begin();
         after = whole_tokens.upper_bound(text)) {
      const auto& token = *std::prev(after);
      if (text.starts_with(token.first)) return &token;
      text = {text.begin(), std::ranges::mismatch(text, token.first).in1};
    }
    return nullptr;
  }

  void encode_plain(std::string text, Encoded& encoded) const {
    if (vocabulary.normaliser.empty()) {
      std::ranges::replace_if(text, [](char c) { return c >= '\t' && c <= '\r'; }, ' ');
    }
    for (const std::string& piece : cutter.EncodeAsPieces(text)) {
      if (encoded.ids.emplace_back(cutter.PieceToId(piece)) == unknown_id) encoded.unknown.push_back(piece);
    }
  }

  Vocabulary vocabulary;
  std::string file;
  bool is_whole;
  /// transformers' clean_up_tokenization_spaces.
  bool tidies_spaces;
  sentencepiece::SentencePieceProcessor cutter;
  std::map<std::string, std::int64_t, std::less<>> whole_tokens;
};

Tokenizer Tokenizer::load(const fs::path& path) {
  const fs::path folder = fs::is_directory(path) ? path : path.parent_path();
  const fs::path model = fs::is_directory(path) || path.filename() == json_name ? folder / file_name : path;
  const bool has_json = model.filename() == file_name && fs::exists(folder / json_name);
  require(has_json || fs::exists(model),
          "{}: the tokenizer is missing. Copy spiece.model or tokenizer.json there from the model that this one was "
          "made from.",
          model.string());
  const detail::Json settings =
      fs::exists(folder / settings_name) ? detail::read_json(folder / settings_name) : detail::Json::object();
  const std::string bytes = fs::exists(model) ? detail::read_file(model, 256 << 20) : "";
  try {
    const bool tidies_spaces = settings.value("clean_up_tokenization_spaces", detail::Json()) == true;
    if (has_json) {
      return Tokenizer(std::make_shared<Parts>(Vocabulary::from_json(folder / json_name), bytes, false, tidies_spaces));
    }
    Vocabulary vocabulary = with_sentinels(Vocabulary::from_sentencepiece(bytes), settings.value("extra_ids", 100));
    const std::size_t size = vocabulary.pieces.size();
    add_listed_tokens(vocabulary, settings, folder);
    const bool is_whole = vocabulary.pieces.size() == size;
    return Tokenizer(std::make_shared<Parts>(std::move(vocabulary), bytes, is_whole, tidies_spaces));
  } catch (const Error& error) {
    fail("{}: {}", (has_json ? folder / json_name : model).string(), error.what());
  } catch (const detail::Json::exception& error) {
    fail("{}: it is damaged: {}", (folder / settings_name).string(), error.what());
  }
}

Tokenizer Tokenizer::train(const std::vector<std::string_view>& texts, std::int64_t pieces) {
  const std::string model = learn_sentencepiece(texts, pieces);
  return Tokenizer(
      std::make_shared<Parts>(with_sentinels(Vocabulary::from_sentencepiece(model), 100), model, true, false));
}

// As added tokens they would part the words that they are in, so they are pieces, as rare as the rarest.
Tokenizer Tokenizer::with_pieces(const std::vector<std::string>& characters) const {
  Vocabulary vocabulary = parts_->vocabulary;
  const float rarest = std::ranges::min(vocabulary.pieces, {}, &Piece::score).score;
  for (const std::string& character : characters) vocabulary.pieces.push_back({character, rarest});
  return Tokenizer(std::make_shared<Parts>(std::move(vocabulary), parts_->file, false, parts_->tidies_spaces));
}

std::map<std::string, std::string> Tokenizer::files() const {
  const detail::Json settings = {{"tokenizer_class", "T5Tokenizer"},
                                 {"extra_ids", std::ranges::count_if(parts_->vocabulary.pieces, is_sentinel)},
                                 {"clean_up_tokenization_spaces", parts_->tidies_spaces}};
  std::map<std::string, std::string> all = {{settings_name, settings.dump(2) + '\n'}};
  if (!parts_->file.empty()) all[file_name] = parts_->file;
  if (!parts_->is_whole) all[json_name] = parts_->vocabulary.to_json();
  return all;
}

void Tokenizer::save(const fs::path& folder) const {
  detail::make_folder(folder);
  for (const auto& [name, bytes] : files()) detail::write_file(folder / name, bytes);
}

std::int64_t Tokenizer::size() const { return std::ssize(parts_->vocabulary.pieces); }

Encoded Tokenizer::encode(std::string_view text) const {
  Encoded encoded;
  std::size_t done = 0;
  for (std::size_t at = 0; at < text.size(); at = std::max(at + 1, done)) {
    const auto* token = parts_->find_token(text.substr(at));
    if (token == nullptr) continue;
    parts_->encode_plain(std::string(text.substr(done, at - done)), encoded);
    encoded.ids.push_back(token->second);
    done = at + token->first.size();
  }
  parts_->encode_plain(std::string(text.substr(done)), encoded);
  encoded.ids.push_back(end_id);
  return encoded;
}

std::string Tokenizer::decode(const std::vector<std::int64_t>& ids) const {
  static const std::regex space_mark("▁");
  static const std::regex loose_space(R"( ([.?!,]|n't|'m|'s|'ve|'re)| (') )");
  std::string text;
  for (const std::int64_t id : ids) {
    if (id < 0 || id >= size()) continue;
    const Piece& piece = parts_->vocabulary.pieces[id];
    if (is_sentinel(piece)) text += ' ' + piece.text;
    if (piece.kind != Piece::Kind::special) text += piece.text;
  }
  text = std::regex_replace(text, space_mark, " ");
  text.erase(0, text.starts_with(' ') ? 1 : 0);
  return parts_->tidies_spaces ? std::regex_replace(text, loose_space, "$1$2") : text;
}

}  // namespace halfstep::data
