// Smaller batches, for when memory runs out.
#pragma once

#include "halfstep/apps/train/data_loader.h"
#include "halfstep/apps/train/fit.h"
#include "halfstep/optim/step/step_graph.h"

namespace halfstep::train {

/// A batch's examples from `first` on. A tensor with no dimensions is for all of them.
Batch part_of(const Batch& batch, std::int64_t first, std::int64_t count);

/// Whether each tensor has a row for each example, so that `part_of` can cut it.
bool has_rows(const Batch& batch, const Examples& examples);

/// A step as `StepGraph` takes it.
struct MicroBatches {
  std::vector<double> weights;
  optim::StepGraph::BatchOf batch_of;
};

/// The loader's, each cut into parts of at most `most` examples. They are loaded whole, so the data is the same.
MicroBatches micro_batches(DataLoader& loader, std::int64_t step, std::int64_t most);

/// Why parts of this step's batches would not give the update of the whole, or nothing if they would.
std::optional<std::string> why_not_to_split(nn::Module& model, const LossOf& loss_of, DataLoader& loader,
                                            std::int64_t step, Device device);

}  // namespace halfstep::train
