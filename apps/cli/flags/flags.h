// The command line's values. What is optional has a default that depends on the model, the data or the optimizer.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/apps/data/images/image_source.h"
#include "halfstep/apps/data/text/pairs.h"
#include "halfstep/core/error.h"

namespace halfstep::app {

/// Flags that make no sense, alone or together. The program exits with status 2.
class UsageError : public Error {
 public:
  using Error::Error;
};

inline void refuse_if(bool wrong, const std::string& message) {
  if (wrong) throw UsageError(message);
}

/// Gives what the library refuses as bad usage of `flag`, which takes the place of the function's name.
template <class Make>
auto from_flag(const std::string& flag, const Make& make) {
  try {
    return make();
  } catch (const Error& error) {
    const std::string message = error.what();
    const std::size_t space = message.find(' ');
    throw UsageError(flag + ": " + message.substr(space > 0 && message[space - 1] == ':' ? space + 1 : 0));
  }
}

struct OptimizerFlags {
  std::string name = "sgd";
  std::optional<double> lr = {};
  std::optional<double> weight_decay = {};
  std::optional<double> clip = {};
  std::vector<std::string> no_decay = {};
  /// Those globs are for several models, so some may match nothing in this one.
  bool is_no_decay_shared = false;
  std::optional<double> layer_decay = {};

  std::optional<double> momentum = {};
  std::optional<double> dampening = {};
  bool nesterov = false;

  std::optional<double> beta1 = {};
  std::optional<double> beta2 = {};
  std::optional<double> eps = {};

  std::optional<double> hessian_power = {};
  std::optional<std::int64_t> block_size = {};
  std::optional<std::int64_t> probes = {};
  std::optional<std::int64_t> update_every = {};
  bool lean = false;
};

struct PrecisionFlags {
  std::string name = "auto";
  std::optional<std::string> opt_level = {};
  std::vector<std::string> keep_fp32 = {};
  std::string on_overflow = "promote";
  bool trace = false;
  std::optional<std::string> loss_scale = {};
  std::optional<double> init_scale = {};
  std::optional<std::int64_t> growth_interval = {};
};

struct LoraFlags {
  std::optional<std::int64_t> rank = {};
  std::optional<double> alpha = {};
  std::vector<std::string> targets = {};
};

struct CurvatureFlags {
  std::optional<std::int64_t> examples = {};
  std::int64_t top = 3;
  std::int64_t probes = 16;
  std::int64_t spectrum_steps = 24;
};

/// What is not given is as the weights' generation_config.json says.
struct GenerationFlags {
  std::optional<std::int64_t> beams = {};
  std::optional<double> length_penalty = {};
  std::optional<double> repetition_penalty = {};
  std::optional<std::int64_t> no_repeat_ngram = {};
  std::optional<bool> sample = {};
  std::optional<double> temperature = {};
  std::optional<std::int64_t> top_k = {};
  std::optional<double> top_p = {};
};

struct Flags {
  /// For a shell: what would repeat this run, in another folder.
  std::string command;
  /// The text of a run's flags.json.
  std::string record;
  /// The settings of the run that is resumed, if it has been saved.
  std::map<std::string, std::string> saved;
  std::string device = "auto";
  std::optional<int> threads;
  std::optional<double> memory_limit;
  bool deterministic = false;
  bool no_graph = false;
  bool profile = false;
  bool json = false;
  std::uint64_t seed = 0;
  PrecisionFlags precision;
  OptimizerFlags optimizer;

  std::string data;
  std::string valid;
  std::string weights = "none";
  std::string out;
  std::string output;
  bool resume = false;
  std::vector<std::string> files;
  std::string workload;
  std::optional<std::int64_t> tokens;

  std::optional<std::int64_t> batch;
  std::int64_t accumulate = 1;
  std::optional<std::int64_t> epochs;
  std::optional<std::int64_t> steps;
  std::string schedule = "cosine";
  std::optional<std::int64_t> warmup;
  std::optional<std::int64_t> eval_every;
  std::optional<std::int64_t> save_every;
  double save_minutes = 5;
  std::optional<std::int64_t> patience;
  bool no_shuffle = false;
  std::string best = "loss";
  std::optional<double> label_smoothing;
  std::vector<std::string> freeze;
  bool recompute = false;
  LoraFlags lora;
  CurvatureFlags curvature;

  data::ImageOptions images;
  std::optional<std::int64_t> image_size;
  bool no_augment = false;
  std::optional<bool> keep_statistics;
  bool class_weights = false;

  data::PairOptions table;
  std::vector<std::string> texts;
  std::optional<std::string> size;
  std::optional<std::string> prefix;
  std::optional<double> dropout;
  std::optional<std::int64_t> max_length;
  std::optional<std::int64_t> max_target_length;
  bool keep_vocabulary = false;
  GenerationFlags generation;
};

}  // namespace halfstep::app
