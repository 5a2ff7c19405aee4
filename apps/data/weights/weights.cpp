#include "halfstep/apps/data/weights/weights.h"

#include <algorithm>
#include <array>

#include "halfstep/apps/data/folders.h"
#include "halfstep/apps/data/weights/torch_file.h"
#include "halfstep/core/io/safetensors.h"
#include "halfstep/core/io/shards.h"

namespace halfstep::data {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 4> weights_names = {"model.safetensors", "model.safetensors.index.json",
                                                           "pytorch_model.bin", "pytorch_model.bin.index.json"};

/// DataParallel, torch.compile and Lightning each put a module around the model.
void unwrap(StateDict& state) {
  for (const std::string_view wrapper : {"module.", "_orig_mod.", "model.", "net."}) {
    if (state.empty() || !state.begin()->first.starts_with(wrapper) || !state.rbegin()->first.starts_with(wrapper)) {
      continue;
    }
    for (const auto& [name, tensor] : std::exchange(state, {})) state[name.substr(wrapper.size())] = tensor;
    return unwrap(state);
  }
}

}  // namespace

StateDict read_weights(const fs::path& path, const std::function<Tensor(const std::string&, const Tensor&)>& convert) {
  const auto read_one_file = [&](const fs::path& one) {
    StateDict tensors;
    const auto take = [&](const std::string& name, const Tensor& t) { tensors[name] = convert ? convert(name, t) : t; };
    if (!is_torch_file(one)) {
      detail::load_each(one, take);
    } else {
      for (const auto& [name, tensor] : read_torch_file(one)) take(name, tensor);
    }
    return tensors;
  };
  fs::path file = path;
  if (fs::is_directory(path)) {
    const auto* name =
        std::ranges::find_if(weights_names, [&](std::string_view usual) { return fs::exists(path / usual); });
    if (name == weights_names.end()) {
      fail("{}: it has no model.safetensors or pytorch_model.bin. Give the file of weights itself. It has: {}",
           path.string(), names_of(entries_of(path)));
    }
    file /= *name;
  }
  StateDict state =
      file.string().ends_with(".index.json") ? detail::read_shards(file, read_one_file) : read_one_file(file);
  unwrap(state);
  return state;
}

bool fetch_weights(HubModel& model) {
  for (const std::string_view name : weights_names) {
    if (!model.fetch_optional(std::string(name))) continue;
    if (!name.ends_with(".json")) return true;
    return std::ranges::all_of(detail::shards_in(model.folder() / name),
                               [&](const std::string& shard) { return model.fetch(shard); });
  }
  return model.fetch(std::string(weights_names[0]));  // With no network, this says so.
}

}  // namespace halfstep::data
