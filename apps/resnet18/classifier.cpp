#include "halfstep/apps/resnet18/classifier.h"

#include <algorithm>
#include <map>
#include <regex>

#include "halfstep/apps/cli/downloads.h"
#include "halfstep/apps/cli/ranks.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

namespace fs = std::filesystem;

constexpr std::int64_t largest_small_image = 64;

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

/// timm's config.json has its preprocessing under `pretrained_cfg`, with the same keys as a run's but for the size.
void apply_config(Classifier& classifier, const Json& config) {
  const Json& own = config.contains("pretrained_cfg") ? config["pretrained_cfg"] : config;
  classifier.image_size = own.contains("input_size") ? own["input_size"].at(1) : own.at("image_size");
  classifier.normalisation = {own.at("mean"), own.at("std")};
  classifier.crop = own.value("crop_pct", 1.0);
  classifier.filter =
      own.value("interpolation", "bilinear") == "bicubic" ? data::Filter::bicubic : data::Filter::bilinear;
  classifier.promoted = config.value("promoted", std::vector<std::string>());
  require(classifier.image_size > 0 && classifier.image_size <= 16384 &&
              std::ranges::min(classifier.normalisation.std) > 0 && classifier.crop >= 0.25 && classifier.crop <= 1,
          "its image size must be from 1 to 16384, its std above 0, and its crop_pct from 0.25 to 1");
  for (const char* key : {"classes", "label_names"}) {
    if (!config.contains(key)) continue;
    config[key].get_to(classifier.classes);
    for (std::string& name : classifier.classes) name = data::class_name(name);
    classifier.has_names = true;
    require(std::ssize(classifier.classes) == classifier.options.classes,
            "it names {} classes, but the weights have {}", classifier.classes.size(), classifier.options.classes);
  }
}

/// A run's or timm's, or null.
Json config_beside(const fs::path& weights) {
  const fs::path file = weights.parent_path() / train::RunFolder::config_name;
  if (weights.filename() != train::RunFolder::weights_name || !fs::exists(file)) return nullptr;
  const Json config = config_in(weights.parent_path());
  return config.contains("pretrained_cfg") || config.contains("halfstep_format") ? config : Json();
}

fs::path find_weights(const std::string& weights) {
  std::optional<data::HubModel> hub = hub_model_for(weights);
  if (!hub) return fs::is_directory(weights) ? fs::path(weights) / train::RunFolder::weights_name : fs::path(weights);
  require(
      hub->fetch(train::RunFolder::config_name) && config_in(hub->folder()).value("architecture", Json()) == "resnet18",
      "{}: the model is not a ResNet18 in timm's form, as timm/resnet18.a1_in1k is", weights);
  require(hub->fetch(train::RunFolder::weights_name),
          "{}: it has no model.safetensors. Convert its weights with safetensors.torch.save_file.", weights);
  return hub->folder() / train::RunFolder::weights_name;
}

}  // namespace

Classifier Classifier::load(const std::string& weights, bool recompute) {
  const fs::path file = first_rank_first([&] { return find_weights(weights); });
  const Json config = config_beside(file);
  const StateDict state = halfstep::load(file);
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
  try {
    if (!config.is_null()) apply_config(classifier, config);
  } catch (const std::exception& error) {
    fail("{}: it is damaged: {}", (file.parent_path() / train::RunFolder::config_name).string(), error.what());
  }
  return classifier;
}

Classifier Classifier::create(std::vector<std::string> classes, std::int64_t image_size, bool recompute) {
  return {.options = {std::ssize(classes), image_size <= largest_small_image, recompute},
          .classes = std::move(classes),
          .image_size = image_size};
}

void Classifier::replace_head(std::vector<std::string> new_classes) {
  StateDict body = model->state_dict();
  body.erase("fc.weight");
  body.erase("fc.bias");
  classes = std::move(new_classes);
  options.classes = std::ssize(classes);
  model = std::make_unique<nn::ResNet18>(options);
  model->load_state_dict(body, {.strict = false});
}

std::vector<std::int64_t> Classifier::find_classes(const std::vector<std::string>& names) const {
  const bool by_number = !has_names && std::ranges::all_of(names, data::is_number);
  if (!has_names && !by_number && names.size() == classes.size()) return first_examples(std::ssize(names));
  std::map<std::string, std::int64_t> numbers;
  for (std::int64_t i = 0; i < std::ssize(classes); ++i) numbers.emplace(classes[i], i);
  std::vector<std::int64_t> found;
  for (const std::string& name : names) {
    auto number = numbers.find(by_number ? std::to_string(std::stol(name)) : name);
    if (number == numbers.end()) number = numbers.find(without_accents(name));
    found.push_back(number == numbers.end() ? -1 : number->second);
  }
  return found;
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
  return {{"model", "resnet18"},
          {"small_stem", options.small_stem},
          {"image_size", image_size.value_or(0)},
          {"crop_pct", crop},
          {"interpolation", filter == data::Filter::bicubic ? "bicubic" : "bilinear"},
          {"mean", normalisation.mean},
          {"std", normalisation.std},
          {"classes", classes}};
}

std::vector<std::string> classes_of(const data::ImageSource& source) {
  return source.classes.empty() ? numbers_below(std::ranges::max(source.labels) + 1) : source.classes;
}

}  // namespace halfstep::app
