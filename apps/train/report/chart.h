// Plots as inline SVG, so that a report needs no script. Their colours come from the page's style sheet, by class.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace halfstep::train {

struct Series {
  enum class Style : std::uint8_t { line, dotted_line, crosses, bars };

  std::string name;
  Style style = Style::line;
  /// By x. Those that are not finite are left out, and a long line is averaged down.
  std::vector<std::pair<double, double>> points = {};
};

struct Chart {
  /// A <figure>, or nothing if there is no point to show.
  std::string html() const;

  std::string title;
  std::vector<Series> series;
  std::string x_label = "step";
  bool is_log = false;
  /// A range of x that is shaded, with its name.
  std::optional<std::pair<double, double>> band = {};
  std::string band_name = {};
};

}  // namespace halfstep::train
