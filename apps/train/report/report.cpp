#include "halfstep/apps/train/report/report.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>

#include "halfstep/apps/train/report/chart.h"
#include "halfstep/apps/train/terminal.h"
#include "halfstep/core/check.h"

namespace halfstep::train {
namespace {

constexpr const char* report_style = R"(
:root { color-scheme: light dark; --ink: #1d232b; --dim: #5d6875; --line: #dde2e8; --panel: #f4f6f9; --page: #fff; }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ee; --dim: #9aa5b3; --line: #343c47; --panel: #1e242c; --page: #14181e; } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--page); max-width: 1200px; margin: auto; padding: 16px; }
h1 { font-size: 24px; margin: 0; } h2 { font-size: 18px; margin: 28px 0 6px; }
p { color: var(--dim); margin: 4px 0 12px; overflow-wrap: anywhere; }
pre, .tiles div { background: var(--panel); border-radius: 6px; padding: 8px 12px; }
pre { white-space: pre-wrap; overflow-wrap: anywhere; }
.tiles { display: grid; grid-template-columns: repeat(auto-fit, minmax(130px, 1fr)); gap: 8px; color: var(--dim); }
.tiles b { display: block; font-size: 20px; color: var(--ink); }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(330px, 100%), 1fr)); gap: 20px; margin-top: 24px; }
figure { margin: 0; } figcaption span { margin-left: 12px; font-size: 13px; white-space: nowrap; }
figcaption span::before { content: "\25A0  "; }
svg text { font-size: 12px; fill: var(--dim); } svg .grid { stroke: var(--line); }
svg g { fill: currentColor; } svg g polyline, svg g path { fill: none; stroke: currentColor; stroke-width: 1.6; stroke-linejoin: round; }
.s0 { color: #2f7de1; } .s1 { color: #dd6b20; } .band { color: #2f9e63; } svg .band { fill: currentColor; opacity: .14; }
.scroll { overflow-x: auto; } table { border-collapse: collapse; font-size: 13px; }
th, td { text-align: left; padding: 3px 12px 3px 0; border-bottom: 1px solid var(--line); white-space: nowrap; }
.texts { width: 100%; table-layout: fixed; font-size: 14px; } .texts tr > * { white-space: normal; overflow-wrap: anywhere; vertical-align: top; }
.matrix td { text-align: center; min-width: 28px; padding: 3px; }
.matrix th { max-width: 12em; max-height: 12em; overflow: hidden; text-overflow: ellipsis; }
.matrix tr:first-child th { writing-mode: vertical-rl; text-align: right; padding: 4px 0; }
)";

std::string escaped(const std::string& text) {
  std::string safe;
  for (const char c : printable(text)) {
    const bool is_markup = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    safe += is_markup ? fmt::format("&#{};", static_cast<int>(c)) : std::string{c};
  }
  return safe;
}

/// The first row is the header.
std::string html_table(const std::vector<std::vector<std::string>>& rows, const char* style) {
  std::string html;
  for (const auto& row : rows) {
    const char* tag = html.empty() ? "th" : "td";
    html += "<tr>";
    for (const std::string& cell : row) html += fmt::format("<{0}>{1}</{0}>", tag, escaped(cell));
    html += "</tr>\n";
  }
  return fmt::format(R"(<div class="scroll"><table class="{}">{}</table></div>)", style, html);
}

std::string samples_section(const std::vector<Sample>& samples) {
  std::vector<std::vector<std::string>> rows = {{"Source", "The model gives", "Wanted"}};
  for (const Sample& sample : samples) rows.push_back({sample.source, sample.output, sample.target});
  return "<h2>Sample translations</h2>" + html_table(rows, "texts");
}

std::string confusion_section(const Validation& validation) {
  const std::vector<std::string>& classes = validation.classes;
  constexpr std::size_t most_shown = 30;
  std::map<std::pair<std::size_t, std::size_t>, double> cells;
  std::vector<double> totals(classes.size());
  std::vector<double> mistakes(classes.size());
  for (const auto& [truth, predicted, count] : validation.confusion) {
    require(truth >= 0 && truth < std::ssize(classes), "fit: a validation's confusion has class {}, but it names {}",
            truth, classes.size());
    totals[truth] += cells[{truth, predicted}] = static_cast<double>(count);
    if (truth != predicted) mistakes[truth] += static_cast<double>(count);
  }
  std::vector<std::size_t> shown(classes.size());
  std::iota(shown.begin(), shown.end(), 0);
  std::ranges::stable_sort(shown, std::greater(), [&](std::size_t i) { return mistakes[i]; });
  shown.resize(std::min(shown.size(), most_shown));
  std::ranges::sort(shown);

  std::string html = "<tr><th></th>";
  for (const std::size_t column : shown) html += "<th>" + escaped(classes[column]) + "</th>";
  for (const std::size_t row : shown) {
    html += "</tr>\n<tr><th>" + escaped(classes[row]) + "</th>";
    for (const std::size_t column : shown) {
      const double count = cells[{row, column}];
      html += count == 0
                  ? "<td></td>"
                  : fmt::format(R"x(<td style="background: rgb({} / {:.2f})">{}</td>)x",
                                row == column ? "47 125 225" : "221 107 32", 0.08 + 0.6 * count / totals[row], count);
    }
  }
  return fmt::format(
      R"(<h2>Confusion matrix</h2><p>A row for each true class, and a column for each predicted one.{}</p>)"
      R"(<div class="scroll"><table class="matrix">{}</tr></table></div>)",
      shown.size() < classes.size() ? fmt::format(" These are the {} classes with the most mistakes.", most_shown) : "",
      html);
}

Chart gradient_chart(const amp::Trace& trace) {
  double total = 0;
  for (const auto& [exponent, count] : trace.gradient_exponents) total += static_cast<double>(count);
  Series shares{"", Series::Style::bars};
  for (const auto& [exponent, count] : trace.gradient_exponents) {
    const double percent = 100 * static_cast<double>(count) / total;
    if (percent > 0.01 || exponent > 0) shares.points.emplace_back(exponent, percent);
  }
  return {
      "Gradient magnitudes, %", {shares},      fmt::format("power of two, at loss scale {}", trace.loss_scale), false,
      std::pair(-24.0, 16.0),   "FP16's range"};
}

std::string charts_section(const Report& report) {
  using Style = Series::Style;
  const auto series = [&](const std::string& name, const std::string& metric, Style style = Style::line) {
    return report.history.contains(metric) ? Series{name, style, report.history.at(metric)} : Series{name};
  };
  const auto validated = [&](const std::string& metric) {
    return series("validation", "validation " + metric, Style::dotted_line);
  };
  std::string html = Chart{"Loss", {series("training", "loss"), validated("loss")}}.html();
  for (const auto& [name, value] : report.validation.measures) {
    std::string title = name == "bleu" ? "BLEU" : escaped(name);
    std::ranges::replace(title, '_', ' ');
    html += Chart{"Validation " + title, {validated(name)}}.html();
  }
  const Chart charts[] = {
      {"Learning rate", {series("", "lr")}},
      {"Loss scale", {series("scale", "loss_scale"), series("skipped step", "skipped", Style::crosses)}, "step", true},
      {"Gradient norm", {series("", "grad_norm")}, "step", true},
      gradient_chart(report.trace),
      {"Hessian's trace", {series("", "hessian_trace")}}};
  for (const Chart& chart : charts) html += chart.html();
  return "<div class=\"charts\">" + html + "</div>";
}

std::string tiles_section(const Report& report) {
  const auto tile = [](const std::string& name, const std::string& value) {
    return fmt::format("<div>{}<b>{}</b></div>", escaped(name), value);
  };
  const auto count = [&](const char* metric) {
    return report.history.contains(metric) ? report.history.at(metric).size() : 0;
  };
  std::string html = tile("step", fmt::format("{} of {}", count("lr"), report.steps));
  for (const auto& [name, points] : report.history) {
    if (name.starts_with("validation ") && !name.ends_with("examples")) {
      html += tile(name, fmt::format("{:.4g}", points.back().second));
    }
  }
  return "<div class=\"tiles\">" + html + tile("skipped steps", std::to_string(count("skipped"))) + "</div>";
}

std::string precision_section(const Report& report) {
  if (report.trace.ops.empty()) return "";
  std::string promoted;
  for (const std::string& kept : report.promoted) {
    promoted += (promoted.empty() ? "<p>Kept in FP32 after an overflow: " : ", ") + escaped(kept);
  }
  return "<h2>Precision</h2><p>Each op on a few examples of a recent step. Underflow and overflow are the shares of an "
         "FP16 gradient that the loss scale loses.</p>" +
         promoted + (promoted.empty() ? "" : ".</p>") + html_table(report.trace.rows(), "ops");
}

}  // namespace

void Report::add(const Json& record) {
  const double step = record.value("step", 0.0);
  const auto add_numbers = [&](const std::string& prefix, const Json& fields) {
    for (const auto& [name, value] : fields.items()) {
      if (value.is_number() && name != "step" && name != "epoch" && name != "time")
        history[prefix + name].emplace_back(step, value);
    }
  };
  add_numbers("", record);
  if (record.contains("validation")) add_numbers("validation ", record["validation"]);
  if (!record.value("applied", true)) history["skipped"].emplace_back(step, record.value("loss_scale", 1.0));
}

std::string Report::html() const {
  std::string body = validation.warning.empty() ? "" : "<pre><b>" + escaped(validation.warning) + "</b></pre>";
  body += tiles_section(*this) + charts_section(*this);
  if (!about_data.empty()) {
    body += "<h2>Data</h2><pre>";
    std::istringstream lines(about_data);
    for (std::string line; std::getline(lines, line);) body += escaped(line) + '\n';
    body += "</pre>";
  }
  if (!validation.samples.empty()) body += samples_section(validation.samples);
  if (!validation.confusion.empty()) body += confusion_section(validation);
  if (!command.empty()) body += "<h2>To repeat this run</h2><pre>" + escaped(command) + "</pre>";
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">{0}
<title>halfstep: {1}</title><style>{2}</style></head>
<body><h1>{1}</h1><p>{3} &middot; {4}</p>
{5}
{6}
</body></html>
)",
                     status == "running" ? R"(<meta http-equiv="refresh" content="15">)" : "", escaped(model),
                     report_style, escaped(summary), escaped(status), body, precision_section(*this));
}

}  // namespace halfstep::train
