#include "halfstep/apps/train/run/metrics_log.h"

#include <cerrno>
#include <cstring>

#include "halfstep/core/io/file.h"

namespace halfstep::train {

MetricsLog::MetricsLog(std::filesystem::path file, const Progress& progress,
                       const std::function<void(const Json&)>& reader)
    : file_(std::move(file)) {
  std::ifstream lines = detail::open_for_reading(file_);
  std::uintmax_t kept = 0;
  // After a power cut the metrics may end sooner, and in the middle of a line.
  for (std::string line; progress.step > 0 && std::getline(lines, line) && !lines.eof(); kept += line.size() + 1) {
    const Json record = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    if (!record.is_object() || !record.value("step", Json()).is_number()) continue;
    if (record["step"] > (record.contains("validation") ? progress.validated_step : progress.step)) break;
    reader(record);
  }
  std::filesystem::resize_file(file_, kept);
  stream_.open(file_, std::ios::app);
}

void MetricsLog::append(const Json& record) {
  stream_ << dump(record) + '\n' << std::flush;
  if (!stream_) fail("{}: cannot be written: {}", file_.string(), std::strerror(errno));
}

}  // namespace halfstep::train
