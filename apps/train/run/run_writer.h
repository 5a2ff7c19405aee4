#pragma once

#include <optional>

#include "halfstep/apps/train/report/report.h"
#include "halfstep/apps/train/run/metrics_log.h"
#include "halfstep/apps/train/stopwatch.h"

namespace halfstep::train {

/// Writes a run's files. Only rank 0 has one.
class RunWriter {
 public:
  /// The folder's files are brought back to `progress`.
  RunWriter(const RunFolder& folder, const SavedRun& run, const FitOptions& options, const Progress& progress,
            Report report, Device device);

  /// It adds the time: the seconds that the run has taken, without those in which it was stopped.
  void log(Json record);
  /// That of the latest step in the log.
  double last_loss() const { return last_loss_; }

  /// Whether the precision table is out of date, or old enough for a new one to cost under 1% of the time.
  bool wants_trace() const;
  void set_trace(const std::function<amp::Trace()>& make);
  void set_memory_measures(std::string sentence) { report_.memory_measures = std::move(sentence); }
  bool is_report_stale() const { return since_report_.seconds() > 10; }
  void write_report(const std::string& status, const Progress& progress);
  /// Even on a full disk.
  void write_last_report(const std::string& status, const Progress& progress);

  /// The state, then the weights, which a resume can write again from that.
  void save(const Progress& progress) const;

 private:
  void note(const Json& record);
  void write_summary();
  /// Those that go beside the weights.
  Files files() const;
  void export_weights(const Progress& progress) const;
  /// Those in the config, from the run that made the first weights, and this run's.
  std::vector<std::string> promoted() const;

  std::filesystem::path folder_;
  const SavedRun& run_;
  const FitOptions& options_;
  Json config_;
  Report report_;
  Device device_;
  /// In MiB, over all its starts: resident on the CPU or reserved on a GPU, and in tensors.
  std::int64_t peak_ = 0;
  std::int64_t peak_of_tensors_ = 0;
  double last_loss_ = NAN;
  double earlier_seconds_ = 0;
  std::optional<MetricsLog> metrics_;
  Stopwatch since_start_;
  Stopwatch since_report_;
  Stopwatch since_trace_;
  double trace_seconds_ = 0;
};

}  // namespace halfstep::train
