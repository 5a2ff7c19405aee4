// resnet18 train, eval and predict.
#include <algorithm>

#include "halfstep/apps/classifier.h"
#include "halfstep/apps/data/device_images.h"
#include "halfstep/apps/interrupt.h"
#include "halfstep/apps/precision.h"
#include "halfstep/apps/ranks.h"
#include "halfstep/apps/stopwatch.h"
#include "halfstep/apps/terminal.h"
#include "halfstep/apps/training.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

constexpr std::int64_t default_batch = 64;
constexpr std::int64_t classes_shown = 5;

std::shared_ptr<const data::ImageSet> read_images(const data::ImageSource& source, const data::Framing& framing) {
  constexpr std::size_t most_named = 50;
  const Stopwatch watch;
  const auto progress = [&](std::int64_t done) {
    if (watch.seconds() > 1) show_progress(fmt::format("read {} of {} images", done, source.labels.size()));
  };
  auto images = std::make_shared<const data::ImageSet>(source, framing, data::ImageSetOptions{.progress = progress});
  const std::vector<std::string>& problems = images->problems();
  for (std::size_t i = 0; i < std::min(problems.size(), most_named); ++i) say("Skipped " + problems[i]);
  if (!problems.empty()) say(fmt::format("Unreadable images skipped: {} of {}", problems.size(), source.labels.size()));
  return images;
}

/// Some of the images in a set, with their labels as a model numbers them.
struct Subset {
  Subset(const data::ImageSource& source, const Classifier& classifier, std::int64_t side)
      : labels(classifier.labels_of(source)),
        images(read_images(source, classifier.framing(side))),
        members(images->readable()) {}

  /// Keeps these positions among its members.
  Subset part(Examples positions) const {
    Subset chosen = *this;
    chosen.members = indices_of(positions);
    return chosen;
  }

  Order indices_of(Examples positions) const {
    Order indices;
    for (const std::int64_t position : positions) indices.push_back(members[position]);
    return indices;
  }

  Tensor labels_at(Examples indices) const {
    std::vector<std::int64_t> chosen;
    for (const std::int64_t index : indices) chosen.push_back(labels[index]);
    return tensor(chosen, {std::ssize(chosen)});
  }

  Batch batch(Examples indices, const Classifier& classifier) const {
    return {images->batch(indices, classifier.normalisation), labels_at(indices)};
  }

  std::string description() const {
    return fmt::format("{} images with checksum {:08x}", members.size(), images->digest(members));
  }

  std::vector<std::int64_t> labels;
  std::shared_ptr<const data::ImageSet> images;
  Order members;
};

Tensor logits_of(const Classifier& classifier, const Tensor& images, const amp::MixedPrecision& amp) {
  return cast(amp.run([&] { return (*classifier.model)(images); }), float32);
}

Validation score(const Classifier& classifier, const Subset& subset, const amp::MixedPrecision& amp, Device device,
                 std::int64_t batch_size) {
  double loss = 0;
  std::vector<std::int64_t> predicted;
  for_each_batch(own_part(subset.members), per_rank(batch_size), [&](Examples indices) {
    check_interrupt();
    const Batch batch = subset.batch(indices, classifier).on(device);
    const Tensor logits = logits_of(classifier, batch.inputs, amp);
    loss += cross_entropy(logits, batch.targets, {.reduction = Reduction::sum}).item();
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
  Json confusion = Json::array();
  for (const auto& [cell, count] : counts) confusion.push_back({cell.first, cell.second, count});
  const auto count = static_cast<double>(subset.members.size());
  return {{{"loss", loss / count}, {"accuracy", correct / count}, {"examples", subset.members.size()}},
          {{"classes", classifier.classes}, {"confusion", confusion}}};
}

data::ImageSplits open_data(const Flags& flags) {
  return data::open_images(flags.data.empty() ? data::sample_name : flags.data);
}

data::ImageSource validation_of(data::ImageSplits splits) {
  return std::move(splits.validation ? *splits.validation : splits.train);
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
  const bool by_name = classifier.has_names && !source.numbered;
  if (by_name ? classes != classifier.classes : classes.size() != classifier.classes.size()) {
    say(fmt::format("The data's {} classes are not those of the weights, so the last layer starts afresh.",
                    classes.size()));
    classifier.replace_head(std::move(classes));
  } else if (!source.classes.empty()) {
    classifier.classes = std::move(classes);
  }
  classifier.has_names = true;
  return classifier;
}

class ImageTask final : public Task {
 public:
  ImageTask(const Flags& flags, const std::string& weights, Device device, const data::ImageSplits& splits)
      : flags_(flags),
        device_(device),
        classifier_(classifier_to_train(flags, weights, splits.train)),
        side_(side_for(flags, classifier_, splits.train)),
        has_glyphs_(splits.train.has_glyphs),
        train_(splits.train, classifier_, side_),
        validation_(splits.validation ? Subset(*splits.validation, classifier_, side_) : train_) {
    if (!splits.validation) {
      const Split split = hold_out(std::ssize(train_.members), flags.seed, splits.train.name);
      validation_ = train_.part(split.validation);
      train_ = train_.part(split.train);
    }
    classifier_.image_size = side_;
    if (weights == "none") classifier_.normalisation = train_.images->measure(train_.members);
    classifier_.model->to(device);
    if (device.is_cuda() && data::DeviceImages::fits(*train_.images, device)) {
      on_device_.emplace(*train_.images, classifier_.normalisation, device);
    }
  }

  nn::Module& model() override { return *classifier_.model; }
  std::vector<std::string> promoted() const override { return classifier_.promoted; }
  std::int64_t training_examples() const override { return std::ssize(train_.members); }
  std::int64_t count_terms(Examples examples) const override { return std::ssize(examples); }
  Json config() const override { return classifier_.config(); }

  Batch load(Examples examples, std::int64_t epoch) const override {
    std::optional<data::Augmentation> how;
    if (!flags_.no_augment) {
      how = {side_ / (has_glyphs_ ? 28 : 12), !has_glyphs_, flags_.seed, static_cast<std::uint64_t>(epoch)};
    }
    const Order indices = train_.indices_of(examples);
    return {
        on_device_ ? on_device_->places(indices, how) : train_.images->batch(indices, classifier_.normalisation, how),
        train_.labels_at(indices)};
  }

  Tensor loss(const Batch& batch) override {
    // One small image ends as one value to a channel, which has no variance, so the running statistics must serve.
    model().train(batch.inputs.size(0) > 1 || side_ > (classifier_.options.small_stem ? 8 : 32));
    const Tensor images = on_device_ ? on_device_->batch(batch.inputs) : batch.inputs;
    return cross_entropy((*classifier_.model)(images), batch.targets, {.label_smoothing = flags_.label_smoothing});
  }

  Validation validate(const amp::MixedPrecision& amp) override {
    return score(classifier_, validation_, amp, device_, flags_.batch.value_or(default_batch));
  }

  Json settings() const override {
    return {{"the training data (--data)", train_.description()},
            {"the validation data (--valid)", validation_.description()},
            {"the classes", classifier_.classes},
            {"--image-size", side_},
            {"--no-augment", flags_.no_augment}};
  }

 private:
  const Flags& flags_;
  Device device_;
  Classifier classifier_;
  std::int64_t side_;
  bool has_glyphs_;
  Subset train_;
  Subset validation_;
  std::optional<data::DeviceImages> on_device_;
};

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
  RunFolder folder(flags, "resnet18");
  data::ImageSplits splits = open_data(flags);
  if (!flags.valid.empty()) splits.validation = validation_of(data::open_images(flags.valid));
  manual_seed(flags.seed);
  ImageTask task(flags, weights_to_load(flags, folder), device, splits);
  const bool is_sample = flags.data.empty() || flags.data == data::sample_name;
  return train(task, device, folder, flags,
               {"resnet18", "images", default_batch, is_sample ? 2 : 10, optimizer_defaults(flags)});
}

Output resnet18_eval(const Flags& flags) {
  const Device device = choose_device(flags.device);
  const Classifier classifier = trained_classifier(flags, device);
  const Precision precision(flags.precision, device, *classifier.model, classifier.promoted);
  const data::ImageSource source = validation_of(open_data(flags));
  const Subset all(source, classifier, side_for(flags, classifier, source));
  const std::int64_t batch_size = flags.batch.value_or(default_batch);
  require_same_work(*classifier.model, {{"the data (--data)", all.description()}, {"--precision", precision.name()}});
  const NoGrad no_grad;
  const Json result = score(classifier, all, precision.amp(), device, batch_size).score;
  Output output{result, describe_score(result)};
  if (flags.precision.trace) {
    const Batch first =
        all.batch(Examples(all.members).first(std::min(std::ssize(all.members), batch_size)), classifier).on(device);
    output.json["trace"] = show_trace(
        precision.amp().trace([&] { return cross_entropy((*classifier.model)(first.inputs), first.targets); }));
  }
  return output;
}

Output resnet18_predict(const Flags& flags) {
  const Device device = choose_device(flags.device);
  const Classifier classifier = trained_classifier(flags, device);
  const Precision precision(flags.precision, device, *classifier.model, classifier.promoted);
  const data::ImageSource source{
      .name = "the files",
      .labels = plain_order(std::ssize(flags.files)),
      .read = [&](std::int64_t i, std::int64_t least_side) { return data::read_image(flags.files[i], least_side); }};
  const auto images = read_images(source, classifier.framing(side_for(flags, classifier, source)));

  const NoGrad no_grad;
  Output output{Json::array(), ""};
  for_each_batch(images->readable(), flags.batch.value_or(default_batch), [&](Examples indices) {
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
