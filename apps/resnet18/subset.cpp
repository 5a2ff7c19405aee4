#include "halfstep/apps/resnet18/subset.h"

#include "halfstep/apps/data/text/text_file.h"
#include "halfstep/apps/train/stopwatch.h"
#include "halfstep/core/check.h"

namespace halfstep::app {

std::shared_ptr<const data::ImageSet> read_images(const data::ImageSource& source, const data::Framing& framing,
                                                  bool skip_any) {
  const train::Stopwatch watch;
  const auto progress = [&](std::int64_t done) {
    if (watch.seconds() > 1) show_progress(fmt::format("read {} of {} images", done, source.labels.size()));
  };
  return std::make_shared<const data::ImageSet>(source, framing,
                                                data::ImageSetOptions{.progress = progress, .skip_any = skip_any});
}

Subset::Subset(const data::ImageSource& source, const Classifier& classifier, std::int64_t side, DataSummary& summary)
    : origin(source.name),
      table(source.table),
      labels(classifier.labels_of(source)),
      images(read_images(source, classifier.framing(side))),
      members(images->readable()) {
  constexpr std::size_t most_named = 50;
  const std::vector<std::string>& problems = images->problems();
  for (std::size_t i = 0; i < std::min(problems.size(), most_named); ++i) summary.add_notes({"Skipped " + problems[i]});
  if (!problems.empty()) {
    summary.add_notes({fmt::format("Unreadable images skipped: {} of {}", problems.size(), labels.size())});
  }
  const bool has_classes = std::ranges::min(labels) != std::ranges::max(labels);
  require(!has_classes || std::ranges::max(images->measure(members).std) > 1.01 / 255,
          "{}: its {} images are blank, all of one colour. Save them as ordinary 8-bit images, on a background that "
          "differs from what they show.",
          origin, members.size());
}

Subset Subset::part(const Examples& positions) const {
  Subset chosen = *this;
  chosen.members = indices_of(positions);
  return chosen;
}

Examples Subset::indices_of(const Examples& positions) const {
  Examples indices;
  for (const std::int64_t position : positions) indices.push_back(members[position]);
  return indices;
}

std::vector<std::int64_t> Subset::labels_at(const Examples& indices) const {
  std::vector<std::int64_t> chosen;
  for (const std::int64_t index : indices) chosen.push_back(labels[index]);
  return chosen;
}

train::Batch Subset::batch(const Examples& indices, const Classifier& classifier, Device device) const {
  return {to(images->batch(indices, classifier.normalisation), device),
          tensor(labels_at(indices), {std::ssize(indices)}, {.device = device})};
}

std::vector<std::int64_t> Subset::counts(const Classifier& classifier) const {
  std::vector<std::int64_t> all(classifier.classes.size());
  for (const std::int64_t index : members) ++all[labels[index]];
  return all;
}

void Subset::describe(const std::string& role, const Classifier& classifier, DataSummary& summary) const {
  constexpr std::size_t most_shown = 30;
  nlohmann::json classes;
  std::string text;
  const std::vector<std::int64_t> all = counts(classifier);
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (all[i] == 0) continue;
    if (classes.size() < most_shown) {
      text += fmt::format("{}{:.40} {}", text.empty() ? "" : ", ", printable(classifier.classes[i]), all[i]);
    }
    classes[classifier.classes[i]] = all[i];
  }
  summary.add_split(
      role, origin, members.size(), {{"classes", Json(classes)}},
      fmt::format("{} classes: {}{}", classes.size(), text, classes.size() > most_shown ? " and so on" : ""));
}

std::string Subset::fingerprint() const {
  return fmt::format("{} images with checksum {:08x}", members.size(), images->digest(members));
}

std::string data_name(const Flags& flags) { return flags.data.empty() ? data::sample_name : flags.data; }

data::ImageSplits open_data(const Flags& flags) {
  data::ImageSplits splits = data::open_images(data_name(flags), flags.images);
  if (flags.valid.empty()) return splits;
  data::ImageSplits own = data::open_images(flags.valid, flags.images);
  splits.notes.insert(splits.notes.end(), own.notes.begin(), own.notes.end());
  splits.validation = validation_of(std::move(own));
  return splits;
}

data::ImageSource validation_of(data::ImageSplits splits) {
  return std::move(splits.validation ? *splits.validation : splits.train);
}

bool holds_out_by_class(const Flags& flags) {
  return flags.saved.empty() || (flags.saved.contains("hold_out") && !flags.saved.at("hold_out").empty());
}

std::pair<Subset, Subset> subsets_of(const data::ImageSplits& splits, const Classifier& classifier, std::int64_t side,
                                     const Flags& flags, DataSummary& summary) {
  summary.add_notes(splits.notes);
  const Subset all(splits.train, classifier, side, summary);
  if (splits.validation) return {all, Subset(*splits.validation, classifier, side, summary)};
  const train::Split split = holds_out_by_class(flags)
                                 ? train::hold_out_by_class(all.labels_at(all.members), flags.seed)
                                 : train::hold_out(std::ssize(all.members), flags.seed);
  require(!split.validation.empty(), "{}: no class has a second image to validate on. Add more, or give --valid.",
          all.origin);
  Subset held_out = all.part(split.validation);
  held_out.origin += ", a tenth held out";
  return {all.part(split.train), held_out};
}

}  // namespace halfstep::app
