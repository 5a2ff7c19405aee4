#include "halfstep/nn/models/t5.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/indexing/gather.h"
#include "halfstep/autograd/ops/matmul.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/check.h"
#include "halfstep/nn/models/beam_search.h"
#include "halfstep/nn/models/t5_stack.h"

namespace halfstep::nn {
namespace {

namespace t5 = detail::t5;

T5Options checked(T5Options o) {
  const auto within = [](const char* name, std::int64_t value, std::int64_t low, std::int64_t high) {
    require(low <= value && value <= high, "T5: {} must be from {} to {}, got {}", name, low, high, value);
  };
  constexpr std::int64_t widest = 1 << 24;
  constexpr std::int64_t deepest = 1024;
  within("vocab_size", o.vocab_size, 1, widest);
  within("d_model", o.d_model, 1, widest);
  within("d_kv", o.d_kv, 1, widest);
  within("d_ff", o.d_ff, 1, widest);
  within("num_heads", o.num_heads, 1, deepest);
  within("num_layers", o.num_layers, 1, deepest);
  within("num_decoder_layers", o.num_decoder_layers.value_or(1), 1, deepest);
  within("relative_attention_num_buckets", o.relative_attention_num_buckets, 4, widest);
  within("relative_attention_max_distance", o.relative_attention_max_distance, o.relative_attention_num_buckets / 2 + 1,
         widest);
  within("pad_token_id", o.pad_token_id, 0, o.vocab_size - 1);
  within("eos_token_id", o.eos_token_id, 0, o.vocab_size - 1);
  within("decoder_start_token_id", o.decoder_start_token_id, 0, o.vocab_size - 1);
  require_fraction("T5", "dropout_rate", o.dropout_rate);
  require_not_negative("T5", "layer_norm_epsilon", o.layer_norm_epsilon);
  require(is_16_bit(o.linear_dtype) || o.linear_dtype == float32, "T5: linear_dtype must have 16 or 32 bits, got {}",
          o.linear_dtype);
  t5::activation_of(o);
  return o;
}

void check_tokens(const char* name, const Tensor& ids, const Tensor& source) {
  require(ids.dim() == 2 && ids.dtype() == int64 && ids.numel() > 0,
          "T5: {} must be int64 token ids of shape (B, T), got {} of shape {}", name, ids.dtype(), ids.shape());
  require(ids.size(0) == source.size(0), "T5: the source has {} sentences, and {} has {}", source.size(0), name,
          ids.size(0));
}

class EvalMode {
 public:
  explicit EvalMode(Module& module) : module_(module), was_training_(module.is_training()) { module.eval(); }
  EvalMode(const EvalMode&) = delete;
  EvalMode& operator=(const EvalMode&) = delete;
  ~EvalMode() { module_.train(was_training_); }

 private:
  Module& module_;
  bool was_training_;
};

}  // namespace

struct T5::Parts {
  /// A module even when it is tied and owns nothing, so that a policy can name it.
  class Head : public Layer<Head> {
   public:
    Head(const Tensor& weight, bool is_tied) : weight_(is_tied ? weight : add_parameter("weight", weight)) {
      place_own_checkpoints();
    }
    using Module::recomputes;

    Tensor forward(const Tensor& x) const { return linear(x, weight_); }

   private:
    Tensor weight_;
  };

  Parts(const T5Options& o, t5::Initialiser initial)
      : options(o),
        shared(initial.wide()(o.vocab_size, o.d_model, 1)),
        encoder(o, initial, false),
        decoder(o, initial, true),
        head(o.tie_word_embeddings ? shared.weight : initial.wide()(o.vocab_size, o.d_model, 1),
             o.tie_word_embeddings) {}

  t5::Source encode(const Tensor& ids) const {
    check_tokens("the source", ids, ids);
    const Tensor visible = reshape(ids != options.pad_token_id, {ids.size(0), 1, 1, -1});
    return {encoder(shared(ids), t5::Source{{}, visible}), visible};
  }

  /// What the head reads.
  Tensor decode(const Tensor& ids, const t5::Source& source, t5::Cache* cache) const {
    const Tensor x = decoder(shared(ids), source, cache);
    return options.scale_decoder_outputs ? x / std::sqrt(static_cast<double>(options.d_model)) : x;
  }

  const T5Options& options;
  Embedding shared;
  t5::Stack encoder;
  t5::Stack decoder;
  Head head;
};

T5::T5(const T5Options& options) : T5(options, true) {}

T5::T5(T5Options options, bool draw_weights)
    : options_(checked(std::move(options))),
      parts_(std::make_unique<Parts>(options_, t5::Initialiser{draw_weights, options_.linear_dtype})) {
  add("shared", parts_->shared);
  add("encoder", parts_->encoder);
  add("decoder", parts_->decoder);
  add("lm_head", parts_->head);
  recompute(options_.recompute);
}

T5::~T5() = default;

Tensor T5::forward(const Tensor& source, const Tensor& decoder_input) const {
  const Scope scope(*this);
  const t5::Source encoded = parts_->encode(source);
  check_tokens("the decoder's input", decoder_input, source);
  return parts_->head(parts_->decode(decoder_input, encoded, nullptr));
}

Tensor T5::loss(const Tensor& source, const Tensor& labels, const CrossEntropyOptions& options) const {
  const Scope scope(*this);
  check_tokens("the labels", labels, source);
  const Tensor start = full({labels.size(0), 1}, static_cast<double>(options_.decoder_start_token_id),
                            {.dtype = int64, .device = labels.device()});
  const Tensor earlier = slice(where(labels == options.ignore_index, options_.pad_token_id, labels), 1, 0, -1);
  const t5::Source encoded = parts_->encode(source);
  const Tensor features = parts_->decode(cat({start, earlier}, 1), encoded, nullptr);
  const auto head = [this](const Tensor& rows) { return parts_->head(rows); };
  return chunked_cross_entropy(head, features, labels, options, {.recompute = parts_->head.recomputes()});
}

std::vector<std::vector<std::int64_t>> T5::generate(const Tensor& source, const GenerateOptions& options) {
  GenerateOptions chosen = options;
  if (chosen.end_tokens.empty()) {
    chosen.end_tokens = options_.other_eos_token_ids;
    chosen.end_tokens.push_back(options_.eos_token_id);
  }
  detail::check_options(chosen, options_.vocab_size);
  const NoGrad no_grad;
  const EvalMode eval_mode(*this);
  const Scope scope(*this);
  t5::Source encoded = parts_->encode(source);
  t5::Cache cache;
  const auto on_device = [&](const std::vector<std::int64_t>& values) {
    return tensor(values, {std::ssize(values)}, {.device = source.device()});
  };
  const auto next_logits = [&](const detail::BeamStep& step) {
    if (!step.sentences.empty()) {
      cache.keep_sentences(on_device(step.sentences));
      encoded.visible = index_select(encoded.visible, 0, on_device(step.sentences));
    }
    if (!step.parents.empty()) cache.keep_beams(on_device(step.parents));
    return squeeze(parts_->head(parts_->decode(unsqueeze(on_device(step.tokens), 1), encoded, &cache)), 1);
  };
  auto answers = detail::beam_search({source.size(0), options_.decoder_start_token_id, chosen}, next_logits);
  // Any other end token, such as a full stop, is part of the answer.
  for (auto& answer : answers) {
    if (answer.back() == options_.eos_token_id) answer.pop_back();
  }
  return answers;
}

}  // namespace halfstep::nn
