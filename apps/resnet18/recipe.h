// How a ResNet18 is trained where the flags are silent. docs/resnet18.md has the reasons and the figures.
#pragma once

#include "halfstep/apps/cli/setup.h"
#include "halfstep/apps/resnet18/subset.h"

namespace halfstep::app {

struct Recipe {
  std::int64_t batch;
  std::int64_t epochs;
  OptimizerDefaults optimizer;
  double label_smoothing;
  /// Batch norm goes on with the statistics that the weights came with.
  bool keeps_statistics;
};

std::int64_t side_from_nothing(const Flags& flags, const data::ImageSource& source);

Recipe choose_recipe(const Flags& flags, const Classifier& classifier, std::int64_t images);

/// Gives the classifier these classes, and a last layer for them. A class whose name it knows keeps its row, and the
/// others have zeros. It returns those others.
Examples change_classes(Classifier& classifier, std::vector<std::string> classes);

/// Sets the rows of `new_classes` by a fit to the features of their images, so that the first steps do not spoil the
/// weights below. The features are those of the kept statistics.
void start_head(Classifier& classifier, const Examples& new_classes, const Subset& training, Device device);

}  // namespace halfstep::app
