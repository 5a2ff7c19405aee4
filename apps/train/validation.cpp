#include "halfstep/apps/train/validation.h"

#include "halfstep/apps/train/batch_splitting.h"
#include "halfstep/apps/train/data_loader.h"
#include "halfstep/apps/train/eval_mode.h"
#include "halfstep/apps/train/interrupt.h"
#include "halfstep/apps/train/run/run_format.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/optim/distributed/process_group.h"

namespace halfstep::train {
namespace {

Validation score_batches(const Dataset& data, const amp::MixedPrecision& amp, const LossOf& loss_of,
                         const FitOptions& options, Device device) {
  const std::int64_t batches = (data.size + options.batch - 1) / options.batch;
  DataLoader loader(data, {options.batch, 1, /*shuffle=*/false, options.seed}, batches);
  double loss = 0;
  double terms = 0;
  Measures sums;
  std::int64_t most = options.batch;
  for (std::int64_t i = 0; i < batches; ++i) {
    check_interrupt();
    for (const Examples& own : loader.own_batches(i)) {
      const Batch whole = loader.batch(i, 0);
      const auto score = [&](std::int64_t first, std::int64_t count) {
        Batch batch = count == std::ssize(own) ? whole : part_of(whole, first, count);
        for (Tensor& tensor : batch) tensor = to(tensor, device);
        const double mean_loss = amp.run([&] { return loss_of(batch); }).item();
        const Measures means = options.measures ? amp.run([&] { return options.measures(batch); }) : Measures();
        const double own_terms = loader.count_terms({own.begin() + first, own.begin() + first + count});
        loss += own_terms * mean_loss;
        terms += own_terms;
        for (const auto& [name, mean] : means) sums[name] += mean * static_cast<double>(count);
      };
      has_rows(whole, own) ? void(most = in_batches(std::ssize(own), most, score)) : score(0, std::ssize(own));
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
  empty_cache(device);  // It has no use for the gradients' blocks.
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
