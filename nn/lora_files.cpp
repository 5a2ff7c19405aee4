// An adapter in peft's files. Beside them, base_sample.json has a few of the frozen weights, by which another base
// model of the same shape is noticed.
#include <cmath>
#include <regex>

#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/core/check.h"
#include "halfstep/core/io/file.h"
#include "halfstep/core/io/json.h"
#include "halfstep/core/io/safetensors.h"
#include "halfstep/nn/lora_parts.h"
#include "halfstep/nn/module_state.h"

namespace halfstep {
namespace {

namespace fs = std::filesystem;
using namespace detail;

constexpr const char* sample_name = "base_sample.json";

std::string peft_name(const std::string& name) { return "base_model.model." + name; }

std::vector<double> sample_of(const Tensor& weight) {
  const std::int64_t count = std::min({std::int64_t{8}, weight.size(0), weight.size(1)});
  return copy_of(alias(weight, {count}, {weight.strides()[0] + weight.strides()[1]}), float64).to_vector<double>();
}

/// Either may have been rounded to 16 bits.
bool is_same_sample(const std::vector<double>& a, const std::vector<double>& b) {
  return std::ranges::equal(a, b, [](double x, double y) { return std::abs(x - y) <= 0x1p-7 * std::abs(x) + 0x1p-24; });
}

/// A layer has the alpha of the first key of alpha_pattern that matches the end of its path, or else lora_alpha.
double alpha_in(const Json& config, const std::string& path) {
  const auto number = [](const Json& value, const std::string& name) {
    require(value.is_number(), "its {} must be a number, got {}", name, setting_text(value));
    return value.get<double>();
  };
  const Json patterns = config.value("alpha_pattern", Json());
  require(patterns.is_null() || patterns.is_object(), "its alpha_pattern must be an object, got {}",
          setting_text(patterns));
  for (const auto& [key, alpha] : patterns.items()) {
    try {
      if (std::regex_match(path, std::regex(R"((.*\.)?()" + key + ")"))) return number(alpha, "alpha_pattern");
    } catch (const std::regex_error&) {
      fail("its alpha_pattern has '{}', which is no regular expression that can be read here", key);
    }
  }
  return number(config.value("lora_alpha", Json()), "lora_alpha");
}

/// alpha over the rank, or over its root.
double scale_in(const Json& config, const std::string& path, std::int64_t rank) {
  const Json by_root = config.value("use_rslora", Json());
  require(by_root.is_null() || by_root.is_boolean(), "its use_rslora must be true or false, got {}",
          setting_text(by_root));
  const auto size = static_cast<double>(rank);
  return alpha_in(config, path) / (by_root == true ? std::sqrt(size) : size);
}

/// As a key of rank_pattern or alpha_pattern, which matches no other layer.
std::string pattern_for(const std::string& path) {
  return "^" + std::regex_replace(path, std::regex(R"([.^$|()[\]{}*+?\\])"), R"(\$&)");
}

void require_plain_lora(const Json& config) {
  require(config.value("peft_type", Json()) == "LORA", "its peft_type is not LORA");
  for (const char* key :
       {"use_dora", "fan_in_fan_out", "lora_bias", "layer_replication", "use_qalora", "alora_invocation_tokens"}) {
    const Json value = config.value(key, Json());
    require(value.empty() || value == false, "its {} changes the results, and is not supported", key);
  }
  // These subtract the adapter's first value from the base weights.
  const std::string start = setting_text(config.value("init_lora_weights", Json()));
  for (const char* method : {"pissa", "olora", "corda", "loftq", "lora_ga"}) {
    require(start.find(method) == std::string::npos,
            "its init_lora_weights, {}, changed the base weights. Save it "
            "with peft's path_initial_model_for_weight_conversion.",
            start);
  }
}

std::map<std::string, ModuleTree::Adapter> read_adapters(const nn::Module& model, const fs::path& folder,
                                                         const Json& config) {
  require_plain_lora(config);
  StateDict saved = load(folder / adapter_weights_name);
  const Json samples = fs::exists(folder / sample_name) ? read_json(folder / sample_name) : Json::object();
  std::map<std::string, ModuleTree::Adapter> adapters;
  for (const auto& [path, layer] : linear_layers(model)) {
    const std::string a_name = peft_name(join_names(path, "lora_A.weight"));
    const std::string b_name = peft_name(join_names(path, "lora_B.weight"));
    if (!saved.contains(a_name) || !saved.contains(b_name)) continue;
    const Tensor a = saved.extract(a_name).mapped();
    const Tensor b = saved.extract(b_name).mapped();
    const Tensor& weight = layer->parameters[0].second;
    require(
        a.dim() == 2 && a.size(0) > 0 && a.size(1) == weight.size(1) && b.shape() == Shape{weight.size(0), a.size(0)},
        "it is for another base model: '{}' has a weight of shape {}, and an adapter of {} and {}", path,
        weight.shape(), b.shape(), a.shape());
    require(!samples.contains(path) || is_same_sample(samples[path], sample_of(weight)),
            "it is for another base model: '{}' has other weights than it was trained with", path);
    const auto like_weight = [&](const Tensor& t) { return to(cast(t, widened(weight.dtype())), weight.device()); };
    adapters[path] = {like_weight(a), like_weight(b), scale_in(config, path, a.size(0))};
  }
  if (!saved.empty()) {
    fail("it is for another base model, or adapts more than Linear layers: it has '{}'", saved.begin()->first);
  }
  require(!adapters.empty(), "it has no tensors");
  return adapters;
}

}  // namespace

StateDict detail::adapter_weights(const StateDict& state) {
  StateDict weights;
  for (const auto& [name, tensor] : state) {
    if (is_adapter_name(name)) weights[peft_name(name)] = tensor;
  }
  return weights;
}

std::map<std::string, std::string> detail::adapter_files(const nn::Module& model) {
  Json config = {{"peft_type", "LORA"}, {"base_model_name_or_path", model.tree()->base_model}};
  Json samples;
  for (const auto& [path, layer] : linear_layers(model)) {
    if (!layer->adapter) continue;
    const std::int64_t rank = layer->adapter->a.size(0);
    const double alpha = layer->adapter->scale * static_cast<double>(rank);
    config.emplace("r", rank);
    config.emplace("lora_alpha", alpha);
    if (config["r"] != rank) config["rank_pattern"][pattern_for(path)] = rank;
    if (std::abs(config["lora_alpha"].get<double>() - alpha) > 1e-9 * alpha) {
      config["alpha_pattern"][pattern_for(path)] = alpha;
    }
    config["target_modules"].push_back(path);
    samples[path] = sample_of(layer->parameters[0].second);
  }
  const auto text = [](const Json& json, int indent) {
    return json.dump(indent, ' ', false, Json::error_handler_t::replace) + '\n';
  };
  return {{adapter_config_name, text(config, 2)}, {sample_name, text(samples, -1)}};
}

std::optional<std::string> nn::read_lora_base(const std::string& folder) {
  const fs::path config = fs::path(folder) / adapter_config_name;
  if (!fs::exists(config)) return std::nullopt;
  const Json name = read_json(config).value("base_model_name_or_path", Json());
  return name.is_string() ? name.get<std::string>() : "";
}

void nn::save_lora(const Module& model, const std::string& folder) {
  require(has_lora(model), "save_lora: the model has no adapter");
  write_files(folder, adapter_files(model));
  save(fs::path(folder) / adapter_weights_name, adapter_weights(live_state(model)));
}

void nn::load_lora(Module& model, const std::string& folder) {
  const ContextGuard plain({.recording = false});
  const Json config = read_json(fs::path(folder) / adapter_config_name);
  try {
    attach_adapters(model, read_adapters(model, folder, config), read_lora_base(folder).value_or(""));
  } catch (const Json::exception& error) {
    fail("{}: the adapter is damaged: {}", folder, error.what());
  } catch (const Error& error) {
    fail("{}: the adapter cannot be loaded: {}", folder, error.what());
  }
}

}  // namespace halfstep
