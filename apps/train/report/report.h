// report.html.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "halfstep/amp/trace/trace.h"
#include "halfstep/apps/train/fit.h"
#include "halfstep/apps/train/report/curvature_report.h"
#include "halfstep/apps/train/run/run_format.h"

namespace halfstep::train {

struct Report {
  /// A line of metrics.jsonl.
  void add(const Json& record);
  std::string html() const;

  std::string model;
  std::string command;
  std::string optimizer;
  std::string device;
  std::string precision;
  std::int64_t steps;
  std::string about_data;
  /// While it is "running", the page reloads itself.
  std::string status = {};
  std::vector<std::string> promoted = {};
  amp::Trace trace = {};
  std::vector<ParameterTrace> hessian_traces = {};
  MemoryUse memory = {};
  /// What the run has done about running out.
  std::string memory_measures = {};
  Validation validation = {};
  std::optional<Validation> before = {};

  /// By the metric's name, with "validation " before those of validations.
  std::map<std::string, std::vector<std::pair<double, double>>> history = {};
};

}  // namespace halfstep::train
