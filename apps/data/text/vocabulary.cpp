#include "halfstep/apps/data/text/vocabulary.h"

#include <openssl/evp.h>

#include <cstring>
#include <map>

#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"
#include "halfstep/core/io/json.h"

namespace halfstep::data {
namespace {

// A spiece.model is a protocol buffer, whose classes not every SentencePiece installs. Each of its fields is a number
// and a wire type in one varint, and then a value.
//
//   model:  1 piece, repeated   2 trainer   3 normaliser
//   piece:  1 text   2 score   3 type       trainer:  3 algorithm       normaliser:  2 rules
enum WireType : std::uint8_t { varint = 0, eight_bytes = 1, sized = 2, four_bytes = 5 };
enum PieceType : std::uint8_t { normal_piece = 1, unknown_piece = 2, control_piece = 3, user_piece = 4 };

constexpr const char* not_sentencepiece = "it is not a SentencePiece model, or is damaged. Copy or download it again.";

std::uint64_t take_varint(std::string_view& bytes) {
  std::uint64_t value = 0;
  for (int shift = 0;; shift += 7) {
    require(!bytes.empty() && shift < 64, "{}", not_sentencepiece);
    const auto byte = static_cast<std::uint8_t>(bytes[0]);
    bytes.remove_prefix(1);
    value |= std::uint64_t{byte & 0x7fU} << shift;
    if (byte < 0x80) return value;
  }
}

/// Each field's bytes, in order, by its number.
std::map<std::uint64_t, std::vector<std::string_view>> fields_of(std::string_view bytes) {
  std::map<std::uint64_t, std::vector<std::string_view>> fields;
  while (!bytes.empty()) {
    const std::uint64_t tag = take_varint(bytes);
    std::uint64_t size = tag % 8 == four_bytes ? 4 : 8;
    if (tag % 8 == sized) size = take_varint(bytes);
    if (std::string_view rest = bytes; tag % 8 == varint) size = (take_varint(rest), bytes.size() - rest.size());
    require(size <= bytes.size(), "{}", not_sentencepiece);
    fields[tag / 8].push_back(bytes.substr(0, size));
    bytes.remove_prefix(size);
  }
  return fields;
}

std::string_view field_of(std::string_view message, std::uint64_t number, std::string_view otherwise = "") {
  const std::vector<std::string_view> values = fields_of(message)[number];
  return values.empty() ? otherwise : values.back();
}

std::string sized_field(int number, std::string_view bytes) {
  std::string field(1, static_cast<char>(number << 3 | sized));
  std::size_t size = bytes.size();
  for (; size >= 0x80; size >>= 7) field += static_cast<char>(size | 0x80);
  return (field + static_cast<char>(size)).append(bytes);
}

std::string from_base64(const std::string& text) {
  std::string bytes(text.size(), '\0');
  const int size = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                                   reinterpret_cast<const unsigned char*>(text.data()), static_cast<int>(text.size()));
  require(size >= 0, "its precompiled_charsmap is not base64");
  return bytes.substr(0, size - (text.size() - 1 - text.find_last_not_of('=')));
}

std::string to_base64(const std::string& bytes) {
  std::string text(bytes.size() / 3 * 4 + 5, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                              reinterpret_cast<const unsigned char*>(bytes.data()), static_cast<int>(bytes.size())));
  return text;
}

/// Strip and Replace only tidy spaces, which part words anyway.
std::string rules_in(const nlohmann::json& normaliser) {
  if (normaliser.is_null()) return "";
  const std::string type = normaliser.at("type");
  if (type == "Precompiled") return from_base64(normaliser.at("precompiled_charsmap"));
  require(type == "Sequence" || type == "Strip" ||
              (type == "Replace" && normaliser.at("pattern").value("Regex", "") == " {2,}"),
          "its normalizer {} is not one that T5 has, and is not supported", type);
  std::string rules;
  for (const auto& part : normaliser.value("normalizers", nlohmann::json::array())) rules += rules_in(part);
  return rules;
}

}  // namespace

Vocabulary Vocabulary::from_sentencepiece(std::string_view bytes) {
  require(field_of(field_of(bytes, 2), 3, "\1") == "\1", "its model_type is not unigram, as T5's is");
  Vocabulary vocabulary{{}, std::string(field_of(field_of(bytes, 3), 2))};
  auto fields = fields_of(bytes);
  for (const std::string_view message : fields[1]) {
    Piece& piece = vocabulary.pieces.emplace_back(Piece{std::string(field_of(message, 1))});
    field_of(message, 2).copy(reinterpret_cast<char*>(&piece.score), sizeof piece.score);
    // transformers leaves the pieces for single bytes unused, and gives the unknown token in their place.
    const std::string_view type = field_of(message, 3, "\1");
    const auto is = [&](PieceType wanted) { return type.starts_with(static_cast<char>(wanted)); };
    if (!is(normal_piece)) piece.kind = is(user_piece) ? Piece::Kind::added : Piece::Kind::unused;
    if (is(unknown_piece) || is(control_piece)) piece.kind = Piece::Kind::special;
  }
  require(!vocabulary.pieces.empty(), "{}", not_sentencepiece);
  return vocabulary;
}

Vocabulary Vocabulary::from_json(const std::filesystem::path& file) {
  const std::string text = detail::read_file(file, 256 << 20);
  detail::require_modest(text);
  try {
    const auto json = nlohmann::json::parse(text);
    const auto& model = json.at("model");
    require(model.value("type", "Unigram") == "Unigram", "its model is {}, and T5's is Unigram",
            model.value("type", ""));
    Vocabulary vocabulary{{}, rules_in(json.value("normalizer", nlohmann::json()))};
    for (const auto& entry : model.at("vocab")) vocabulary.pieces.push_back({entry.at(0), entry.at(1)});
    for (const auto& token : json.value("added_tokens", nlohmann::json::array())) {
      require(!token.value("single_word", false), "its added token {} has single_word, which is not supported",
              token.at("content").dump());
      vocabulary.add_token(token.at("content"), token.at("id"), token.value("special", false));
    }
    return vocabulary;
  } catch (const nlohmann::json::exception& error) {
    fail("it is damaged, or not a tokenizer: {:.200}", error.what());
  }
}

void Vocabulary::add_token(const std::string& text, std::int64_t id, bool is_special) {
  require(id >= 0 && id < std::ssize(pieces) + 100'000 && !text.empty(), "its added token '{}' has the id {}", text,
          id);
  while (std::ssize(pieces) <= id) {
    pieces.push_back({fmt::format("<unused {}>", pieces.size()), 0, Piece::Kind::unused});
  }
  pieces[id] = {text, pieces[id].score, is_special ? Piece::Kind::special : Piece::Kind::added};
}

std::string Vocabulary::to_sentencepiece() const {
  std::string model;
  for (std::size_t id = 0; id < pieces.size(); ++id) {
    const Piece& piece = pieces[id];
    const bool is_plain = piece.kind == Piece::Kind::plain;
    const PieceType type = id == 2 ? unknown_piece : (is_plain ? normal_piece : control_piece);
    std::string message = sized_field(1, is_plain ? piece.text : fmt::format("<no piece {}>", id));
    (message += static_cast<char>(2 << 3 | four_bytes))
        .append(reinterpret_cast<const char*>(&piece.score), sizeof piece.score);
    model += sized_field(1, message + static_cast<char>(3 << 3 | varint) + static_cast<char>(type));
  }
  return model + sized_field(3, sized_field(2, normaliser));
}

std::string Vocabulary::to_json() const {
  auto json = detail::Json::parse(R"({"version": "1.0", "added_tokens": [], "normalizer": null,
      "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"},
          {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true}]},
      "post_processor": {"type": "TemplateProcessing",
          "single": [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}}],
          "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}},
                   {"Sequence": {"id": "B", "type_id": 0}}, {"SpecialToken": {"id": "</s>", "type_id": 0}}],
          "special_tokens": {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}}},
      "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true},
      "model": {"type": "Unigram", "unk_id": 2, "byte_fallback": false, "vocab": []}})");
  if (!normaliser.empty()) {
    json["normalizer"] = {{"type", "Precompiled"}, {"precompiled_charsmap", to_base64(normaliser)}};
  }
  for (std::size_t id = 0; id < pieces.size(); ++id) {
    const auto& [text, score, kind] = pieces[id];
    json["model"]["vocab"].push_back(detail::Json::array({text, score}));
    if (kind != Piece::Kind::added && kind != Piece::Kind::special) continue;
    json["added_tokens"].push_back({{"id", id},
                                    {"content", text},
                                    {"single_word", false},
                                    {"lstrip", false},
                                    {"rstrip", false},
                                    {"normalized", false},
                                    {"special", kind == Piece::Kind::special}});
  }
  return json.dump(-1, ' ', false, detail::Json::error_handler_t::replace) + '\n';
}

}  // namespace halfstep::data
