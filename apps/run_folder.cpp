#include "halfstep/apps/run_folder.h"

#include <cerrno>
#include <cstring>

#include "halfstep/core/check.h"
#include "halfstep/core/file.h"
#include "halfstep/core/safetensors.h"

namespace halfstep::app {
namespace {

namespace fs = std::filesystem;

constexpr const char* metrics_name = "metrics.jsonl";
constexpr const char* version_key = "halfstep_format";

bool create(const fs::path& folder) {
  std::error_code error;
  const bool is_new = fs::create_directories(folder, error);
  require(!error, "{}: the folder cannot be made: {}. Choose another --out.", folder.string(), error.message());
  return is_new;
}

}  // namespace

RunFolder::RunFolder(const std::string& path, const std::string& model) : path_(path) {
  for (int number = 1; path.empty() && !created_; ++number) {
    path_ = fmt::format("runs/{}-{}", model, number);
    created_ = create(path_);
  }
  created_ = created_ || create(path_);
  require(fs::is_empty(path_), "{}: the folder is not empty, and is left as it is. Choose another --out.",
          path_.string());
  metrics_.open(path_ / metrics_name);
  if (!metrics_) fail("{}: cannot be written: {}. Choose another --out.", path_.string(), std::strerror(errno));
}

RunFolder::~RunFolder() {
  if (metrics_.tellp() != 0) return;
  std::error_code ignored;
  fs::remove(path_ / metrics_name, ignored);
  if (created_) fs::remove(path_, ignored);
}

void RunFolder::log(const Json& record) {
  metrics_ << dump(record) + '\n' << std::flush;
  if (!metrics_) fail("{}: cannot be written: {}", (path_ / metrics_name).string(), std::strerror(errno));
}

void RunFolder::save(const nn::Module& model, Json config) const {
  config[version_key] = format_version;
  const std::string text = dump(config, 2) + '\n';
  detail::AtomicFile file(path_ / config_name);
  file.write(text.data(), text.size());
  file.commit();
  halfstep::save(path_ / weights_name, model.state_dict());
}

Json read_run_config(const fs::path& folder) {
  const fs::path path = folder / RunFolder::config_name;
  if (!fs::exists(path)) return nullptr;
  try {
    Json config = Json::parse(detail::read_file(path));
    if (!config.contains(version_key)) return nullptr;
    const int version = config[version_key].get<int>();
    require(version <= RunFolder::format_version,
            "{}: it has format {}, and this halfstep reads up to {}. Use a newer one.", path.string(), version,
            RunFolder::format_version);
    return config;
  } catch (const Json::exception& error) {
    fail("{}: it is damaged: {}", path.string(), error.what());
  }
}

}  // namespace halfstep::app
