// LoRA (Hu et al., arXiv 2106.09685): a Linear's weight W is frozen, and two thin matrices are trained beside it.
//
//   y = W x + (alpha / rank) B A x        A: (rank, inputs)    B: (outputs, rank), which starts at zero
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/nn/module.h"

namespace halfstep::nn {

/// One glob, or a list of them.
struct Globs {
  Globs(const char* glob) : all(1, glob) {}
  Globs(const std::string& glob) : all(1, glob) {}
  Globs(std::initializer_list<std::string> globs) : all(globs) {}
  Globs(std::vector<std::string> globs) : all(std::move(globs)) {}

  std::vector<std::string> all;
};

struct LoraOptions {
  std::int64_t rank = 8;
  /// By default, twice the rank.
  std::optional<double> alpha = {};
  /// The Linear layers that a glob matches, by their own name, its last parts as in "q", or a module's above them.
  Globs targets = "*";
  /// Saved with the adapter, so that others can find the frozen weights: a folder, or a Hugging Face model id.
  std::string base_model = {};
};

/// Freezes the model, and gives the targets the parameters lora_A.weight and lora_B.weight. Make the optimizer and
/// `amp` afterwards. The first use of a frozen Linear under a 16-bit Autocast rounds its weight to that dtype for good.
void add_lora(Module& model, const LoraOptions& options = {});

bool has_lora(const Module& model);

/// Adds each adapter to its weight, in FP32, and takes it away. What `add_lora` froze stays frozen.
void merge_lora(Module& model);

/// Writes the adapter alone, as peft does: adapter_model.safetensors and adapter_config.json.
void save_lora(const Module& model, const std::string& folder);

/// `add_lora` with a saved adapter, ours or peft's. It throws, and changes nothing, if that is for another base model.
void load_lora(Module& model, const std::string& folder);

/// The name of the base model of the adapter in a folder. There is none if the folder holds no adapter.
std::optional<std::string> read_lora_base(const std::string& folder);

}  // namespace halfstep::nn
