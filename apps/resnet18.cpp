// resnet18 train, eval and predict.
#include <algorithm>
#include <numeric>

#include "halfstep/apps/classifier.h"
#include "halfstep/apps/terminal.h"
#include "halfstep/apps/training.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

constexpr std::int64_t default_batch = 64;
constexpr std::size_t classes_shown = 5;

/// Some of the images in a set, with their labels as a model numbers them.
struct Subset {
  Subset(const data::ImageSource& source, const Classifier& classifier, std::int64_t side)
      : labels(classifier.labels_of(source)), images(source, side), members(labels.size()) {
    std::iota(members.begin(), members.end(), 0);
  }

  Tensor labels_at(Examples indices, Device device) const {
    std::vector<std::int64_t> chosen;
    for (const std::int64_t index : indices) chosen.push_back(labels[index]);
    return tensor(chosen, {std::ssize(chosen)}, {.device = device});
  }

  std::vector<std::int64_t> labels;
  data::ImageSet images;
  std::vector<std::int64_t> members;
};

/// Moves a seeded tenth out of `train`.
Subset held_out_of(Subset& train, const std::string& name, std::uint64_t seed) {
  Split split = hold_out(train.images.size(), seed, name);
  Subset held = train;
  held.members = std::move(split.validation);
  train.members = std::move(split.train);
  return held;
}

Json score(const Classifier& classifier, const Subset& subset, Device device, std::int64_t batch) {
  Tensor loss = zeros({}, {.dtype = float64, .device = device});
  Tensor correct = zeros({}, {.dtype = int64, .device = device});
  for_each_batch(subset.members, batch, [&](Examples indices) {
    const Tensor logits = (*classifier.model)(to(subset.images.batch(indices, classifier.normalisation), device));
    const Tensor labels = subset.labels_at(indices, device);
    loss += cross_entropy(logits, labels, {.reduction = Reduction::sum});
    correct += sum(argmax(logits, 1) == labels);
  });
  const auto count = static_cast<double>(subset.members.size());
  return {{"loss", loss.item() / count}, {"accuracy", correct.item() / count}, {"examples", subset.members.size()}};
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

Classifier classifier_to_train(const Flags& flags, const data::ImageSource& source) {
  std::vector<std::string> classes = classes_of(source);
  require(classes.size() >= 2,
          "{}: it has one class, '{}', and training needs two or more. Give the folder that holds the class folders.",
          source.name, classes[0]);
  if (flags.weights == "none") {
    return Classifier::create(std::move(classes), flags.image_size ? *flags.image_size : data::natural_side(source),
                              flags.recompute);
  }
  Classifier classifier = Classifier::load(flags.weights, flags.recompute);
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
  ImageTask(const Flags& flags, Device device, data::ImageSplits splits)
      : flags_(flags),
        device_(device),
        classifier_(classifier_to_train(flags, splits.train)),
        side_(side_for(flags, classifier_, splits.train)),
        train_(splits.train, classifier_, side_),
        validation_(splits.validation ? Subset(*splits.validation, classifier_, side_)
                                      : held_out_of(train_, splits.train.name, flags.seed)) {
    classifier_.image_size = side_;
    if (flags.weights == "none") classifier_.normalisation = train_.images.measure(train_.members);
    // IDX sets hold small centred glyphs, such as digits, which a mirror or a long shift would ruin.
    if (!flags.no_augment) {
      augmentation_ = splits.train.numbered ? data::Augmentation{side_ / 28} : data::Augmentation{side_ / 12, true};
    }
    classifier_.model->to(device);
  }

  nn::Module& model() override { return *classifier_.model; }
  std::int64_t training_examples() const override { return std::ssize(train_.members); }
  std::int64_t count_terms(Examples examples) const override { return std::ssize(examples); }
  Json validate() override { return score(classifier_, validation_, device_, flags_.batch.value_or(default_batch)); }
  Json config() const override { return classifier_.config(); }

  Tensor loss(Examples examples) override {
    std::vector<std::int64_t> indices;
    for (const std::int64_t example : examples) indices.push_back(train_.members[example]);
    const Tensor images = to(train_.images.batch(indices, classifier_.normalisation, augmentation_), device_);
    return cross_entropy((*classifier_.model)(images), train_.labels_at(indices, device_),
                         {.label_smoothing = flags_.label_smoothing});
  }

 private:
  const Flags& flags_;
  Device device_;
  Classifier classifier_;
  std::int64_t side_;
  Subset train_;
  Subset validation_;
  data::Augmentation augmentation_;
};

OptimizerDefaults optimizer_defaults(const Flags& flags) {
  const double gentler = flags.weights == "none" ? 1 : 0.1;
  if (flags.optimizer.name == "sgd") return {0.02 * gentler, 5e-4};
  if (flags.optimizer.name == "adamw") return {1e-3 * gentler, 1e-2};
  return {0.15 * gentler, 5e-4 / 0.15};
}

/// A trained model, ready to run. Its guards last as long as it does.
struct Inference {
  explicit Inference(const Flags& flags)
      : device(choose_device(flags.device)),
        classifier(flags.weights != "none"
                       ? Classifier::load(flags.weights, false)
                       : throw UsageError("--weights must be a run's folder or a safetensors file here, not none")),
        autocast(Precision(flags.precision, device, *classifier.model).autocast()) {
    classifier.model->to(device);
    classifier.model->eval();
  }

  Device device;
  Classifier classifier;
  amp::Autocast autocast;
  NoGrad no_grad;
};

Json likeliest(const Classifier& classifier, const std::vector<double>& probabilities) {
  std::vector<std::size_t> order(probabilities.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](std::size_t index) { return probabilities[index]; });
  order.resize(std::min(order.size(), classes_shown));
  Json top = Json::array();
  for (const std::size_t index : order) {
    top.push_back({{"index", index}, {"label", classifier.classes[index]}, {"probability", probabilities[index]}});
  }
  return top;
}

}  // namespace

Output resnet18_train(const Flags& flags) {
  const Device device = choose_device(flags.device);
  data::ImageSplits splits = open_data(flags);
  if (!flags.valid.empty()) splits.validation = validation_of(data::open_images(flags.valid));
  manual_seed(flags.seed);
  ImageTask task(flags, device, std::move(splits));
  const bool is_sample = flags.data.empty() || flags.data == data::sample_name;
  return train(task, device, flags,
               {"resnet18", "images", default_batch, is_sample ? 2 : 10, optimizer_defaults(flags)});
}

Output resnet18_eval(const Flags& flags) {
  const Inference run(flags);
  const data::ImageSource source = validation_of(open_data(flags));
  const Subset all(source, run.classifier, side_for(flags, run.classifier, source));
  const Json result = score(run.classifier, all, run.device, flags.batch.value_or(default_batch));
  return {result, describe_score(result)};
}

Output resnet18_predict(const Flags& flags) {
  const Inference run(flags);
  std::vector<std::int64_t> positions(flags.files.size());
  std::iota(positions.begin(), positions.end(), 0);
  const data::ImageSource source{
      .name = "", .labels = positions, .read = [&](std::int64_t i) { return data::read_image(flags.files[i]); }};
  const data::ImageSet images(source, side_for(flags, run.classifier, source));

  Output output{Json::array(), ""};
  for_each_batch(positions, flags.batch.value_or(default_batch), [&](Examples indices) {
    const Tensor logits = (*run.classifier.model)(to(images.batch(indices, run.classifier.normalisation), run.device));
    require(all_finite(logits),
            "{}: the model's output is not finite. If --precision fp32 gives the same, the weights are damaged.",
            flags.weights);
    const Tensor probabilities = to(softmax(logits, 1), Device::cpu());
    for (std::int64_t row = 0; row < std::ssize(indices); ++row) {
      const std::string& file = flags.files[indices[row]];
      const Json top = likeliest(run.classifier, select(probabilities, 0, row).to_vector<double>());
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
