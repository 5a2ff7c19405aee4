// Small charts. They have no background, and their colours are of middle brightness, so they read on white and black.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

namespace svg {

inline constexpr const char* grey = "#768390";
inline constexpr std::array colours = {"#3b82e6", "#d9730d", "#2a9d5c", "#b061d6"};

inline std::string number(double value, int digits = 4) {
  std::ostringstream text;
  text.precision(digits);
  text << value;
  return text.str();
}

class Picture {
 public:
  Picture(int height, const std::string& title) {
    out_.precision(4);
    out_ << "<svg xmlns='http://www.w3.org/2000/svg' width='680' height='" << height << "' viewBox='0 0 680 " << height
         << "' font-family='Helvetica, Arial, sans-serif' font-size='13'>\n<g font-weight='bold'>";
    text(10, 18, title);
    out_ << "</g>\n";
  }

  void text(double x, double y, const std::string& words, const char* anchor = "start", const char* colour = grey) {
    out_ << "<text x='" << x << "' y='" << y << "' text-anchor='" << anchor << "' fill='" << colour << "'>" << words
         << "</text>\n";
  }

  void box(double x, double y, double width, double height, const char* colour, double opacity = 1) {
    out_ << "<rect x='" << x << "' y='" << y << "' width='" << width << "' height='" << height << "' fill='" << colour
         << "' opacity='" << opacity << "'/>\n";
  }

  void line(const std::vector<std::array<double, 2>>& points, const char* colour, bool dashed) {
    out_ << "<polyline fill='none' stroke='" << colour << "' stroke-width='" << (dashed && colour != grey ? 4 : 2)
         << (dashed ? "' stroke-dasharray='5 7" : "") << "' points='";
    for (const auto& [x, y] : points) out_ << x << ',' << y << ' ';
    out_ << "'/>\n";
  }

  void save(const std::filesystem::path& path) const {
    std::ofstream file(path);
    if (!(file << out_.str() << "</svg>\n" << std::flush)) throw std::runtime_error("cannot write " + path.string());
  }

 private:
  std::ostringstream out_;
};

// It runs from its first tick to its last. With a base, the ticks are exponents and the axis is logarithmic.
struct Axis {
  double share(double value) const {
    const double place = base > 0 ? std::log(value) / std::log(base) : value;
    return std::clamp((place - ticks.front()) / (ticks.back() - ticks.front()), 0.0, 1.0);
  }
  double value_at(double tick) const { return base > 0 ? std::pow(base, tick) : tick; }
  std::string label_at(double tick) const {
    return base > 0 ? number(base) + "<tspan dy='-5' font-size='11'>" + number(tick) + "</tspan>" : number(tick);
  }

  std::string name;
  std::vector<double> ticks;
  double base = 0;
};

struct Series {
  std::string name;
  std::vector<std::array<double, 2>> points = {};
  bool dashed = false;
};

// A dashed line across the chart, at a value of x or of y.
struct Mark {
  std::string name;
  double value;
  bool is_x = true;
};

// A point that is not finite is left out.
inline Picture lines(const std::string& title, const Axis& x, const Axis& y, const std::vector<Series>& all,
                     const std::vector<Mark>& marks = {}) {
  constexpr double left = 55;
  constexpr double width = 600;
  constexpr double top = 76;
  constexpr double height = 195;
  const auto across = [&](double value) { return left + width * x.share(value); };
  const auto down = [&](double value) { return top + height * (1 - y.share(value)); };

  Picture picture(320, title);
  picture.text(10, 57, y.name);
  picture.text(left + width / 2, 312, x.name, "middle");
  for (const double tick : x.ticks) picture.text(across(x.value_at(tick)), 292, x.label_at(tick), "middle");
  for (const double tick : y.ticks) {
    picture.box(left, down(y.value_at(tick)), width, 1, grey, 0.25);
    picture.text(left - 8, down(y.value_at(tick)) + 4, y.label_at(tick), "end");
  }
  for (const Mark& mark : marks) {
    if (mark.is_x) {
      picture.line({{across(mark.value), top}, {across(mark.value), top + height}}, grey, true);
      picture.text(across(mark.value) - 6, top + 15, mark.name, "end");
    } else {
      picture.line({{left, down(mark.value)}, {left + width, down(mark.value)}}, grey, true);
      picture.text(left + 4, down(mark.value) - 6, mark.name);
    }
  }
  double legend = 10;
  for (std::size_t s = 0; s < all.size(); ++s) {
    std::vector<std::array<double, 2>> points;
    for (const auto& [u, v] : all[s].points) {
      if (std::isfinite(v)) points.push_back({across(u), down(v)});
    }
    picture.line(points, colours.at(s), all[s].dashed);
    picture.line({{legend, 35}, {legend + 17, 35}}, colours.at(s), all[s].dashed);
    picture.text(legend + 22, 39, all[s].name, "start", colours.at(s));
    legend += 40 + 7.2 * static_cast<double>(all[s].name.size());
  }
  return picture;
}

struct Bar {
  std::string name;
  std::vector<double> parts;
  std::string note = {};
};

inline Picture bars(const std::string& title, const std::vector<std::string>& parts, const std::vector<Bar>& all) {
  const double top = parts.empty() ? 32 : 54;
  Picture picture(static_cast<int>(top) + 28 * static_cast<int>(all.size()), title);
  for (std::size_t p = 0; p < parts.size(); ++p) {
    picture.box(10 + 140.0 * static_cast<double>(p), 29, 11, 11, colours.at(p));
    picture.text(26 + 140.0 * static_cast<double>(p), 39, parts[p], "start", colours.at(p));
  }
  const auto total_of = [](const Bar& bar) {
    double total = 0;
    for (const double part : bar.parts) total += part;
    return total;
  };
  double longest = 0;
  for (const Bar& bar : all) longest = std::max(longest, total_of(bar));
  double y = top;
  for (const Bar& bar : all) {
    picture.text(190, y + 14, bar.name, "end");
    double x = 200;
    for (std::size_t p = 0; p < bar.parts.size(); ++p) {
      picture.box(x, y, 340 * bar.parts[p] / longest, 19, colours.at(p));
      x += 340 * bar.parts[p] / longest;
    }
    picture.text(x + 6, y + 14, number(total_of(bar), 3) + bar.note);
    y += 28;
  }
  return picture;
}

}  // namespace svg
