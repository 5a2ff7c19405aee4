// The images that a command trains or scores on.
#pragma once

#include <memory>

#include "halfstep/apps/cli/data_summary.h"
#include "halfstep/apps/cli/examples.h"
#include "halfstep/apps/resnet18/classifier.h"

namespace halfstep::app {

/// With the progress shown.
std::shared_ptr<const data::ImageSet> read_images(const data::ImageSource& source, const data::Framing& framing,
                                                  bool skip_any = false);

/// Some of the images in a set, with their labels as a model numbers them.
struct Subset {
  /// All that can be read. It throws if they are blank.
  Subset(const data::ImageSource& source, const Classifier& classifier, std::int64_t side, DataSummary& summary);

  /// Keeps these positions among its members.
  Subset part(const Examples& positions) const;
  Examples indices_of(const Examples& positions) const;
  std::vector<std::int64_t> labels_at(const Examples& indices) const;
  train::Batch batch(const Examples& indices, const Classifier& classifier, Device device) const;

  /// For each of the model's classes.
  std::vector<std::int64_t> counts(const Classifier& classifier) const;
  void describe(const std::string& role, const Classifier& classifier, DataSummary& summary) const;
  /// Runs store this, so it can never change.
  std::string fingerprint() const;

  std::string origin;
  /// Null if the images are not files.
  std::shared_ptr<const data::Table> table;
  std::vector<std::int64_t> labels;
  std::shared_ptr<const data::ImageSet> images;
  Examples members;
};

std::string data_name(const Flags& flags);
/// --data, with --valid.
data::ImageSplits open_data(const Flags& flags);
data::ImageSource validation_of(data::ImageSplits splits);

/// Runs of the first release held out a tenth of all images, and not of each class.
bool holds_out_by_class(const Flags& flags);

/// The training and the validation images.
std::pair<Subset, Subset> subsets_of(const data::ImageSplits& splits, const Classifier& classifier, std::int64_t side,
                                     const Flags& flags, DataSummary& summary);

}  // namespace halfstep::app
