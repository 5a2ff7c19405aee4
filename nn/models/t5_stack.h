// T5's encoder and decoder. Shapes use B sentences, S source tokens, T tokens in this stack, D = d_model, and H heads
// of K = d_kv each.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "halfstep/nn/models/t5.h"

namespace halfstep::detail::t5 {

/// "relu", "gelu", "gelu_new" or "silu". It throws for any other.
std::string activation_of(const nn::T5Options& options);

/// Makes weights: normal ones or, for a model that is about to be loaded, ones that have only a shape.
struct Initialiser {
  Tensor operator()(std::int64_t rows, std::int64_t columns, std::int64_t inverse_variance) const;

  Initialiser wide() const { return {draws, float32}; }

  bool draws;
  DType dtype;
};

/// What an attention layer has already worked out during generation: (rows, H, tokens, K).
struct Remembered {
  Tensor keys;
  Tensor values;
};

struct BlockCache {
  Remembered self;   ///< A row for each beam.
  Remembered cross;  ///< A row for each sentence, which its beams share.
};

struct Cache {
  /// Keeps these of its rows, in this order.
  void keep_beams(const Tensor& rows);
  void keep_sentences(const Tensor& rows);

  std::vector<BlockCache> blocks;
  std::int64_t length = 0;
};

/// What the encoder gives the decoder.
struct Source {
  Tensor states;   ///< (B, S, D). The encoder itself has none.
  Tensor visible;  ///< (B, 1, 1, S), false for padding.
};

class Stack : public nn::Layer<Stack> {
 public:
  Stack(const nn::T5Options& options, Initialiser initial, bool is_decoder);
  ~Stack() override;

  /// embedded: (B, T, D). With a cache it holds only each beam's newest token.
  Tensor forward(const Tensor& embedded, const Source& source, Cache* cache = nullptr) const;

 private:
  class Block;

  /// By query and key, for `length` tokens or more. The tables stay on their devices, where a graph may be using them.
  Tensor buckets(std::int64_t length, Device device) const;

  nn::T5Options options_;
  bool is_decoder_;
  std::vector<std::unique_ptr<Block>> blocks_;
  nn::RMSNorm final_norm_;
  mutable std::mutex mutex_;
  mutable std::vector<Tensor> bucket_tables_;
};

/// The row of the position bias for a key that lies `distance` after its query.
std::int64_t bucket_of(std::int64_t distance, bool is_decoder, const nn::T5Options& options);

}  // namespace halfstep::detail::t5
