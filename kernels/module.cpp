#include "halfstep/kernels/module.h"

#include <dlfcn.h>

namespace halfstep::kernels {

std::optional<std::filesystem::path> find_module(const char* file_name) {
  static const char in_this_library = 0;
  std::error_code ignored;
  Dl_info self{};
  dladdr(&in_this_library, &self);
  const auto library = std::filesystem::path(self.dli_fname != nullptr ? self.dli_fname : "").parent_path();
  const auto program = std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path();
  const std::filesystem::path folders[] = {library, program / "../lib", HALFSTEP_BUILT_IN, HALFSTEP_INSTALLED_IN};
  for (const auto& folder : folders) {
    if (folder.is_absolute() && std::filesystem::exists(folder / file_name, ignored)) return folder / file_name;
  }
  return std::nullopt;
}

}  // namespace halfstep::kernels
