// T5 (Raffel et al., arXiv 1910.10683) and T5 1.1, with the names, initial values and files of Hugging Face's
// T5ForConditionalGeneration.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "halfstep/autograd/ops/nn/losses.h"
#include "halfstep/nn/layers.h"
#include "halfstep/nn/models/generate_options.h"

namespace halfstep::nn {

/// The keys of a config.json. The defaults are T5-small's.
struct T5Options {
  std::int64_t vocab_size = 32128;
  std::int64_t d_model = 512;
  std::int64_t d_kv = 64;
  std::int64_t d_ff = 2048;
  std::int64_t num_layers = 6;
  /// By default `num_layers`, which is the encoder's depth.
  std::optional<std::int64_t> num_decoder_layers = {};
  std::int64_t num_heads = 8;
  std::int64_t relative_attention_num_buckets = 32;
  std::int64_t relative_attention_max_distance = 128;
  double dropout_rate = 0.1;
  double layer_norm_epsilon = 1e-6;
  /// "relu", "gelu", "gelu_new" or "silu", perhaps after "gated-". T5 1.1's "gated-gelu" means gelu_new, the tanh form.
  std::string feed_forward_proj = "relu";
  /// The head uses the embedding's weight.
  bool tie_word_embeddings = true;
  /// Divides the decoder's output by sqrt(d_model) before the head.
  bool scale_decoder_outputs = true;
  std::int64_t pad_token_id = 0;
  std::int64_t eos_token_id = 1;
  std::int64_t decoder_start_token_id = 0;
  /// Checkpoints each attention and feed-forward layer: less memory, for a second forward pass.
  bool recompute = false;
  /// The activation, in place of the one that `feed_forward_proj` names.
  std::optional<std::string> dense_act_fn = {};
  /// If a config's `eos_token_id` is a list, the rest of it.
  std::vector<std::int64_t> other_eos_token_ids = {};
  /// Of the attention and feed-forward matrices. 16 bits suit those that will be frozen, and need Autocast or
  /// `add_lora`.
  DType linear_dtype = float32;
};

T5Options read_t5_config(const std::string& path);

struct T5LoadOptions {
  /// By default the config's.
  std::optional<double> dropout_rate = {};
  bool recompute = false;
};

/// Token ids are int64, and sources are padded with `pad_token_id`, which attention does not see.
class T5 : public Layer<T5> {
 public:
  /// With random weights.
  explicit T5(const T5Options& options = {});
  ~T5() override;

  /// From a folder with config.json and model.safetensors or its shards, or a safetensors file beside a config.json.
  static std::unique_ptr<T5> load(const std::string& path, const T5LoadOptions& options = {});
  /// It takes over the tensors that nothing else holds, with no copy.
  /// The head is untied exactly when the weights hold an `lm_head.weight` that differs from the embedding.
  static std::unique_ptr<T5> from_weights(T5Options options, StateDict weights);
  /// Writes config.json and model.safetensors.
  void save(const std::string& folder) const;
  /// The text of config.json.
  std::string config() const;
  /// The text of a generation_config.json.
  std::string generation_config(const GenerateOptions& options) const;
  const T5Options& options() const { return options_; }

  /// source: (B, S), and the decoder's input: (B, T). It returns logits: (B, T, vocab_size).
  Tensor forward(const Tensor& source, const Tensor& decoder_input) const;

  /// The cross entropy of predicting each of `labels`, (B, T), from those before it. They are padded with
  /// `options.ignore_index`.
  Tensor loss(const Tensor& source, const Tensor& labels, const CrossEntropyOptions& options = {}) const;

  /// An answer for each source, without its end token. It uses no dropout, and throws `NotFinite` if a logit is not.
  std::vector<std::vector<std::int64_t>> generate(const Tensor& source, const GenerateOptions& options = {});

 private:
  struct Parts;

  T5(T5Options options, bool draw_weights);

  T5Options options_;
  std::unique_ptr<Parts> parts_;
};

}  // namespace halfstep::nn
