// The Hessian by layer, in a run's report, and on the page of the `curvature` commands.
#pragma once

#include <optional>

#include "halfstep/apps/train/report/html.h"
#include "halfstep/optim/hessian/hessian.h"

namespace halfstep::train {

struct ParameterTrace {
  std::string name;
  std::int64_t weights;
  double value;
  std::optional<double> standard_error = {};
};

/// A header, and a row for each.
TextRows trace_rows(std::vector<ParameterTrace> traces);

std::string traces_section(const std::vector<ParameterTrace>& traces, const std::string& origin);

struct CurvatureReport {
  std::string html() const;

  std::string subtitle;
  std::vector<curvature::Eigenpair> top;
  curvature::Estimate trace;
  std::vector<ParameterTrace> traces;
  curvature::Density density;
};

}  // namespace halfstep::train
