// The files of torch.save. Since PyTorch 1.6 one is a zip archive, with a pickle in data.pkl and each storage in data/.
// Before that it was five pickles in a row, of which the fourth has the value and the fifth lists the storages that
// follow.
#pragma once

#include <filesystem>

#include "halfstep/core/tensor.h"

namespace halfstep::data {

/// By its first bytes.
bool is_torch_file(const std::filesystem::path& file);

/// The file's state dict, which may lie under a key of a checkpoint.
StateDict read_torch_file(const std::filesystem::path& file);

}  // namespace halfstep::data
