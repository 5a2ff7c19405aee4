// resnet18 train, eval and predict.
#include <algorithm>

#include "halfstep/apps/cli/flags/command_line.h"
#include "halfstep/apps/cli/precision.h"
#include "halfstep/apps/cli/ranks.h"
#include "halfstep/apps/cli/training.h"
#include "halfstep/apps/data/images/device_images.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/apps/resnet18/subset.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

constexpr std::int64_t default_batch = 64;
constexpr std::int64_t classes_shown = 5;

Tensor logits_of(const Classifier& classifier, const Tensor& images, const amp::MixedPrecision& amp) {
  return cast(amp.run([&] { return (*classifier.model)(images); }), float32);
}

train::Validation score(const Classifier& classifier, const Subset& subset, const amp::MixedPrecision& amp,
                        Device device, std::int64_t batch_size) {
  double loss = 0;
  std::vector<std::int64_t> predicted;
  for_each_batch(own_part(subset.members), per_rank(batch_size), [&](const Examples& indices) {
    const train::Batch batch = subset.batch(indices, classifier, device);
    const Tensor logits = logits_of(classifier, batch[0], amp);
    loss += cross_entropy(logits, batch[1], {.reduction = Reduction::sum}).item();
    std::ranges::copy(argmax(logits, 1).to_vector<std::int64_t>(), std::back_inserter(predicted));
  });
  loss = world().sum(loss);
  predicted = join_parts(predicted);

  double correct = 0;
  std::map<std::pair<std::int64_t, std::int64_t>, std::int64_t> counts;
  for (std::size_t i = 0; i < predicted.size(); ++i) {
    const std::int64_t label = subset.labels[subset.members[i]];
    ++counts[{label, predicted[i]}];
    correct += label == predicted[i] ? 1 : 0;
  }
  const auto count = static_cast<double>(subset.members.size());
  train::Validation result{
      loss / count, std::ssize(subset.members), {{"accuracy", correct / count}}, classifier.classes};
  for (const auto& [cell, times] : counts) result.confusion.push_back({cell.first, cell.second, times});
  const std::vector<std::int64_t> sizes = subset.counts(classifier);
  const auto commonest = std::ranges::max_element(sizes);
  const double chance = static_cast<double>(*commonest) / count;
  if (chance < 1 && correct / count < 1 && correct / count <= chance + std::sqrt(chance * (1 - chance) / count)) {
    result.warning = fmt::format("An accuracy of {:.1f}% is no better than chance: always answering '{}' gets {:.1f}%.",
                                 100 * correct / count, classifier.classes[commonest - sizes.begin()], 100 * chance);
  }
  return result;
}

/// Training on these leaves some classes unchecked.
void note_missing_classes(const Subset& training, const Subset& held_out, const Classifier& classifier,
                          DataSummary& summary) {
  const std::vector<std::int64_t> trained = training.counts(classifier);
  const std::vector<std::int64_t> checked = held_out.counts(classifier);
  std::vector<std::string> unchecked;
  for (std::size_t i = 0; i < trained.size(); ++i) {
    if (trained[i] > 0 && checked[i] == 0) unchecked.push_back(classifier.classes[i]);
  }
  if (unchecked.empty()) return;
  summary.add_notes(
      {"These classes have no validation images, so the score says nothing of them: " + data::list_of(unchecked)});
}

std::int64_t side_for(const Flags& flags, const Classifier& classifier, const data::ImageSource& source) {
  if (flags.image_size) return *flags.image_size;
  if (classifier.image_size) return *classifier.image_size;
  return classifier.options.small_stem ? data::natural_side(source) : 224;
}

Classifier classifier_to_train(const Flags& flags, const std::string& weights, const data::ImageSource& source) {
  std::vector<std::string> classes = classes_of(source);
  require(classes.size() >= 2,
          "{}: it has one class, '{}', and training needs two or more. Give the folder that holds the class folders.",
          source.name, classes[0]);
  if (weights == "none") {
    return Classifier::create(std::move(classes), flags.image_size ? *flags.image_size : data::natural_side(source),
                              flags.recompute);
  }
  Classifier classifier = Classifier::load(weights, flags.recompute);
  const Examples found = source.numbered ? first_examples(std::ssize(classes)) : classifier.find_classes(classes);
  if (classes.size() != classifier.classes.size() || std::ranges::count(found, -1) > 0) {
    say(fmt::format("The data's {} classes are not those of the weights, so the last layer starts afresh.",
                    classes.size()));
    classifier.replace_head(std::move(classes));
  } else if (!source.classes.empty() && flags.saved.empty()) {
    for (std::size_t i = 0; i < classes.size(); ++i) classifier.classes[found[i]] = classes[i];
  }
  classifier.has_names = true;
  return classifier;
}

/// With no --data, a run is scored on its own validation images.
Subset images_to_score(const Flags& flags, const Classifier& classifier, DataSummary& summary) {
  const std::optional<Flags> run = flags.data.empty() ? flags_of_run("resnet18", flags.weights) : std::nullopt;
  const data::ImageSplits splits = open_data(run.value_or(flags));
  summary = DataSummary(data_name(run.value_or(flags)));
  const data::ImageSource source = validation_of(splits);
  const std::int64_t side = side_for(flags, classifier, source);
  if (!run) {
    summary.add_notes(splits.notes);
    return {source, classifier, side, summary};
  }
  // A run of the first release does not say where its data is, so the sample is tried.
  if (run->data.empty() && std::ssize(classifier.classes) != 10) require_own_validation(*run, "");
  const std::int64_t own_side = side_for(*run, classifier, source);
  Subset held_out = subsets_of(splits, classifier, own_side, *run, summary).second;
  require_own_validation(*run, held_out.fingerprint());
  if (side != own_side) held_out.images = read_images(source, classifier.framing(side));
  return held_out;
}

OptimizerDefaults optimizer_defaults(const Flags& flags) {
  const double gentler = flags.weights == "none" ? 1 : 0.1;
  if (flags.optimizer.name == "sgd") return {0.02 * gentler, 5e-4};
  if (flags.optimizer.name == "adamw") return {1e-3 * gentler, 1e-2};
  return {0.15 * gentler, 5e-4 / 0.15};
}

Classifier trained_classifier(const Flags& flags, Device device) {
  refuse_if(flags.weights == "none", "--weights must be a trained model here, not none");
  Classifier classifier = Classifier::load(flags.weights, false);
  classifier.model->to(device);
  classifier.model->eval();
  return classifier;
}

Json likeliest(const Classifier& classifier, const Tensor& probabilities) {
  const Tensor best = topk(probabilities, std::min(probabilities.numel(), classes_shown)).indices;
  Json top = Json::array();
  for (const std::int64_t index : best.to_vector<std::int64_t>()) {
    top.push_back({{"index", index},
                   {"label", classifier.classes[index]},
                   {"probability", select(probabilities, 0, index).item()}});
  }
  return top;
}

}  // namespace

Output resnet18_train(const Flags& flags) {
  const Device device = choose_device(flags.device);
  const train::RunFolder folder = claim_folder(flags, "resnet18");
  const data::ImageSplits splits = open_data(flags);
  manual_seed(flags.seed);
  const std::string weights = weights_to_load(flags, folder);
  Classifier classifier = classifier_to_train(flags, weights, splits.train);
  const std::int64_t side = side_for(flags, classifier, splits.train);
  DataSummary summary(data_name(flags));
  const std::pair<Subset, Subset> subsets = subsets_of(splits, classifier, side, flags, summary);
  const Subset& training = subsets.first;
  const Subset& held_out = subsets.second;
  training.describe("training", classifier, summary);
  held_out.describe("validation", classifier, summary);
  note_missing_classes(training, held_out, classifier, summary);
  classifier.image_size = side;
  if (weights == "none") classifier.normalisation = training.images->measure(training.members);
  nn::ResNet18& model = *classifier.model;
  model.to(device);
  std::optional<data::DeviceImages> on_device;
  if (device.is_cuda() && data::DeviceImages::fits(*training.images, device)) {
    on_device.emplace(*training.images, classifier.normalisation, device);
  }

  const auto load = [&](const Examples& examples, std::int64_t epoch) -> train::Batch {
    const bool has_glyphs = splits.train.has_glyphs;
    std::optional<data::Augmentation> how;
    if (!flags.no_augment)
      how = {side / (has_glyphs ? 28 : 12), !has_glyphs, flags.seed, static_cast<std::uint64_t>(epoch)};
    const Examples indices = training.indices_of(examples);
    return {
        on_device ? on_device->places(indices, how) : training.images->batch(indices, classifier.normalisation, how),
        tensor(training.labels_at(indices), {std::ssize(indices)})};
  };
  const auto loss = [&](const train::Batch& batch) {
    const Tensor images = on_device ? on_device->batch(batch[0]) : batch[0];
    // One small image ends as one value to a channel, which has no variance, so the running statistics must serve.
    model.train(images.size(0) > 1 || side > (classifier.options.small_stem ? 8 : 32));
    const Tensor logits = model(images);
    model.train();
    return cross_entropy(logits, batch[1], {.label_smoothing = flags.label_smoothing});
  };
  const auto validate = [&](const amp::MixedPrecision& amp) {
    return score(classifier, held_out, amp, device, flags.batch.value_or(default_batch));
  };
  const bool is_sample = data_name(flags) == data::sample_name;
  const train::FitOptions options{
      .batch = default_batch,
      .epochs = is_sample ? 2 : 10,
      .name = "resnet18",
      .unit = "images",
      .settings = {
          {"data", setting("the training data (--data)", training.fingerprint())},
          {"valid", setting("the validation data (--valid)", held_out.fingerprint())},
          {"classes", setting("the classes", classifier.classes)},
          {"hold_out", setting("the way to hold images out", holds_out_by_class(flags) ? Json("by class") : Json())},
          {"image_size", setting("--image-size", side)},
          {"no_augment", setting("--no-augment", flags.no_augment)}}};
  return run_training({model,
                       loss,
                       {std::ssize(training.members), load},
                       summary,
                       validate,
                       optimizer_defaults(flags),
                       options,
                       classifier.config(),
                       classifier.promoted},
                      folder, flags, device);
}

Output resnet18_eval(const Flags& flags) {
  const Device device = choose_device(flags.device);
  const Classifier classifier = trained_classifier(flags, device);
  const Precision precision(flags.precision, device, *classifier.model, classifier.promoted);
  DataSummary summary;
  const Subset all = images_to_score(flags, classifier, summary);
  all.describe("scored", classifier, summary);
  say(summary.text());
  const std::int64_t batch_size = flags.batch.value_or(default_batch);
  require_same_work(*classifier.model, {{"data", setting("the data (--data)", all.fingerprint())},
                                        {"precision", setting("--precision", precision.name())}});
  const NoGrad no_grad;
  Output output = output_of(score(classifier, all, precision.amp(), device, batch_size), summary);
  if (flags.precision.trace) {
    const train::Batch first =
        all.batch(all.indices_of(first_examples(std::min(std::ssize(all.members), batch_size))), classifier, device);
    output.json["trace"] =
        show_trace(precision.amp().trace([&] { return cross_entropy((*classifier.model)(first[0]), first[1]); }));
  }
  return output;
}

Output resnet18_predict(const Flags& flags) {
  const Device device = choose_device(flags.device);
  const Classifier classifier = trained_classifier(flags, device);
  const Precision precision(flags.precision, device, *classifier.model, classifier.promoted);
  const data::ImageSource source{
      .name = "the files",
      .labels = first_examples(std::ssize(flags.files)),
      .read = [&](std::int64_t i, std::int64_t least_side) { return data::read_image(flags.files[i], least_side); }};
  const auto images = read_images(source, classifier.framing(side_for(flags, classifier, source)));
  for (const std::string& problem : images->problems()) say("Skipped " + problem);

  const NoGrad no_grad;
  Output output{Json::array(), ""};
  for_each_batch(images->readable(), flags.batch.value_or(default_batch), [&](const Examples& indices) {
    const Tensor logits =
        logits_of(classifier, to(images->batch(indices, classifier.normalisation), device), precision.amp());
    const Tensor probabilities = to(softmax(logits, 1), Device::cpu());
    for (std::int64_t row = 0; row < std::ssize(indices); ++row) {
      const std::string& file = flags.files[indices[row]];
      const Json top = likeliest(classifier, select(probabilities, 0, row));
      output.json.push_back({{"file", file}, {"top", top}});
      output.text += (output.text.empty() ? "" : "\n") + printable(file);
      for (const Json& entry : top) {
        output.text +=
            fmt::format("\n  {:5.1f}%  {}", 100 * entry["probability"].get<double>(), printable(entry["label"]));
      }
    }
  });
  return output;
}

}  // namespace halfstep::app
