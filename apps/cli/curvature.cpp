#include "halfstep/apps/cli/curvature.h"

#include <fmt/format.h>

#include "halfstep/apps/cli/ranks.h"
#include "halfstep/apps/train/data_loader.h"
#include "halfstep/apps/train/report/curvature_report.h"
#include "halfstep/core/io/file.h"

namespace halfstep::app {
namespace {

namespace fs = std::filesystem;

std::string page_of(const Flags& flags) { return flags.output.empty() ? "curvature.html" : flags.output; }

Output describe(const train::CurvatureReport& report) {
  Output output{{{"eigenvalues", Json::array()},
                 {"trace", report.trace.value},
                 {"trace_standard_error", report.trace.standard_error}},
                train::aligned(train::trace_rows(report.traces), /*widest=*/80) + "\n\n" + report.subtitle +
                    "\nLargest eigenvalues:"};
  for (const curvature::Eigenpair& pair : report.top) {
    output.json["eigenvalues"].push_back(pair.value);
    output.json["residuals"].push_back(pair.residual);
    output.json["converged"].push_back(pair.converged);
    output.text += fmt::format("  {:.4g}", pair.value);
    if (pair.converged) continue;
    say(fmt::format("The eigenvalue {:.4g} has not converged: its residual is {:.2g}.", pair.value, pair.residual));
  }
  output.text += fmt::format("\nTrace: {:.4g} +- {:.2g}", report.trace.value, report.trace.standard_error);
  if (report.trace.standard_error > std::abs(report.trace.value) / 4) {
    say("The trace is rough. Four times the --probes halve its error.");
  }
  for (const auto& [name, weights, value, error] : report.traces) {
    output.json["layers"].push_back(
        {{"name", name}, {"weights", weights}, {"trace", value}, {"standard_error", if_given(error)}});
  }
  output.json["density"] = {{"eigenvalues", report.density.eigenvalues}, {"shares", report.density.shares}};
  return output;
}

}  // namespace

void check_curvature_flags(const Flags& flags) {
  const std::string page = page_of(flags);
  refuse_if(world().size() > 1, "curvature runs in one process. Start it without a launcher.");
  refuse_if(!page.ends_with(".html"), "--output must end in .html, got " + page);
  refuse_if(fs::exists(page) && detail::read_file(page).find("<title>halfstep: Curvature") == std::string::npos,
            page + " is there, and is no page of curvature. Choose another with --output.");
  detail::make_folder(fs::absolute(page).parent_path());
  const detail::AtomicFile trial(page);
}

Output measure_curvature(const CurvatureTask& task, const Flags& flags) {
  const CurvatureFlags& wanted = flags.curvature;
  Examples chosen = train::seeded_order(task.size, flags.seed, 0);
  chosen.resize(std::min(task.size, wanted.examples.value_or(task.usual_count)));

  // Each batch first runs as in `eval`, which promotes what would overflow.
  std::vector<Examples> batches;
  curvature::HessianOptions options{.dtype = task.amp.dtype(), .seed = flags.seed};
  double terms = 0;
  double loss = 0;
  for_each_batch(chosen, flags.batch.value_or(task.usual_count), [&](const Examples& examples) {
    const NoGrad no_grad;
    const double mean = task.amp.run([&] { return task.loss_of(task.batch_of(examples)); }).item();
    double& own = options.weights.emplace_back();
    for (const std::int64_t example : batches.emplace_back(examples)) {
      own += static_cast<double>(task.terms_of(example));
    }
    terms += own;
    loss += own * mean;
  });
  for (double& weight : options.weights) weight /= terms;
  options.batches = std::ssize(batches);
  options.policy = task.amp.policy();
  std::string stage = "eigenvalues";
  options.on_product = [&stage, count = 0]() mutable { show_progress(fmt::format("{}: product {}", stage, ++count)); };
  const auto loss_of = [&](std::int64_t i) { return task.loss_of(task.batch_of(batches[i])); };
  const curvature::Hessian hessian(task.model.parameters(), loss_of, options);

  train::CurvatureReport report;
  report.subtitle = fmt::format("{} on {} {} in {}, with a loss of {:.4f}", printable(flags.weights), chosen.size(),
                                task.unit, to_string(task.amp.dtype()), loss / terms);
  report.top = hessian.top_eigenpairs(wanted.top, {.vectors = false});
  stage = "trace";
  const curvature::Trace trace = hessian.trace({wanted.probes});
  report.trace = {trace.value, trace.standard_error};
  for (std::size_t i = 0; const auto& [name, parameter] : task.model.named_parameters()) {
    const curvature::Estimate& own = trace.by_parameter[i++];
    if (parameter.requires_grad()) report.traces.push_back({name, parameter.numel(), own.value, own.standard_error});
  }
  stage = "spectrum";
  report.density = hessian.density({.probes = 1, .steps = wanted.spectrum_steps});

  detail::write_file(page_of(flags), report.html());
  say("The spectrum is in " + page_of(flags));
  Output output = describe(report);
  output.json.update({{"loss", loss / terms}, {"examples", chosen.size()}});
  return output;
}

}  // namespace halfstep::app
