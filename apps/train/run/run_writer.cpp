#include "halfstep/apps/train/run/run_writer.h"

#include <sys/resource.h>

#include <algorithm>

#include "halfstep/core/io/file.h"
#include "halfstep/core/io/safetensors.h"
#include "halfstep/core/memory.h"
#include "halfstep/nn/lora_parts.h"
#include "halfstep/nn/module_state.h"
#include "halfstep/optim/adahessian.h"
#include "halfstep/optim/optimizer_core.h"

namespace halfstep::train {

namespace fs = std::filesystem;

namespace {

std::vector<ParameterTrace> hessian_traces_of(const SavedRun& run) {
  const auto* optimizer = dynamic_cast<const optim::AdaHessian*>(&run.optimizer);
  if (optimizer == nullptr) return {};
  std::vector<ParameterTrace> traces;
  for (const auto& [name, parameter] : run.model.named_parameters()) {
    const auto is_its = [&own = parameter](const detail::Slot& slot) { return slot.parameter.is(own); };
    if (!parameter.requires_grad() || std::ranges::none_of(optimizer->core().slots, is_its)) continue;
    traces.push_back({name, parameter.numel(), optimizer->mean_hessian_trace(parameter)});
  }
  return traces;
}

}  // namespace

RunWriter::RunWriter(const RunFolder& folder, const SavedRun& run, const FitOptions& options, const Progress& progress,
                     Report report, Device device)
    : folder_(folder.path()),
      run_(run),
      options_(options),
      config_(Json::parse(options.config, nullptr, /*allow_exceptions=*/false)),
      report_(std::move(report)),
      device_(device) {
  require(config_.is_object(), "fit: .config must be a JSON object, got: {:.60}", options.config);
  for (const auto& [name, bytes] : options.files) {
    require(is_file_name(name), "fit: '{}' in .files must be a file's name, with no folder", name);
  }
  for (const fs::path& place : {folder_, folder_ / "best"}) {
    std::error_code absent;
    for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(place, absent), {})) {
      if (is_partial(file)) fs::remove(file);
    }
  }
  metrics_.emplace(folder_ / metrics_name, progress, [&](const Json& record) {
    note(record);
    if (record.value("time", Json()).is_number()) earlier_seconds_ = record["time"];
  });
  if (!folder.has_state()) return;
  export_weights(progress);  // The run may have been killed between its state and these.
  const Json earlier = Json::parse(std::ifstream(folder_ / summary_name), nullptr, /*allow_exceptions=*/false);
  for (const auto& [key, peak] : {std::pair("peak_mib", &peak_), {"peak_tensor_mib", &peak_of_tensors_}}) {
    if (earlier.contains(key) && earlier[key].is_number()) *peak = earlier[key];
  }
}

void RunWriter::note(const Json& record) {
  report_.add(record);
  if (record.contains("loss")) last_loss_ = record["loss"].is_number() ? record["loss"].get<double>() : NAN;
}

void RunWriter::log(Json record) {
  record["time"] = std::round(1000 * (earlier_seconds_ + since_start_.seconds())) / 1000;
  metrics_->append(record);
  note(record);
}

std::vector<std::string> RunWriter::promoted() const {
  auto all = config_.value("promoted", std::vector<std::string>());
  for (const amp::Promotion& promotion : run_.amp.promotions()) {
    if (std::ranges::count(all, promotion.kept) == 0) all.push_back(promotion.kept);
  }
  return all;
}

bool RunWriter::wants_trace() const {
  return since_trace_.seconds() > 200 * trace_seconds_ || report_.promoted != promoted();
}

void RunWriter::set_trace(const std::function<amp::Trace()>& make) {
  since_trace_ = {};
  report_.trace = make();
  trace_seconds_ = since_trace_.seconds();
}

void RunWriter::write_report(const std::string& status, const Progress& progress) {
  report_.status = status;
  report_.promoted = promoted();
  report_.validation = progress.validation;
  report_.before = progress.before;
  report_.hessian_traces = hessian_traces_of(run_);
  report_.memory = memory_stats(device_).at_peak;
  detail::write_file(folder_ / report_name, report_.html());
  write_summary();
  since_report_ = {};
}

void RunWriter::write_summary() {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const MemoryStats memory = memory_stats(device_);
  peak_ = std::max<std::int64_t>(
      peak_, device_.is_cpu() ? usage.ru_maxrss >> 10 : std::max(memory.reserved_bytes, memory.peak_bytes) >> 20);
  peak_of_tensors_ = std::max(peak_of_tensors_, memory.peak_bytes >> 20);
  const Json summary = {{"peak_mib", peak_},        {"peak_tensor_mib", peak_of_tensors_},
                        {"model", report_.model},   {"optimizer", report_.optimizer},
                        {"device", report_.device}, {"precision", report_.precision},
                        {"status", report_.status}, {"memory_at_peak", json_of(report_.memory)}};
  detail::write_file(folder_ / summary_name, dump(summary, 2) + '\n');
}

void RunWriter::write_last_report(const std::string& status, const Progress& progress) {
  try {
    write_report(status, progress);
  } catch (const Error&) {
    // The old report's own room is left, and the status comes first.
    const std::string html = report_.html();
    std::fstream(folder_ / report_name, std::ios::in | std::ios::out) << html;
    std::error_code ignored;
    fs::resize_file(folder_ / report_name, html.size(), ignored);
  }
}

void RunWriter::save(const Progress& progress) const {
  run_.save(folder_ / state_name, progress, files());
  export_weights(progress);
}

Files RunWriter::files() const {
  Json config = config_;
  config.update({{"promoted", promoted()}, {version_key, format_version}});
  Files all = options_.files;
  if (nn::has_lora(run_.model)) all.merge(detail::adapter_files(run_.model));
  all[RunFolder::config_name] = dump(config, 2) + '\n';
  return all;
}

void RunWriter::export_weights(const Progress& progress) const {
  const auto export_to = [&](const fs::path& folder) {
    detail::write_files(folder, files());
    save_weights(folder, detail::live_state(run_.model), nn::has_lora(run_.model));
  };
  if (progress.step > 0 && progress.best_step == progress.step) export_to(folder_ / "best");
  export_to(folder_);
  empty_cache();  // No step needs the blocks in which tensors were laid out for the file.
}

}  // namespace halfstep::train
