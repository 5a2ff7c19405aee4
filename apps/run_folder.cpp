#include "halfstep/apps/run_folder.h"

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "halfstep/apps/ranks.h"
#include "halfstep/core/check.h"
#include "halfstep/core/json.h"

namespace halfstep::app {
namespace {

namespace fs = std::filesystem;

constexpr const char* metrics_name = "metrics.jsonl";

/// What a run writes before its first checkpoint.
bool precedes_checkpoint(const fs::path& file) {
  return file.filename() == metrics_name || file.filename() == RunFolder::report_name || file.extension() == ".partial";
}

}  // namespace

RunFolder::RunFolder(const Flags& flags, const std::string& model) : path_(flags.out) {
  refuse_if(flags.resume && flags.out.empty(), "--resume needs the run's folder. Give it with --out.");
  if (is_first_rank()) claim(flags, model);
  path_ = world().gather(path_.string())[0];
}

void RunFolder::claim(const Flags& flags, const std::string& model) {
  for (int number = 1; flags.out.empty() && !created_; ++number) {
    path_ = fmt::format("runs/{}-{}", model, number);
    created_ = detail::make_folder(path_);
  }
  created_ = created_ || detail::make_folder(path_);

  const fs::path metrics = path_ / metrics_name;
  const auto lock = [&] {
    require(lock_.emplace(metrics, /*wait=*/false).is_held(),
            "{}: another run is using the folder. Wait for it, or choose another --out.", path_.string());
  };
  if (fs::exists(metrics)) lock();
  const std::vector<fs::path> files(fs::directory_iterator(path_), {});
  if (flags.resume) {
    require(has_checkpoint() || std::ranges::all_of(files, precedes_checkpoint),
            "{}: the folder has no {} to resume from, and its other files are left as they are. Choose another --out.",
            path_.string(), state_name);
  } else {
    require(files.empty() || (files == std::vector{metrics} && fs::is_empty(metrics)),
            "{}: the folder is not empty, and is left as it is. {} another --out.", path_.string(),
            fs::exists(metrics) ? "Add --resume to go on with its run, or choose" : "Choose");
  }
  if (!lock_) lock();
}

RunFolder::~RunFolder() {
  std::error_code ignored;
  if (!lock_ || fs::file_size(path_ / metrics_name, ignored) != 0) return;
  fs::remove(path_ / metrics_name, ignored);
  if (!created_) return;
  fs::remove(path_, ignored);
  if (path_.parent_path() == "runs") fs::remove("runs", ignored);  // Only if it is empty.
}

void RunFolder::rewind(std::int64_t metrics_bytes, const std::function<void(const Json&)>& reader) {
  for (const fs::path& folder : {path_, path_ / "best"}) {
    std::error_code absent;
    for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(folder, absent), {})) {
      if (file.extension() == ".partial") fs::remove(file);
    }
  }
  // After a power cut the metrics may end sooner, and in the middle of a line.
  std::ifstream lines = detail::open_for_reading(path_ / metrics_name);
  std::int64_t kept = 0;
  for (std::string line; kept < metrics_bytes && std::getline(lines, line) && !lines.eof();
       kept += std::ssize(line) + 1) {
    if (const Json record = Json::parse(line, nullptr, /*allow_exceptions=*/false); record.is_object()) reader(record);
  }
  fs::resize_file(path_ / metrics_name, kept);
  metrics_.open(path_ / metrics_name, std::ios::app);
}

void RunFolder::log(const Json& record) {
  metrics_ << dump(record) + '\n' << std::flush;
  if (!metrics_) fail("{}: cannot be written: {}", (path_ / metrics_name).string(), std::strerror(errno));
}

std::int64_t RunFolder::metrics_bytes() const { return static_cast<std::int64_t>(fs::file_size(path_ / metrics_name)); }

void require_known_format(const Json& config) {
  const Json version = config.value(RunFolder::version_key, Json());
  require(version.is_number_integer(), "it is damaged: its {} is no number", RunFolder::version_key);
  require(version <= RunFolder::format_version,
          "it has format {}, and this halfstep reads up to {}. It is left as it is; use a newer halfstep.",
          dump(version), RunFolder::format_version);
}

Json read_run_config(const fs::path& folder) {
  const fs::path path = folder / RunFolder::config_name;
  if (!fs::exists(path)) return nullptr;
  Json config = detail::read_json(path);
  if (!config.contains(RunFolder::version_key)) return nullptr;
  try {
    require_known_format(config);
  } catch (const Error& error) {
    fail("{}: {}", path.string(), error.what());
  }
  return config;
}

std::string weights_to_load(const Flags& flags, const RunFolder& folder) {
  return folder.has_checkpoint() && fs::exists(folder.path() / RunFolder::weights_name) ? folder.path().string()
                                                                                        : flags.weights;
}

}  // namespace halfstep::app
