#include "halfstep/apps/data/text/text_file.h"

#include <iconv.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <memory>

#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"

namespace halfstep::data {
namespace {

constexpr std::size_t chunk_bytes = 1 << 16;

bool ends_line(char c) { return c == '\n' || c == '\r'; }

/// It gives up at the first line that is too long, so a huge file of the wrong kind costs no memory.
std::string read_lines(std::istream& stream, const std::string& name) {
  std::string bytes;
  std::size_t line_length = 0;
  std::array<char, chunk_bytes> chunk;
  while (stream.read(chunk.data(), chunk.size()).gcount() > 0) {
    for (const char c : std::string_view(chunk.data(), stream.gcount())) {
      line_length = ends_line(c) ? 0 : line_length + 1;
      if (line_length <= longest_line) continue;
      fail("{}:{}: the line is longer than the limit of {} MiB. Is it a text file with one example to a line?", name,
           1 + count_line_ends(bytes), longest_line >> 20);
    }
    bytes.append(chunk.data(), stream.gcount());
  }
  require(!stream.bad(), "{}: it could not be read to its end", name);
  return bytes;
}

}  // namespace

std::string read_text(std::istream& stream, const std::string& name, const std::string& encoding) {
  iconv_t opened = iconv_open("UTF-8", encoding.c_str());
  require(reinterpret_cast<std::intptr_t>(opened) != -1,
          "--encoding {} is not known. Usual ones are utf-8, utf-16, cp1252 and latin1; `iconv -l` lists all.",
          encoding);
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  std::string bytes = read_lines(stream, name);
  std::string text;
  std::array<char, chunk_bytes> chunk;
  char* in = bytes.data();
  for (std::size_t in_left = bytes.size(); in_left > 0;) {
    char* out = chunk.data();
    std::size_t room = chunk.size();
    const bool is_valid = iconv(opened, &in, &in_left, &out, &room) != SIZE_MAX || errno == E2BIG;
    text.append(chunk.data(), out);
    const char* null = std::find(chunk.data(), out, '\0');
    if (is_valid && null == out) continue;
    text.resize(text.size() - (out - null));
    fail("{}:{}: this line is not valid {} text. Name the file's encoding with --encoding, such as cp1252 or utf-16.",
         name, 1 + count_line_ends(text), encoding);
  }
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  return text;
}

std::string read_text(const std::filesystem::path& path, const std::string& encoding) {
  std::ifstream file = detail::open_for_reading(path);
  return read_text(file, path.string(), encoding);
}

std::string_view take_line(std::string_view& rest) {
  const std::string_view line(rest.begin(), std::ranges::find_if(rest, ends_line));
  rest.remove_prefix(line.size());
  if (!rest.empty()) rest.remove_prefix(rest.starts_with("\r\n") ? 2 : 1);
  return line;
}

std::size_t count_line_ends(std::string_view text) {
  std::size_t count = 0;
  for (std::size_t i = 0; i < text.size(); ++i) count += ends_line(text[i]) && text.substr(i, 2) != "\r\n" ? 1 : 0;
  return count;
}

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view spaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(spaces), text.size()));
  return text.substr(0, text.find_last_not_of(spaces) + 1);
}

std::string ascii_lower(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return lower;
}

}  // namespace halfstep::data
