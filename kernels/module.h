// CUDA and MPI are each behind a module that is loaded when it is needed. One program therefore serves every machine,
// and starts where their libraries are missing.
#pragma once

#include <filesystem>
#include <optional>

namespace halfstep::kernels {

/// Beside the library, in the lib folder beside a program's bin, where it was built, or where it was to be installed.
std::optional<std::filesystem::path> find_module(const char* file_name);

}  // namespace halfstep::kernels
