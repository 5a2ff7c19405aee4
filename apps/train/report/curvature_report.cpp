#include "halfstep/apps/train/report/curvature_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "halfstep/apps/train/report/chart.h"

namespace halfstep::train {
namespace {

Chart spectrum_chart(const curvature::Density& density) {
  constexpr int points = 300;
  const double span = density.eigenvalues.back() - density.eigenvalues.front();
  Series curve{""};
  for (int i = -points / 20; span > 0 && i <= points + points / 20; ++i) {
    const double x = density.eigenvalues.front() + span * i / points;
    curve.points.emplace_back(x, std::max(density.at(x, span / 100) * span / 100, 1e-10));
  }
  return {"Share of the eigenvalues near each value", {curve}, "eigenvalue", /*is_log=*/true};
}

}  // namespace

TextRows trace_rows(std::vector<ParameterTrace> traces) {
  const auto for_each_weight = [](const ParameterTrace& own) {
    const auto& [name, weights, value, error] = own;
    return std::isnan(value) ? 0 : value / static_cast<double>(std::max<std::int64_t>(weights, 1));
  };
  std::ranges::stable_sort(traces, std::greater(), for_each_weight);
  TextRows rows = {{"parameter", "weights", "trace", "for each weight"}};
  for (const ParameterTrace& own : traces) {
    const auto& [name, weights, value, error] = own;
    rows.push_back({name, std::to_string(weights),
                    error ? fmt::format("{:.3g} +- {:.2g}", value, *error) : fmt::format("{:.3g}", value),
                    fmt::format("{:.2e}", for_each_weight(own))});
  }
  return rows;
}

std::string traces_section(const std::vector<ParameterTrace>& traces, const std::string& origin) {
  if (traces.empty()) return "";
  return "<h2>Curvature by layer</h2><p>" + origin +
         " Where the trace for each weight is large, a small change of those weights raises the loss most, so that "
         "layer limits the learning rate and suffers most from rounding. One near zero, or below it, is flat or lost "
         "in the "
         "noise.</p>" +
         html_table(trace_rows(traces), "classes");
}

std::string CurvatureReport::html() const {
  std::string tiles;
  for (std::size_t i = 0; i < top.size(); ++i) {
    tiles += fmt::format("<div>eigenvalue {}<b>{:.4g}</b>{}</div>", i + 1, top[i].value,
                         top[i].converged ? "" : fmt::format("not converged: residual {:.2g}", top[i].residual));
  }
  tiles += fmt::format("<div>trace<b>{:.4g}</b>standard error {:.2g}</div>", trace.value, trace.standard_error);
  return html_page(
      "Curvature", escaped(subtitle),
      "<div class=\"tiles\">" + tiles +
          "</div><h2>Spectrum</h2><p>Most directions are flat, and lie in the peak at zero. Those far to the "
          "right are sharp: plain gradient descent is unstable at a rate above 2 over the largest. Along "
          "any to the left of zero, the loss curves down.</p><div style=\"max-width: 640px\">" +
          spectrum_chart(density).html() + "</div>" +
          traces_section(traces, "These are sums of the Hessian's diagonal, with their standard errors."));
}

}  // namespace halfstep::train
