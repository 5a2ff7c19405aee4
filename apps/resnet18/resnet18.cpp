// resnet18 train, eval, curvature and predict.
#include <algorithm>

#include "halfstep/apps/cli/curvature.h"
#include "halfstep/apps/cli/flags/command_line.h"
#include "halfstep/apps/cli/memory.h"
#include "halfstep/apps/cli/precision.h"
#include "halfstep/apps/cli/ranks.h"
#include "halfstep/apps/cli/results.h"
#include "halfstep/apps/cli/training.h"
#include "halfstep/apps/data/images/device_images.h"
#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/apps/resnet18/recipe.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

constexpr std::int64_t default_batch = 64;
constexpr std::int64_t classes_shown = 5;

Tensor logits_of(const Classifier& classifier, const Tensor& images, const amp::MixedPrecision& amp) {
  return cast(amp.run([&] { return (*classifier.model)(images); }), float32);
}

/// An FP32 value, with no more digits than tell it from its neighbours.
double as_written(double probability) { return std::stod(fmt::format("{}", static_cast<float>(probability))); }

/// In the order of the data, with a row for each image that could not be read.
void add_rows(const Classifier& classifier, const Subset& subset, const Examples& predicted,
              const std::vector<double>& probabilities, ResultTable& results) {
  std::map<std::int64_t, std::size_t> places;
  for (const std::int64_t index : subset.members) places.emplace(index, places.size());
  for (std::int64_t index = 0; index < std::ssize(subset.labels); ++index) {
    Json row = subset.table ? Json::object() : Json{{"index", index}};
    row.update({{"truth", classifier.classes[subset.labels[index]]},
                {"prediction", nullptr},
                {"probability", nullptr},
                {"correct", nullptr},
                {"error", subset.images->problem(index)}});
    if (const auto place = places.find(index); place != places.end()) {
      const std::size_t i = place->second;
      row.update({{"prediction", classifier.classes[predicted[i]]},
                  {"probability", as_written(probabilities[i])},
                  {"correct", predicted[i] == subset.labels[index]},
                  {"error", nullptr}});
    }
    if (places.contains(index) || !subset.images->problem(index).empty()) results.add(index, std::move(row));
  }
}

/// With `results`, each image also gets a row there.
train::Validation score(const Classifier& classifier, const Subset& subset, const amp::MixedPrecision& amp,
                        Device device, std::int64_t batch_size, ResultTable* results = nullptr) {
  double loss = 0;
  std::vector<std::int64_t> predicted;
  std::vector<double> probabilities;
  for_each_batch(own_part(subset.members), per_rank(batch_size), [&](const Examples& indices) {
    const train::Batch batch = subset.batch(indices, classifier, device);
    const Tensor logits = logits_of(classifier, batch[0], amp);
    const Tensor best = argmax(logits, 1);
    const Tensor likeliest = amax(softmax(logits, 1), {1});
    loss += cross_entropy(logits, batch[1], {.reduction = Reduction::sum}).item();
    std::ranges::copy(best.to_vector<std::int64_t>(), std::back_inserter(predicted));
    std::ranges::copy(likeliest.to_vector<double>(), std::back_inserter(probabilities));
  });
  loss = world().sum(loss);
  predicted = join_parts(predicted);
  probabilities = join_parts(probabilities);
  if (results != nullptr) add_rows(classifier, subset, predicted, probabilities, *results);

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
  const std::vector<train::ClassScore> scores = class_scores(result);
  for (const train::ClassScore& one : scores) {
    result.measures["macro_f1"] += one.f1 / static_cast<double>(scores.size());
  }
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

/// `new_classes` gets those that the weights have no row for.
Classifier classifier_to_train(const Flags& flags, const std::string& weights, const data::ImageSource& source,
                               Examples& new_classes) {
  std::vector<std::string> classes = classes_of(source);
  require(classes.size() >= 2,
          "{}: it has one class, '{}', and training needs two or more. Give the folder that holds the class folders.",
          source.name, classes[0]);
  if (weights == "none") {
    return Classifier::create(std::move(classes), side_from_nothing(flags, source), flags.recompute);
  }
  Classifier classifier = Classifier::load(weights, flags.recompute);
  const Examples found = source.numbered ? first_examples(std::ssize(classes)) : classifier.find_classes(classes);
  if (classes.size() != classifier.classes.size() || std::ranges::count(found, -1) > 0) {
    new_classes = change_classes(classifier, classes);
    say(fmt::format("The data's {} classes are not those of the weights. In the last layer, {} start afresh.",
                    classes.size(), new_classes.size()));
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

/// Their mean over the images is 1, so that micro-batches and ranks need not know of them.
Tensor balancing_weights(const std::vector<std::int64_t>& counts) {
  const Tensor images = cast(tensor(counts, {std::ssize(counts)}), float32);
  return sum(images) / sum(cast(images > 0, float32)) / clamp(images, 1, INFINITY);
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
                   {"probability", as_written(select(probabilities, 0, index).item())}});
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
  Examples new_classes;
  Classifier classifier = classifier_to_train(flags, weights, splits.train, new_classes);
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
  const Recipe recipe = choose_recipe(flags, classifier, std::ssize(training.members));
  if (!new_classes.empty() && recipe.keeps_statistics && !folder.has_state()) {
    start_head(classifier, new_classes, training, device);
  }
  const Tensor class_weights =
      flags.class_weights ? to(balancing_weights(training.counts(classifier)), device) : Tensor();
  nn::ResNet18& model = *classifier.model;
  model.to(device);
  std::optional<data::DeviceImages> on_device;
  if (device.is_cuda() && data::DeviceImages::fits(*training.images, device)) {
    on_device.emplace(*training.images, classifier.normalisation, device);
  }

  const auto load = [&](const Examples& examples, std::int64_t epoch) -> train::Batch {
    const bool has_glyphs = splits.train.has_glyphs;
    std::optional<data::Augmentation> how;
    if (!flags.no_augment) {
      how = {side / (has_glyphs ? 28 : 12), !has_glyphs, flags.seed, static_cast<std::uint64_t>(epoch)};
    }
    const Examples indices = training.indices_of(examples);
    return {
        on_device ? on_device->places(indices, how) : training.images->batch(indices, classifier.normalisation, how),
        tensor(training.labels_at(indices), {std::ssize(indices)})};
  };
  const auto loss = [&](const train::Batch& batch) {
    const Tensor images = on_device ? on_device->batch(batch[0]) : batch[0];
    // One small image ends as one value to a channel, which has no variance, so the running statistics must serve.
    model.train(!recipe.keeps_statistics && (images.size(0) > 1 || side > (classifier.options.small_stem ? 8 : 32)));
    const Tensor logits = model(images);
    model.train();
    if (!flags.class_weights) return cross_entropy(logits, batch[1], {.label_smoothing = recipe.label_smoothing});
    return mean(
        index_select(class_weights, 0, batch[1]) *
        cross_entropy(logits, batch[1], {.label_smoothing = recipe.label_smoothing, .reduction = Reduction::none}));
  };
  const auto validate = [&](const amp::MixedPrecision& amp) {
    return score(classifier, held_out, amp, device, flags.batch.value_or(default_batch));
  };
  const train::FitOptions options{
      .batch = recipe.batch,
      .epochs = recipe.epochs,
      .name = "resnet18",
      .unit = "images",
      .settings = {
          {"data", setting("the training data (--data)", training.fingerprint())},
          {"valid", setting("the validation data (--valid)", held_out.fingerprint())},
          {"classes", setting("the classes", classifier.classes)},
          {"hold_out", setting("the way to hold images out", holds_out_by_class(flags) ? Json("by class") : Json())},
          {"image_size", setting("--image-size", side)},
          {"label_smoothing", setting("--label-smoothing", recipe.label_smoothing)},
          {"keep_statistics", setting("--keep-statistics", recipe.keeps_statistics ? Json(true) : Json())},
          {"class_weights", setting("--class-weights", flags.class_weights ? Json(true) : Json())},
          {"no_augment", setting("--no-augment", flags.no_augment)}}};
  return run_training({model,
                       loss,
                       {std::ssize(training.members), load},
                       summary,
                       validate,
                       recipe.optimizer,
                       options,
                       classifier.config(),
                       classifier.promoted},
                      folder, flags, device);
}

Output resnet18_eval(const Flags& flags) {
  ResultTable results(flags);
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
  limit_memory(flags, *classifier.model, device);
  const NoGrad no_grad;
  Output output =
      output_of(score(classifier, all, precision.amp(), device, batch_size, results.is_wanted() ? &results : nullptr),
                summary, flags);
  if (results.is_wanted()) say(results.write(all.table.get()));
  if (flags.precision.trace) {
    const train::Batch first =
        all.batch(all.indices_of(first_examples(std::min(std::ssize(all.members), batch_size))), classifier, device);
    output.json["trace"] =
        show_trace(precision.amp().trace([&] { return cross_entropy((*classifier.model)(first[0]), first[1]); }));
  }
  return output;
}

Output resnet18_curvature(const Flags& flags) {
  check_curvature_flags(flags);
  const Device device = choose_device(flags.device);
  const Classifier classifier = trained_classifier(flags, device);
  const Precision precision(flags.precision, device, *classifier.model, classifier.promoted);
  DataSummary summary;
  const Subset all = images_to_score(flags, classifier, summary);
  all.describe("to draw from", classifier, summary);
  say(summary.text());
  limit_memory(flags, *classifier.model, device);
  const auto batch_of = [&](const Examples& some) { return all.batch(all.indices_of(some), classifier, device); };
  const auto loss_of = [&](const train::Batch& batch) {
    return cross_entropy((*classifier.model)(batch[0]), batch[1]);
  };
  return measure_curvature(
      {*classifier.model, precision.amp(), std::ssize(all.members), 128, "images", batch_of, loss_of}, flags);
}

Output resnet18_predict(const Flags& flags) {
  refuse_if(flags.files.empty() == flags.data.empty(), "Give the images as files and folders, or else with --data.");
  ResultTable results(flags);
  const Device device = choose_device(flags.device);
  const Classifier classifier = trained_classifier(flags, device);
  const Precision precision(flags.precision, device, *classifier.model, classifier.promoted);
  const data::ImageSplits splits =
      data::open_unlabelled(flags.data.empty() ? flags.files : std::vector{flags.data}, flags.images);
  const data::ImageSource& source = splits.train;
  for (const std::string& note : splits.notes) say(note);
  const auto images = read_images(source, classifier.framing(side_for(flags, classifier, source)), /*skip_any=*/true);
  for (const std::string& problem : images->problems()) say("Skipped " + problem);

  limit_memory(flags, *classifier.model, device);
  const NoGrad no_grad;
  std::vector<Json> tops(source.labels.size());
  for_each_batch(images->readable(), flags.batch.value_or(default_batch), [&](const Examples& indices) {
    const Tensor logits =
        logits_of(classifier, to(images->batch(indices, classifier.normalisation), device), precision.amp());
    const Tensor probabilities = to(softmax(logits, 1), Device::cpu());
    for (std::int64_t row = 0; row < std::ssize(indices); ++row) {
      tops[indices[row]] = likeliest(classifier, select(probabilities, 0, row));
    }
  });

  Output output{Json::array(), ""};
  for (std::int64_t i = 0; i < std::ssize(tops); ++i) {
    if (tops[i].is_null()) {
      results.add(i, {{"prediction", nullptr}, {"probability", nullptr}, {"error", images->problem(i)}});
      continue;
    }
    results.add(i,
                {{"prediction", tops[i][0]["label"]}, {"probability", tops[i][0]["probability"]}, {"error", nullptr}});
    output.json.push_back({{"file", source.files[i].string()}, {"top", tops[i]}});
    output.text += (output.text.empty() ? "" : "\n") + printable(source.files[i].string());
    for (const Json& entry : tops[i]) {
      output.text +=
          fmt::format("\n  {:5.1f}%  {}", 100 * entry["probability"].get<double>(), printable(entry["label"]));
    }
  }
  if (results.is_wanted()) output.text = results.write(source.table.get());
  return output;
}

}  // namespace halfstep::app
