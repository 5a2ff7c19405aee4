#include "halfstep/apps/data/text/text_file.h"

#include <iconv.h>
#include <utf8proc.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <functional>
#include <memory>

#include "halfstep/core/check.h"
#include "halfstep/core/driver.h"
#include "halfstep/core/io/file.h"

namespace halfstep::data {
namespace {

using Chunk = std::array<char, 1 << 16>;

bool ends_line(char c) { return c == '\n' || c == '\r'; }

/// `read` fills a chunk, and returns its bytes or 0. A huge file of the wrong kind is refused at its first chunk.
std::string decode_text(const std::function<std::size_t(Chunk&)>& read, const std::string& name,
                        const std::string& encoding) {
  iconv_t opened = iconv_open("UTF-8", encoding.c_str());
  require(reinterpret_cast<std::intptr_t>(opened) != -1,
          "--encoding {} is not known. Usual ones are utf-8, utf-16, cp1252 and latin1; `iconv -l` lists all.",
          encoding);
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, iconv_close);
  const std::size_t most_bytes = largest_in_memory();
  std::string text;
  std::string pending;
  for (bool at_end = false; !at_end;) {
    Chunk chunk;
    const std::size_t count = read(chunk);
    at_end = count == 0;
    pending.append(chunk.data(), count);
    std::string decoded(8 * pending.size() + 16, '\0');
    char* in = pending.data();
    char* out = decoded.data();
    std::size_t left = pending.size();
    std::size_t room = decoded.size();
    const bool is_valid = iconv(opened, &in, &left, &out, &room) != SIZE_MAX || (errno == EINVAL && !at_end);
    if (at_end) iconv(opened, nullptr, nullptr, &out, &room);  // It may hold a letter back, for an accent to follow.
    pending.erase(0, pending.size() - left);
    char* null = std::find(decoded.data(), out, '\0');
    text.append(decoded.data(), null);
    if (!is_valid || null != out) {
      fail("{}:{}: this line is not valid {} text. Name the file's encoding with --encoding, such as cp1252 or utf-16.",
           name, 1 + count_line_ends(text), encoding);
    }
    require(text.size() <= most_bytes, "{}: it holds over {} MiB of text, too much for this memory. Use a part of it.",
            name, most_bytes >> 20);
  }
  if (text.starts_with("\xef\xbb\xbf")) text.erase(0, 3);
  return text;
}

}  // namespace

std::size_t largest_in_memory() { return detail::driver(Device::cpu()).capacity() / 8; }

std::string read_text(std::istream& stream, const std::string& name, const std::string& encoding) {
  const auto read = [&](Chunk& chunk) {
    require(!stream.read(chunk.data(), std::ssize(chunk)).bad(), "{}: it could not be read to its end", name);
    return static_cast<std::size_t>(stream.gcount());
  };
  return decode_text(read, name, encoding);
}

std::string read_text(const std::filesystem::path& path, const std::string& encoding) {
  detail::open_for_reading(path);
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  const auto read = [&](Chunk& chunk) {
    const int count = gzread(file.get(), chunk.data(), chunk.size());
    int status = Z_OK;
    gzerror(file.get(), &status);
    require(status == Z_OK, "{}: it is {}. Copy or download it again.", path.string(),
            status == Z_BUF_ERROR ? "cut short" : "damaged");
    return static_cast<std::size_t>(count);
  };
  return decode_text(read, path.string(), encoding);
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

std::string case_folded(const std::string& text) {
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> folded(
      utf8proc_NFKC_Casefold(reinterpret_cast<const utf8proc_uint8_t*>(text.c_str())), std::free);
  return folded ? reinterpret_cast<const char*>(folded.get()) : text;
}

bool is_number(std::string_view text) {
  return !text.empty() && text.size() < 10 && text.find_first_not_of("0123456789") == std::string_view::npos;
}

std::string list_of(const std::vector<std::string>& names) {
  constexpr std::size_t most = 12;
  std::string list;
  for (std::size_t i = 0; i < std::min(names.size(), most); ++i) {
    list += fmt::format("{}{:.40}", i > 0 ? ", " : "", names[i]);
  }
  return names.size() > most ? fmt::format("{} and {} more", list, names.size() - most) : list;
}

}  // namespace halfstep::data
