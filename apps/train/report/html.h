// What the report and the comparison of runs share. A page needs no server, no network and no script.
#pragma once

#include <string>
#include <vector>

namespace halfstep::train {

using TextRows = std::vector<std::vector<std::string>>;

std::string escaped(const std::string& text);
/// The first row is the header.
std::string html_table(const TextRows& rows, const char* style);
/// `title` is plain text, and the others are HTML.
std::string html_page(const std::string& title, const std::string& subtitle, const std::string& body,
                      bool reloads = false);
/// As a chart's title has it.
std::string title_of(std::string measure);

}  // namespace halfstep::train
