#pragma once

#include <cstddef>
#include <filesystem>
#include <iosfwd>
#include <string>
#include <string_view>
#include <vector>

namespace halfstep::data {

/// The most bytes of a file that is unpacked and held whole.
std::size_t largest_in_memory();

/// As UTF-8, with no byte-order mark. `encoding` is any name that iconv knows, and `name` is for messages.
std::string read_text(std::istream& stream, const std::string& name, const std::string& encoding = "UTF-8");
/// The file may be gzipped.
std::string read_text(const std::filesystem::path& path, const std::string& encoding = "UTF-8");

/// Takes the first line off `rest`, with its LF, CR LF or CR, and returns it without.
std::string_view take_line(std::string_view& rest);
std::size_t count_line_ends(std::string_view text);

std::string_view trimmed(std::string_view text);
std::string ascii_lower(std::string_view text);
/// For comparing: in lower case, with each character in its plain form, by Unicode's rules.
std::string case_folded(const std::string& text);
/// Whether it is from one to nine digits.
bool is_number(std::string_view text);
/// The first dozen, for a message.
std::string list_of(const std::vector<std::string>& names);

}  // namespace halfstep::data
