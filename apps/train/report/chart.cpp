#include "halfstep/apps/train/report/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

namespace halfstep::train {
namespace {

using Points = std::vector<std::pair<double, double>>;

struct Axis {
  void include(double value) {
    low = std::min(low, value);
    high = std::max(high, value);
  }

  /// Widens it to round numbers, which are `least_step` or more apart.
  void round_out(double least_step) {
    const double span = high > low ? high - low : (high == 0 ? 1 : std::abs(high));
    const double decade = std::pow(10, std::floor(std::log10(span / 5)));
    for (const double factor : {10, 5, 2, 1}) {
      if (span / (factor * decade) <= 6) step = std::max(factor * decade, least_step);
    }
    if (high == low) include(low - step), include(high + step);
    low = std::floor(low / step) * step;
    high = std::ceil(high / step) * step;
  }

  std::vector<double> ticks() const {
    std::vector<double> values;
    for (auto i = std::llround(low / step); i <= std::llround(high / step); ++i) {
      values.push_back(static_cast<double>(i) * step);
    }
    return values;
  }

  double pixel(double value) const { return from + (to - from) * (value - low) / (high - low); }

  double from;
  double to;
  double low = std::numeric_limits<double>::infinity();
  double high = -low;
  double step = 1;
};

Points drawable(const Series& series, bool is_log) {
  constexpr std::size_t most_points = 400;
  Points finite;
  for (const auto& [x, y] : series.points) {
    if (std::isfinite(y) && (!is_log || y > 0)) finite.emplace_back(x, is_log ? std::log10(y) : y);
  }
  const std::size_t group = 1 + finite.size() / most_points;
  Points means;
  for (std::size_t i = 0; i < finite.size(); ++i) {
    const auto size = static_cast<double>(std::min(group, finite.size() - i / group * group));
    if (i % group == 0) means.emplace_back(0, 0);
    means.back().first += finite[i].first / size;
    means.back().second += finite[i].second / size;
  }
  return means;
}

std::string marks(const Points& points, Series::Style style, const Axis& x, const Axis& y) {
  using Style = Series::Style;
  std::string line;
  std::string svg;
  for (const auto& [at, value] : points) {
    const double left = x.pixel(at);
    const double top = y.pixel(value);
    line += fmt::format("{:.1f},{:.1f} ", left, top);
    if (style == Style::crosses) svg += fmt::format(R"(<path d="M{:.1f} {:.1f}l6 6m0 -6l-6 6"/>)", left - 3, top - 3);
    if (style == Style::bars) {
      svg += fmt::format(R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"/>)", left, top,
                         x.pixel(at + 0.85) - left, y.from - top);
    } else if ((style == Style::dotted_line && points.size() < 60) || points.size() == 1) {
      svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3"/>)", left, top);
    }
  }
  return style == Style::line || style == Style::dotted_line ? fmt::format(R"(<polyline points="{}"/>{})", line, svg)
                                                             : svg;
}

std::string grid(const Axis& x, const Axis& y, bool is_log) {
  std::string svg;
  for (const double tick : y.ticks()) {
    svg += fmt::format(
        R"(<path class="grid" d="M{0} {1:.1f}H{2}"/><text x="{3}" y="{4:.1f}" text-anchor="end">{5:.6g}</text>)",
        x.from, y.pixel(tick), x.to, x.from - 6, y.pixel(tick) + 4, is_log ? std::pow(10, tick) : tick);
  }
  for (const double tick : x.ticks()) {
    svg +=
        fmt::format(R"(<text x="{:.1f}" y="{}" text-anchor="middle">{:.0f}</text>)", x.pixel(tick), y.from + 16, tick);
  }
  return svg;
}

}  // namespace

std::string Chart::html() const {
  Axis x{58, 380};
  Axis y{190, 10};
  std::vector<Points> drawn;
  for (const Series& one : series) {
    for (const auto& [at, value] : drawn.emplace_back(drawable(one, is_log))) {
      x.include(at);
      y.include(value);
      if (one.style == Series::Style::bars) x.include(at + 1), y.include(0);
    }
  }
  if (x.low > x.high) return "";
  if (band) x.include(band->first), x.include(band->second);
  x.round_out(1);
  y.round_out(is_log ? 1 : 0);

  std::string svg = grid(x, y, is_log);
  std::string legend;
  if (band) {
    svg += fmt::format(R"(<rect class="band" x="{:.1f}" y="{}" width="{:.1f}" height="{}"/>)", x.pixel(band->first),
                       y.to, x.pixel(band->second) - x.pixel(band->first), y.from - y.to);
    legend = fmt::format(R"(<span class="band">{}</span>)", band_name);
  }
  for (std::size_t i = 0; i < series.size(); ++i) {
    svg += fmt::format(R"(<g class="s{}">{}</g>)", i, marks(drawn[i], series[i].style, x, y));
    if (series.size() > 1 && !drawn[i].empty()) {
      legend += fmt::format(R"(<span class="s{}">{}</span>)", i, series[i].name);
    }
  }
  return fmt::format(
      R"(<figure><figcaption><b>{0}</b>{1}</figcaption><svg viewBox="0 0 400 226" role="img" aria-label="{0}">{2})"
      R"(<text x="219" y="222" text-anchor="middle">{3}</text></svg></figure>)"
      "\n",
      title, legend, svg, x_label);
}

}  // namespace halfstep::train
