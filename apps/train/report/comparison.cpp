#include "halfstep/apps/train/report/comparison.h"

#include <algorithm>
#include <fstream>
#include <map>

#include "halfstep/apps/train/report/chart.h"
#include "halfstep/apps/train/report/html.h"
#include "halfstep/apps/train/run/run_folder.h"
#include "halfstep/apps/train/run/run_format.h"
#include "halfstep/apps/train/terminal.h"

namespace halfstep::train {
namespace {

namespace fs = std::filesystem;

struct ComparedRun {
  explicit ComparedRun(const fs::path& folder) {
    require(fs::exists(folder / metrics_name), "{}: it is not a run's folder, which has {}", folder.string(),
            metrics_name);
    const Json summary =
        fs::exists(folder / summary_name) ? detail::read_json(folder / summary_name) : summary_from_state(folder);
    facts = {{"run", folder.string()}};
    for (const char* key : {"model", "optimizer", "precision", "device", "status"}) {
      facts[key] = summary.value(key, Json());
    }
    std::ifstream lines(folder / metrics_name);
    for (std::string line; std::getline(lines, line);) {
      const Json record = Json::parse(line, nullptr, /*allow_exceptions=*/false);
      if (record.is_object() && record.value("step", Json()).is_number()) add(record);
    }
    std::ranges::sort(step_seconds);
    facts.update(
        {{"steps", steps},
         {"skipped_steps", skipped},
         {"seconds", seconds},
         {"step_ms", step_seconds.empty() ? Json() : Json(std::round(1000 * step_seconds[step_seconds.size() / 2]))},
         {"peak_mib", summary.value("peak_mib", Json())},
         {"peak_tensor_mib", summary.value("peak_tensor_mib", Json())}});
    facts.update(last_validation);
  }

  /// Format 1 has no summary.
  static Json summary_from_state(const fs::path& folder) {
    Json summary = Json::object();
    for (auto [key, value] : read_settings(folder)) {
      std::erase(value, '\'');
      summary[key] = value;
    }
    return summary;
  }

  void add(const Json& record) {
    const Json time = record.value("time", Json());
    const bool is_step = !record.value("validation", Json()).is_object();
    if (is_step && time.is_number() && seconds.is_number()) {
      step_seconds.push_back(time.get<double>() - seconds.get<double>());
    }
    seconds = time;
    steps = record["step"];
    skipped += record.value("applied", Json()) == false ? 1 : 0;
    const auto plot = [&](const std::string& title, const Json& value) {
      if (!value.is_number()) return;
      curves[{title, "step"}].emplace_back(steps, value);
      if (time.is_number()) curves[{title, "seconds"}].emplace_back(time, value);
    };
    if (is_step) return plot("Training loss", record.value("loss", Json()));
    last_validation = record["validation"];
    for (const auto& [name, value] : last_validation.items()) {
      if (name != "examples") plot("Validation " + title_of(name), value);
    }
  }

  Json facts;
  /// By their title and x axis.
  std::map<std::pair<std::string, std::string>, std::vector<std::pair<double, double>>> curves;

  std::int64_t steps = 0;
  std::int64_t skipped = 0;
  Json seconds;
  std::vector<double> step_seconds;
  Json last_validation = Json::object();
};

/// A row for each fact that any run has.
TextRows rows_of_facts(const Json& runs) {
  Json all = Json::object();
  for (const Json& facts : runs) all.update(facts);
  TextRows rows;
  for (const auto& [key, any] : all.items()) {
    std::vector<std::string>& row = rows.emplace_back(1, key);
    for (const Json& facts : runs) {
      const Json value = facts.value(key, Json());
      if (value.is_number_float()) {
        row.push_back(fmt::format("{:.5g}", value.get<double>()));
      } else {
        row.push_back(value.is_null() ? "-" : printable(value.is_string() ? value.get<std::string>() : dump(value)));
      }
    }
  }
  return rows;
}

}  // namespace

Comparison compare_runs(const std::vector<fs::path>& folders) {
  constexpr std::size_t colours = 8;
  require(!folders.empty() && folders.size() <= colours, "compare: it takes from 1 to {} runs, got {}", colours,
          folders.size());
  Json facts = Json::array();
  std::map<std::pair<std::string, std::string>, Chart> charts;
  for (std::size_t i = 0; i < folders.size(); ++i) {
    const ComparedRun run(folders[i]);
    facts.push_back(run.facts);
    for (const auto& [key, points] : run.curves) {
      Chart& chart =
          charts.try_emplace(key, Chart{key.first, std::vector<Series>(folders.size()), key.second}).first->second;
      chart.series[i] = {escaped(folders[i].string()),
                         key.first == "Training loss" ? Series::Style::line : Series::Style::dotted_line, points};
    }
  }
  const TextRows rows = rows_of_facts(facts);
  std::string body = html_table(rows, "runs");
  for (const auto& [heading, axis] : {std::pair("By step", "step"), {"By time", "seconds"}}) {
    body += fmt::format(R"(<h2>{}</h2><div class="charts">)", heading);
    for (const auto& [key, chart] : charts) body += key.second == axis ? chart.html() : "";
    body += "</div>";
  }
  return {aligned(rows), dump(facts), html_page("Runs compared", "Scores are those of the last validation.", body)};
}

}  // namespace halfstep::train
