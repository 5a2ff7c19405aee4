#include "halfstep/apps/cli/downloads.h"

#include "halfstep/apps/cli/commands.h"
#include "halfstep/core/check.h"

namespace halfstep::app {

std::optional<data::HubModel> hub_model_for(const std::string& weights) {
  if (std::filesystem::exists(weights)) return std::nullopt;
  require(
      data::is_model_id(weights),
      "{}: there is no such file or folder. --weights takes a folder, a file of weights or a Hugging Face model id.",
      weights);
  return data::HubModel(weights, [weights](const std::string& file, std::int64_t bytes, std::int64_t total) {
    constexpr std::int64_t megabyte = 1'000'000;
    if (total < 5 * megabyte) return;
    const std::string line =
        fmt::format("Downloading {} of {}: {} of {} MB", file, weights, bytes / megabyte, total / megabyte);
    bytes == total ? say(line) : show_progress(line);
  });
}

}  // namespace halfstep::app
