#include "halfstep/apps/train/run/run_folder.h"

#include <algorithm>
#include <optional>

#include "halfstep/apps/train/run/run_format.h"
#include "halfstep/core/io/file.h"
#include "halfstep/optim/distributed/world.h"

namespace halfstep::train {

namespace fs = std::filesystem;

namespace {

/// Whether it is one that a run writes before its first save, and not someone else's of the same name.
bool precedes_state(const fs::path& file) {
  const std::map<fs::path, std::string_view> marks = {{metrics_name, "\"loss_scale\":"},
                                                      {report_name, "<title>halfstep: "},
                                                      {summary_name, "\"peak_mib\""},
                                                      {RunFolder::flags_name, "\"halfstep "}};
  const auto mark = marks.find(file.filename());
  if (mark == marks.end() || !fs::is_regular_file(file)) return is_partial(file);
  std::string start(1000, '\0');
  std::ifstream(file).read(start.data(), std::ssize(start));
  return start.find(mark->second) != std::string::npos || (mark->first == metrics_name && fs::is_empty(file));
}

}  // namespace

/// Its lock is on the metrics.
class RunFolder::Claim {
 public:
  Claim(fs::path out, bool resume, const std::string& name) : path(std::move(out)) {
    const bool is_numbered = path.empty();
    for (int number = 1; is_numbered && !created_; ++number) {
      path = fmt::format("runs/{}-{}", name, number);
      created_ = detail::make_folder(path);
    }
    created_ = created_ || detail::make_folder(path);

    const fs::path metrics = path / metrics_name;
    if (fs::exists(metrics)) lock();
    const std::vector<fs::path> files(fs::directory_iterator(path), {});
    const bool is_unsaved = std::ranges::all_of(files, precedes_state);
    if (resume) {
      require(fs::exists(path / state_name) || is_unsaved,
              "{}: the folder has no {} to resume from, and its other files are left as they are. Choose another.",
              path.string(), state_name);
    } else {
      require(files.empty() || (is_unsaved && fs::exists(metrics) && fs::is_empty(metrics)),
              "{}: the folder is not empty, and is left as it is. {} another.", path.string(),
              fs::exists(metrics) ? "Resume its run with --resume or .resume, or choose" : "Choose");
    }
    if (!lock_) lock();
  }
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

  ~Claim() {
    std::error_code ignored;
    if (fs::file_size(path / metrics_name, ignored) != 0) return;
    fs::remove(path / metrics_name, ignored);
    if (fs::exists(path / state_name, ignored)) return;
    fs::remove(path / flags_name, ignored);
    if (!created_) return;
    fs::remove(path, ignored);
    if (path.parent_path() == "runs") fs::remove("runs", ignored);  // Only if it is empty.
  }

  fs::path path;

 private:
  void lock() {
    require(lock_.emplace(path / metrics_name, /*wait=*/false).is_held(),
            "{}: another run is using the folder. Wait for it, or choose another.", path.string());
  }

  bool created_ = false;
  std::optional<detail::FileLock> lock_;
};

RunFolder::RunFolder(const fs::path& out, bool resume, const std::string& name) {
  require(!resume || !out.empty(), "fit: .resume needs the run's folder. Give it with .out.");
  const optim::World world = optim::World::join();
  if (world.rank() == 0) claim_ = std::make_shared<Claim>(out, resume, name);
  path_ = world.gather(claim_ ? claim_->path.string() : "")[0];
}

bool RunFolder::has_state() const { return fs::exists(path_ / state_name); }

std::string read_config(const fs::path& folder) {
  const fs::path file = folder / RunFolder::config_name;
  const Json config = detail::read_json(file);
  try {
    if (config.contains(version_key)) require_known_format(config);
  } catch (const Error& error) {
    fail("{}: {}", file.string(), error.what());
  }
  return dump(config);
}

}  // namespace halfstep::train
