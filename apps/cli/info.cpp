#include "halfstep/apps/cli/commands.h"
#include "halfstep/apps/cli/ranks.h"
#include "halfstep/apps/cli/setup.h"
#include "halfstep/core/check.h"
#include "halfstep/kernels/backend.h"

namespace halfstep::app {

Output info(const Flags& flags) {
  Output output{{{"version", HALFSTEP_VERSION}, {"devices", Json::array()}}, "halfstep " HALFSTEP_VERSION};
  // A rank must leave the other ranks' GPUs alone.
  const bool shows_all = flags.device == "auto" && world().size() == 1;
  for (const Device device : shows_all ? Device::all() : std::vector{choose_device(flags.device)}) {
    std::vector<std::string> lines;
    try {
      lines = kernels::backend(device).describe();
    } catch (const Error& error) {
      if (!shows_all) throw;
      output.json["unusable"][to_string(device)] = error.what();
      output.text += fmt::format("\n\n{}", error.what());
      continue;
    }
    const std::vector<std::string> libraries(lines.begin() + 1, lines.end());
    output.json["devices"].push_back({{"device", to_string(device)},
                                      {"hardware", lines[0]},
                                      {"libraries", libraries},
                                      {"native_fp16", device.is_native(float16)},
                                      {"native_bf16", device.is_native(bfloat16)}});
    output.text += fmt::format("\n\n{}: {}", device, lines[0]);
    for (const std::string& library : libraries) output.text += "\n  " + library;
    for (const DType dtype : {float16, bfloat16}) {
      output.text += fmt::format("\n  {}: {}", dtype,
                                 device.is_native(dtype) ? "native" : "stored in 16 bits, computed through float32");
    }
  }
  if (const std::string reason = kernels::why_no_gpu(); !reason.empty()) {
    output.json["no_gpu"] = reason;
    output.text += "\n\nNo GPU: " + reason + ".";
  }
  return output;
}

}  // namespace halfstep::app
