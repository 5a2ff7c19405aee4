// Weights as people have them.
#pragma once

#include <filesystem>
#include <functional>

#include "halfstep/apps/data/hub/hub.h"
#include "halfstep/core/tensor.h"

namespace halfstep::data {

/// From a safetensors file, a file of torch.save, or a folder with model.safetensors, pytorch_model.bin or shards of
/// either. Nothing in a pickle is run. What all names start with, such as DataParallel's "module.", is taken off.
/// `convert` may replace each tensor. A safetensors file is then never in memory as it was saved.
StateDict read_weights(const std::filesystem::path& path,
                       const std::function<Tensor(const std::string& name, const Tensor&)>& convert = {});

/// Brings the files that `read_weights` needs into the model's folder. It returns false if the model has none.
bool fetch_weights(HubModel& model);

}  // namespace halfstep::data
