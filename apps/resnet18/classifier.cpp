#include "halfstep/apps/resnet18/classifier.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <regex>

#include "halfstep/apps/cli/downloads.h"
#include "halfstep/apps/cli/ranks.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/apps/data/weights/weights.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t largest_small_image = 64;
constexpr double torchvision_crop = 224.0 / 256;

std::vector<std::string> numbers_below(std::int64_t count) {
  std::vector<std::string> names;
  names.reserve(count);
  for (std::int64_t i = 0; i < count; ++i) names.push_back(std::to_string(i));
  return names;
}

/// The first release saved a name that was not UTF-8 with U+FFFD for each such letter.
std::string without_accents(const std::string& name) {
  return std::regex_replace(name, std::regex("[\xc2\xc3][\x80-\xbf]"), "\xef\xbf\xbd");
}

/// timm also takes a dictionary, whose keys are some of the classes' numbers.
void read_names(const Json& names, std::vector<std::string>& classes) {
  require(names.is_object() || names.size() == classes.size(), "it names {} classes, but the weights have {}",
          names.size(), classes.size());
  for (const auto& [number, name] : names.items()) {
    require(data::is_number(number) && std::stoul(number) < classes.size(),
            "it names a class '{}', but the weights have 0 to {}", number, classes.size() - 1);
    classes[std::stoul(number)] = data::class_name(name.is_string() ? name.get<std::string>() : dump(name));
  }
}

/// timm's config.json has its preprocessing under `pretrained_cfg`, with the same keys as a run's but for the size.
void apply_config(Classifier& classifier, const Json& config) {
  const Json& own =
      config.contains("pretrained_cfg") && !config.contains("image_size") ? config["pretrained_cfg"] : config;
  classifier.image_size = own.contains("input_size") ? own["input_size"].at(1) : own.at("image_size");
  classifier.normalisation = {own.at("mean"), own.at("std")};
  classifier.crop = own.value("crop_pct", torchvision_crop);
  const std::string filter = own.value("interpolation", "bicubic");
  classifier.filter = filter == "bicubic" ? data::Filter::bicubic : data::Filter::bilinear;
  classifier.promoted = config.value("promoted", std::vector<std::string>());
  require(classifier.image_size > 0 && classifier.image_size <= 16384 &&
              std::ranges::min(classifier.normalisation.std) > 0 && classifier.crop >= 0.25 && classifier.crop <= 1,
          "its image size must be from 1 to 16384, its std above 0, and its crop_pct from 0.25 to 1");
  const std::pair<const char*, bool> followed[] = {
      {"architecture", config.value("architecture", "resnet18") == "resnet18"},
      {"model_args", config.value("model_args", Json()).empty()},
      {"global_pool", config.value("global_pool", "avg") == "avg"},
      {"interpolation", filter == "bicubic" || filter == "bilinear"},
      {"crop_mode", own.value("crop_mode", "center") == "center"},
      {"input_size", !own.contains("input_size") || own["input_size"].at(1) == own["input_size"].at(2)}};
  for (const auto& [key, is_followed] : followed) {
    require(is_followed, "its {} changes the results, and is not supported", key);
  }
  for (const Json& names : {own.value("labels", Json()), own.value("label_names", Json()),
                            config.value("label_names", Json()), config.value("classes", Json())}) {
    if (names.is_null()) continue;
    read_names(names, classifier.classes);
    classifier.has_names = true;
  }
}

/// A run's or timm's, or null.
Json config_beside(const fs::path& weights) {
  const fs::path folder = fs::is_directory(weights) ? weights : weights.parent_path();
  const bool has_usual_name = weights == folder || weights.filename() == train::RunFolder::weights_name ||
                              weights.filename() == "pytorch_model.bin";
  if (!has_usual_name || !fs::exists(folder / train::RunFolder::config_name)) return nullptr;
  const Json config = config_in(folder);
  return config.contains("architecture") || config.contains("pretrained_cfg") || config.contains("halfstep_format")
             ? config
             : Json();
}

fs::path find_weights(const std::string& weights) {
  std::optional<data::HubModel> hub = hub_model_for(weights);
  if (!hub) return weights;
  require(
      hub->fetch(train::RunFolder::config_name) && config_in(hub->folder()).value("architecture", Json()) == "resnet18",
      "{}: the model is not a ResNet18 in timm's form, as timm/resnet18.a1_in1k is", weights);
  require(data::fetch_weights(*hub), "{}: it has no model.safetensors or pytorch_model.bin", weights);
  return hub->folder();
}

}  // namespace

Classifier Classifier::load(const std::string& weights, bool recompute) {
  const fs::path file = first_rank_first([&] { return find_weights(weights); });
  const Json config = config_beside(file);
  const StateDict state = data::read_weights(file);
  const auto has = [&](const char* name, std::int64_t rank) {
    return state.contains(name) && state.at(name).dim() == rank;
  };
  require(has("conv1.weight", 4) && has("fc.weight", 2) && state.at("fc.weight").numel() > 0,
          "{}: it is not a ResNet18 with torchvision's names, which has conv1.weight and fc.weight", file.string());

  Classifier classifier{{state.at("fc.weight").size(0), state.at("conv1.weight").size(2) == 3, recompute}};
  // Older files lack the counts of batches, which no result depends on.
  StateDict complete = state;
  for (const auto& [name, buffer] : classifier.model->named_buffers()) {
    if (name.ends_with("num_batches_tracked")) complete.emplace(name, buffer);
  }
  try {
    classifier.model->load_state_dict(complete);
  } catch (const Error& error) {
    fail("{}: {}", file.string(), error.what());
  }
  classifier.classes = numbers_below(classifier.options.classes);
  classifier.has_names = false;
  if (!classifier.options.small_stem) classifier.crop = torchvision_crop;
  try {
    if (!config.is_null()) apply_config(classifier, config);
  } catch (const std::exception& error) {
    fail("{}: its config.json cannot be used: {}", file.string(), error.what());
  }
  if (classifier.is_imagenet()) {
    std::ranges::copy(data::imagenet_classes() | std::views::values, classifier.classes.begin());
  }
  return classifier;
}

Classifier Classifier::create(std::vector<std::string> classes, std::int64_t image_size, bool recompute) {
  return {.options = {std::ssize(classes), image_size <= largest_small_image, recompute},
          .classes = std::move(classes),
          .image_size = image_size};
}

void Classifier::set_head(const Tensor& weight, const Tensor& bias) {
  StateDict state = model->state_dict();
  state["fc.weight"] = weight;
  state["fc.bias"] = bias;
  options.classes = weight.size(0);
  model = std::make_unique<nn::ResNet18>(options);
  model->load_state_dict(state);
}

std::vector<std::int64_t> Classifier::find_classes(const std::vector<std::string>& names) const {
  const bool by_number = !has_names && std::ranges::all_of(names, data::is_number);
  std::map<std::string, std::int64_t> numbers;
  for (std::int64_t i = 0; i < std::ssize(classes); ++i) {
    numbers.emplace(by_number ? std::to_string(i) : classes[i], i);
    if (is_imagenet()) numbers.emplace(data::imagenet_classes()[i].first, i);
  }
  std::vector<std::int64_t> found;
  for (const std::string& name : names) {
    auto number = numbers.find(by_number ? std::to_string(std::stol(name)) : name);
    if (number == numbers.end()) number = numbers.find(without_accents(name));
    found.push_back(number == numbers.end() ? -1 : number->second);
  }
  const bool by_order = !has_names && !by_number && names.size() == classes.size() && std::ranges::count(found, -1) > 0;
  return by_order ? first_examples(std::ssize(names)) : found;
}

std::vector<std::int64_t> Classifier::labels_of(const data::ImageSource& source) const {
  if (source.numbered) {
    const std::int64_t highest = std::ranges::max(source.labels);
    require(highest < options.classes,
            "{}: it has label {}, but the model's {} classes are 0 to {}. Is it the right data for this model?",
            source.name, highest, options.classes, options.classes - 1);
    return source.labels;
  }
  const std::vector<std::int64_t> renumbered = find_classes(source.classes);
  const auto lacking = std::ranges::find(renumbered, -1);
  if (lacking != renumbered.end()) {
    fail("{}: it has a class '{}', and the model does not. The model's {} classes are {}.", source.name,
         source.classes[lacking - renumbered.begin()], classes.size(), data::list_of(classes));
  }
  std::vector<std::int64_t> labels = source.labels;
  for (std::int64_t& label : labels) label = renumbered[label];
  return labels;
}

Json Classifier::config() const {
  const std::int64_t side = image_size.value_or(0);
  Json preparation = {{"crop_pct", crop},
                      {"interpolation", filter == data::Filter::bicubic ? "bicubic" : "bilinear"},
                      {"mean", normalisation.mean},
                      {"std", normalisation.std}};
  Json config = {{"model", "resnet18"}, {"small_stem", options.small_stem}, {"image_size", side}, {"classes", classes}};
  config.update(preparation);
  if (options.small_stem) return config;  // timm has no such stem.
  preparation.update({{"input_size", {3, side, side}},
                      {"crop_mode", "center"},
                      {"num_classes", classes.size()},
                      {"first_conv", "conv1"},
                      {"classifier", "fc"}});
  config.update({{"architecture", "resnet18"},
                 {"num_classes", classes.size()},
                 {"label_names", classes},
                 {"pretrained_cfg", preparation}});
  return config;
}

std::vector<std::string> classes_of(const data::ImageSource& source) {
  return source.classes.empty() ? numbers_below(std::ranges::max(source.labels) + 1) : source.classes;
}

}  // namespace halfstep::app
