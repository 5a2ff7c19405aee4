// Times whole training steps on random data that is the same on every device.
#include <sys/resource.h>

#include <algorithm>
#include <cmath>

#include "halfstep/apps/bench/profile.h"
#include "halfstep/apps/cli/commands.h"
#include "halfstep/apps/cli/memory.h"
#include "halfstep/apps/cli/precision.h"
#include "halfstep/apps/cli/ranks.h"
#include "halfstep/apps/cli/setup.h"
#include "halfstep/apps/train/run/run_format.h"
#include "halfstep/apps/train/stopwatch.h"
#include "halfstep/core/check.h"

namespace halfstep::app {
namespace {

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

/// The process's resident peak for the CPU, and the allocator's for a GPU.
std::int64_t peak_mib(Device device, std::int64_t peak_live_bytes) {
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  return device.is_cpu() ? usage.ru_maxrss >> 10 : peak_live_bytes >> 20;
}

/// Rates so low that the weights stay tame, however long it runs.
OptimizerDefaults tame_rates(const std::string& optimizer) {
  if (optimizer == "sgd") return {1e-3, 5e-4};
  return optimizer == "adamw" ? OptimizerDefaults{1e-5, 1e-2} : OptimizerDefaults{1e-6, 0};
}

struct Workload {
  std::shared_ptr<nn::Module> model;
  std::vector<Tensor> batch;
  optim::StepGraph::LossOf loss;
};

Workload resnet_workload(const Flags& flags, Device device) {
  const bool small = flags.workload == "resnet18-32";
  const std::int64_t side = small ? 32 : 224;
  const std::int64_t classes = small ? 10 : 1000;
  const std::int64_t batch = flags.batch.value_or(small ? 128 : 32);
  const auto model = std::make_shared<nn::ResNet18>(nn::ResNet18Options{classes, small, flags.recompute});
  const Tensor images = permute(randn({batch, side, side, 3}, {.device = device}), {0, 3, 1, 2});
  const Tensor labels = randint(classes, {batch}, {.device = device});
  return {model, {images, labels}, [=](const std::vector<Tensor>& given) {
            return cross_entropy((*model)(given[0]), given[1]);
          }};
}

Workload t5_workload(const Flags& flags, Device device) {
  const bool large = flags.workload == "t5-large";
  const Shape tokens = {flags.batch.value_or(large ? 2 : 16), flags.tokens.value_or(64)};
  nn::T5Options options =
      large ? nn::T5Options{.d_model = 1024, .d_ff = 4096, .num_layers = 24, .num_heads = 16} : nn::T5Options();
  options.recompute = flags.recompute;
  if (flags.lora.rank) options.linear_dtype = choose_dtype(flags.precision, device);
  const auto model = std::make_shared<nn::T5>(options);
  const Tensor source = randint(2, 32000, tokens, {.device = device});
  const Tensor labels = randint(2, 32000, tokens, {.device = device});
  return {model, {source, labels}, [=](const std::vector<Tensor>& given) { return model->loss(given[0], given[1]); }};
}

}  // namespace

Output bench(const Flags& flags) {
  refuse_if(world().size() > 1, "bench times one process. For several ranks, train reports the time of a step.");
  const std::int64_t steps = flags.steps.value_or(5);
  const std::int64_t warmup = flags.warmup.value_or(2);
  const Device device = choose_device(flags.device);
  manual_seed(0);
  const bool is_t5 = flags.workload.starts_with("t5");
  refuse_if(flags.tokens && !is_t5, "--tokens is for T5's workloads");
  const Workload workload = is_t5 ? t5_workload(flags, device) : resnet_workload(flags, device);
  nn::Module& model = *workload.model;
  add_lora(flags.lora, model);
  model.to(device);
  empty_cache();  // The host's, where the model was made.
  limit_memory(flags, model, device);
  // A scale that starts low enough for no step to be skipped, since a skipped step does less work.
  PrecisionFlags chosen = flags.precision;
  if (chosen.name == "fp16" || (chosen.name == "auto" && !device.is_native(bfloat16))) chosen.init_scale = 256;
  const Precision precision(chosen, device, model);
  const auto optimizer =
      make_optimizer(flags.optimizer, tame_rates(flags.optimizer.name), model, precision.amp().scaler());

  std::vector<double> milliseconds;
  std::vector<std::int64_t> peaks;
  std::int64_t highest = 0;  // A replay allocates nothing, so this counts the steps before it too.
  double loss = 0;
  const auto tell = [](const std::string& reason) {
    say("Steps run eagerly, and not as a CUDA graph: " + reason + ".");
  };
  optim::StepGraph graph(*optimizer, precision.amp(), workload.loss, {!flags.no_graph, tell});
  for (std::int64_t step = 0; step < warmup + steps; ++step) {
    reset_peak_memory(device);
    const train::Stopwatch watch;
    graph.step(workload.batch);
    loss = graph.finish()->loss();
    highest = std::max(highest, memory_stats(device).peak_bytes);
    if (step < warmup) continue;
    milliseconds.push_back(1000 * watch.seconds());
    peaks.push_back(memory_stats(device).peak_bytes);
  }

  Json result = {{"workload", flags.workload},
                 {"precision", precision.name()},
                 {"optimizer", flags.optimizer.name},
                 {"device", to_string(device)},
                 {"batch", workload.batch[0].size(0)},
                 {"steps", steps},
                 {"warmup", warmup},
                 {"compile", false},
                 {"graph", graph.replays() > 0},
                 {"nchw", false},
                 {"keep_memory", true},
                 {"recompute", flags.recompute || precision.amp().is_recomputing()},
                 {"lean", flags.optimizer.lean},
                 {"lora", if_given(flags.lora.rank)},
                 {"halfstep", HALFSTEP_VERSION},
                 {"step_ms", std::round(median(milliseconds) * 100) / 100},
                 {"peak_mib", peak_mib(device, highest)},
                 {"loss", loss},
                 {"skipped_steps", warmup + steps - optimizer->steps()},
                 {"peak_live_bytes", std::ranges::max(peaks)},
                 {"first_peak_live_bytes", peaks.front()},
                 {"last_peak_live_bytes", peaks.back()},
                 {"memory_at_peak", train::json_of(memory_stats(device).at_peak)}};
  if (is_t5) result["tokens"] = workload.batch[0].size(1);
  const auto loss_of = [&] { return workload.loss(workload.batch); };
  if (flags.profile) {
    result["profile"] =
        show_profile([&] { optimizer->step(precision.amp(), loss_of); }, device, precision.amp().dtype());
  }
  if (flags.precision.trace) result["trace"] = show_trace(precision.amp().trace(loss_of));
  return {result, dump(result)};
}

}  // namespace halfstep::app
