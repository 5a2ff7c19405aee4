#pragma once

#include <optional>
#include <string>

#include "halfstep/apps/data/hub/hub.h"

namespace halfstep::app {

/// The Hub's model for a `--weights`, whose downloads show their progress, or nothing if it is a file or folder here.
std::optional<data::HubModel> hub_model_for(const std::string& weights);

}  // namespace halfstep::app
