#include "halfstep/apps/train/report/report.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>

#include "halfstep/apps/train/report/chart.h"
#include "halfstep/apps/train/report/html.h"
#include "halfstep/core/check.h"

namespace halfstep::train {
namespace {

std::string samples_section(const std::vector<Sample>& samples) {
  TextRows rows = {{"Source", "The model gives", "Wanted"}};
  for (const Sample& sample : samples) rows.push_back({sample.source, sample.output, sample.target});
  return "<h2>Sample translations</h2>" + html_table(rows, "texts");
}

std::string classes_section(const Validation& validation) {
  TextRows rows = {{"Class", "Examples", "Precision", "Recall", "F1"}};
  for (const ClassScore& score : class_scores(validation)) {
    rows.push_back({validation.classes[score.index], std::to_string(score.examples),
                    fmt::format("{:.3f}", score.precision), fmt::format("{:.3f}", score.recall),
                    fmt::format("{:.3f}", score.f1)});
  }
  return "<h2>Classes</h2>" + html_table(rows, "classes");
}

std::string confusion_section(const Validation& validation) {
  const std::vector<std::string>& classes = validation.classes;
  constexpr std::size_t most_shown = 30;
  std::map<std::pair<std::size_t, std::size_t>, double> cells;
  std::vector<double> totals(classes.size());
  std::vector<double> mistakes(classes.size());
  for (const auto& [truth, predicted, count] : validation.confusion) {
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
    Series all = series("validation", "validation " + metric, Style::dotted_line);
    if (report.before && (metric == "loss" || report.before->measures.contains(metric))) {
      all.points.insert(all.points.begin(),
                        {0, metric == "loss" ? report.before->loss : report.before->measures.at(metric)});
    }
    return all;
  };
  std::string html = Chart{"Loss", {series("training", "loss"), validated("loss")}}.html();
  for (const auto& [name, value] : report.validation.measures) {
    html += Chart{"Validation " + title_of(name), {validated(name)}}.html();
  }
  const Series scales = series("scale", "loss_scale");
  const bool is_fp16 = report.precision == "fp16";
  const bool is_scaled =
      is_fp16 || std::ranges::any_of(scales.points, [](const auto& point) { return point.second != 1; });
  const Chart charts[] = {
      {"Learning rate", {series("", "lr")}},
      is_scaled ? Chart{"Loss scale", {scales, series("skipped step", "skipped", Style::crosses)}, "step", true}
                : Chart(),
      {"Gradient norm", {series("", "grad_norm")}, "step", true},
      is_fp16 ? gradient_chart(report.trace) : Chart(),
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

std::string memory_section(const Report& report) {
  if (report.memory.total() == 0) return "";
  TextRows rows = {{"At the peak", "Size", "Share"}};
  Json parts = json_of(report.memory);
  parts["in all"] = report.memory.total();
  for (const auto& [key, bytes] : parts.items()) {
    std::string name = key;
    std::ranges::replace(name, '_', ' ');
    rows.push_back({name, detail::byte_count(bytes),
                    fmt::format("{:.0f}%", 100 * bytes.get<double>() / static_cast<double>(report.memory.total()))});
  }
  return "<h2>Memory</h2><p>" + escaped(report.memory_measures) + "</p>" + html_table(rows, "classes");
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
      if (value.is_number() && name != "step" && name != "epoch" && name != "time") {
        history[prefix + name].emplace_back(step, value);
      }
    }
  };
  add_numbers("", record);
  if (record.contains("validation")) add_numbers("validation ", record["validation"]);
  if (!record.value("applied", true)) history["skipped"].emplace_back(step, record.value("loss_scale", 1.0));
}

std::string Report::html() const {
  std::string body = validation.warning.empty() ? "" : "<pre><b>" + escaped(validation.warning) + "</b></pre>";
  body += tiles_section(*this);
  if (before) body += "<p>Before training: " + escaped(to_string(*before)) + "</p>";
  body += charts_section(*this);
  if (!about_data.empty()) {
    body += "<h2>Data</h2><pre>";
    std::istringstream lines(about_data);
    for (std::string line; std::getline(lines, line);) body += escaped(line) + '\n';
    body += "</pre>";
  }
  if (!validation.samples.empty()) body += samples_section(validation.samples);
  if (!validation.confusion.empty()) {
    body += classes_section(validation);
    body += confusion_section(validation);
  }
  body += traces_section(hessian_traces,
                         "These are AdaHessian's sums of the Hessian's diagonal, averaged over about a hundred steps.");
  if (!command.empty()) body += "<h2>To repeat this run</h2><pre>" + escaped(command) + "</pre>";
  return html_page(
      model, escaped(fmt::format("{} on {} in {}", optimizer, device, precision)) + " &middot; " + escaped(status),
      body + memory_section(*this) + precision_section(*this), status == "running");
}

}  // namespace halfstep::train
