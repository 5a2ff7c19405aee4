#include "halfstep/apps/train/validation.h"

#include "halfstep/amp/module_tree.h"
#include "halfstep/apps/train/data_loader.h"
#include "halfstep/apps/train/interrupt.h"
#include "halfstep/apps/train/run/run_format.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/optim/distributed/process_group.h"

namespace halfstep::train {
namespace {

/// Afterwards each module has its own mode back, so a part that is kept in eval mode stays so.
class EvalMode {
 public:
  explicit EvalMode(nn::Module& model) {
    for_each_module(*model.tree(), [&](const std::string& /*path*/, detail::ModuleTree& module) {
      if (module.training) were_training_.push_back(&module);
    });
    model.eval();
  }
  EvalMode(const EvalMode&) = delete;
  EvalMode& operator=(const EvalMode&) = delete;
  ~EvalMode() {
    for (detail::ModuleTree* module : were_training_) set_training(*module, true);
  }

 private:
  std::vector<detail::ModuleTree*> were_training_;
};

Validation score_batches(const Dataset& data, const amp::MixedPrecision& amp, const LossOf& loss_of,
                         const FitOptions& options, Device device) {
  const std::int64_t batches = (data.size + options.batch - 1) / options.batch;
  DataLoader loader(data, {options.batch, 1, /*shuffle=*/false, options.seed}, batches);
  double loss = 0;
  double terms = 0;
  Measures sums;
  for (std::int64_t i = 0; i < batches; ++i) {
    check_interrupt();
    for (const Examples& own : loader.own_batches(i)) {
      Batch batch = loader.batch(i, 0);
      for (Tensor& tensor : batch) tensor = to(tensor, device);
      loss += loader.count_terms(own) * amp.run([&] { return loss_of(batch); }).item();
      terms += loader.count_terms(own);
      if (!options.measures) continue;
      for (const auto& [name, mean] : amp.run([&] { return options.measures(batch); })) {
        sums[name] += mean * static_cast<double>(own.size());
      }
    }
  }
  const optim::World world = optim::World::join();
  loss = world.sum(loss);
  Validation whole{loss / world.sum(terms), data.size};
  for (const Json& part : detail::gather_json(world, sums)) {
    for (const auto& [name, sum] : part.items()) {
      whole.measures[name] += sum.get<double>() / static_cast<double>(data.size);
    }
  }
  return whole;
}

}  // namespace

Validation run_validation(nn::Module& model, const amp::MixedPrecision& amp, const LossOf& loss_of,
                          const FitOptions& options, Device device) {
  const NoGrad no_grad;
  const detail::RngGuard same_draws;  // How often a run validates must not change its weights.
  const EvalMode eval(model);
  const optim::World world = optim::World::join();
  std::vector<Tensor> statistics;  // Rank 0's are the ones that are saved, so they are the ones to score.
  for (const auto& [name, buffer] : model.named_buffers()) statistics.push_back(buffer);
  world.broadcast(statistics);
  Validation validation =
      options.validate ? options.validate() : score_batches(*options.valid, amp, loss_of, options, device);
  require(!validation.measures.contains("loss") && !validation.measures.contains("examples"),
          "fit: a measure cannot be called 'loss' or 'examples', which each validation has already");
  detail::share_promotions(world, amp.impl());
  return validation;
}

}  // namespace halfstep::train
