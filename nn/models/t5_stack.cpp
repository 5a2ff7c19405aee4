#include "halfstep/nn/models/t5_stack.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "halfstep/autograd/checkpoint.h"
#include "halfstep/autograd/ops/cast.h"
#include "halfstep/autograd/ops/elementwise.h"
#include "halfstep/autograd/ops/factories.h"
#include "halfstep/autograd/ops/fused/attention.h"
#include "halfstep/autograd/ops/fused/dropout.h"
#include "halfstep/autograd/ops/indexing/gather.h"
#include "halfstep/autograd/ops/shapes.h"
#include "halfstep/core/check.h"
#include "halfstep/nn/joint_linear.h"

namespace halfstep::detail::t5 {

using nn::Layer;
using nn::T5Options;

/// T5 does not scale its scores. The 1 / sqrt(K) is in the initial values of q instead.
class Attention : public Layer<Attention> {
 public:
  Attention(const T5Options& o, Initialiser initial, bool has_bias)
      : heads_(o.num_heads),
        dropout_(o.dropout_rate),
        q_(initial(o.num_heads * o.d_kv, o.d_model, o.d_model * o.d_kv)),
        k_(initial(o.num_heads * o.d_kv, o.d_model, o.d_model)),
        v_(initial(o.num_heads * o.d_kv, o.d_model, o.d_model)),
        o_(initial(o.d_model, o.num_heads * o.d_kv, o.num_heads * o.d_kv)) {
    add("q", q_);
    add("k", k_);
    add("v", v_);
    add("o", o_);
    if (!has_bias) return;
    add("relative_attention_bias",
        bias_.emplace(initial.wide()(o.relative_attention_num_buckets, o.num_heads, o.d_model)));
  }

  /// x looks at `other`, or at itself if that is undefined.
  Tensor forward(const Tensor& x, const Tensor& other, AttentionOptions options, Remembered* remembered) const {
    Remembered seen = remembered != nullptr ? *remembered : Remembered();
    std::vector<Tensor> projected;
    if (!other.defined()) projected = call_together(x, {&q_, &k_, &v_});
    if (other.defined() && !seen.keys.defined()) projected = call_together(other, {&k_, &v_});
    if (!projected.empty()) {
      seen.keys = append(seen.keys, split_heads(projected.end()[-2]));
      seen.values = append(seen.values, split_heads(projected.end()[-1]));
    }
    if (remembered != nullptr) *remembered = seen;

    options.scale = 1;
    options.dropout_p = is_training() ? dropout_ : 0;
    // The beams of one sentence share its keys, so they ask as if they were its tokens.
    const Tensor queries =
        split_heads(other.defined() ? q_(reshape(x, {seen.keys.size(0), -1, x.size(2)})) : projected[0]);
    const Tensor mixed = scaled_dot_product_attention(queries, seen.keys, seen.values, options);
    return o_(reshape(transpose(mixed, 1, 2), {x.size(0), x.size(1), -1}));
  }

  const std::optional<nn::Embedding>& bias() const { return bias_; }

 private:
  /// From (B, T, H K) to (B, H, T, K).
  Tensor split_heads(const Tensor& x) const { return transpose(reshape(x, {x.size(0), x.size(1), heads_, -1}), 1, 2); }

  static Tensor append(const Tensor& past, const Tensor& next) { return past.defined() ? cat({past, next}, 2) : next; }

  std::int64_t heads_;
  double dropout_;
  nn::Linear q_;
  nn::Linear k_;
  nn::Linear v_;
  nn::Linear o_;
  std::optional<nn::Embedding> bias_;
};

class FeedForward : public Layer<FeedForward> {
 public:
  FeedForward(const T5Options& o, Initialiser initial)
      : activation_(activation_of(o)),
        dropout_(o.dropout_rate),
        wi_(initial(o.d_ff, o.d_model, o.d_model)),
        wo_(initial(o.d_model, o.d_ff, o.d_ff)) {
    const bool gated = o.feed_forward_proj.starts_with("gated");
    add(gated ? "wi_0" : "wi", wi_);
    if (gated) add("wi_1", gate_.emplace(initial(o.d_ff, o.d_model, o.d_model)));
    add("wo", wo_);
  }

  Tensor forward(const Tensor& x) const {
    if (activation_ == "relu" && !gate_) return wo_(relu_dropout(wi_(x), dropout_, is_training()));
    const Tensor y = activate(wi_(x));
    return wo_(dropout(gate_ ? y * (*gate_)(x) : y, dropout_, is_training()));
  }

 private:
  Tensor activate(const Tensor& x) const {
    if (activation_ == "relu") return relu(x);
    return activation_ == "silu" ? silu(x) : gelu(x, {.approximate = activation_ == "gelu_new"});
  }

  std::string activation_;
  double dropout_;
  nn::Linear wi_;
  std::optional<nn::Linear> gate_;
  nn::Linear wo_;
};

/// x + inner(norm(x)). The residual stream x stays FP32; T5's activations outgrow FP16.
template <class Inner>
class Residual : public Layer<Residual<Inner>> {
 public:
  template <class... Arguments>
  Residual(const char* name, const T5Options& o, const Arguments&... arguments)
      : inner(o, arguments...),
        norm_(o.d_model, {.eps = o.layer_norm_epsilon, .feeds_matmul = true}),
        dropout_(o.dropout_rate) {
    this->place_own_checkpoints();
    this->recompute(o.recompute);
    this->add(name, inner);
    this->add("layer_norm", norm_);
  }

  template <class... Arguments>
  Tensor forward(const Tensor& x, const Arguments&... arguments) const {
    const auto branch = [this](const Tensor& input, const auto&... rest) { return inner(norm_(input), rest...); };
    const Tensor y = this->recomputes() ? checkpoint(branch, x, arguments...) : branch(x, arguments...);
    return add_dropout(x, y, dropout_, this->is_training());
  }

  Inner inner;

 private:
  nn::RMSNorm norm_;
  double dropout_;
};

namespace {

void keep_rows(Remembered& remembered, const Tensor& rows) {
  for (Tensor* t : {&remembered.keys, &remembered.values}) *t = index_select(*t, 0, rows);
}

}  // namespace

class Stack::Block : public Layer<Block> {
 public:
  Block(const T5Options& o, Initialiser initial, bool is_decoder, bool is_first)
      : self_("SelfAttention", o, initial, is_first), feed_forward_("DenseReluDense", o, initial) {
    add("layer.0", self_);
    if (is_decoder) add("layer.1", cross_.emplace("EncDecAttention", o, initial, false));
    add(is_decoder ? "layer.2" : "layer.1", feed_forward_);
  }

  Tensor forward(Tensor x, const AttentionOptions& own, const Source& source, BlockCache* cache) const {
    x = self_(x, Tensor(), own, cache != nullptr ? &cache->self : nullptr);
    if (cross_) {
      x = (*cross_)(x, source.states, AttentionOptions{source.visible}, cache != nullptr ? &cache->cross : nullptr);
    }
    return feed_forward_(x);
  }

  /// Only the first block has one, and all use it.
  const nn::Embedding& position_bias() const { return *self_.inner.bias(); }

 private:
  Residual<Attention> self_;
  std::optional<Residual<Attention>> cross_;
  Residual<FeedForward> feed_forward_;
};

Stack::Stack(const T5Options& options, Initialiser initial, bool is_decoder)
    : options_(options), is_decoder_(is_decoder), final_norm_(options.d_model, {options.layer_norm_epsilon}) {
  const std::int64_t depth = is_decoder ? options.num_decoder_layers.value_or(options.num_layers) : options.num_layers;
  for (std::int64_t i = 0; i < depth; ++i) {
    add("block." + std::to_string(i),
        *blocks_.emplace_back(std::make_unique<Block>(options, initial, is_decoder, i == 0)));
  }
  add("final_layer_norm", final_norm_);
}

Stack::~Stack() = default;

Tensor Stack::buckets(std::int64_t length, Device device) const {
  const auto size = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(length)));
  const std::scoped_lock lock(mutex_);
  for (const Tensor& table : bucket_tables_) {
    if (table.size(0) >= size && table.device() == device) return table;
  }
  std::vector<std::int64_t> table;
  for (std::int64_t query = 0; query < size; ++query) {
    for (std::int64_t key = 0; key < size; ++key) table.push_back(bucket_of(key - query, is_decoder_, options_));
  }
  return bucket_tables_.emplace_back(tensor(table, {size, size}, {.device = device}));
}

Tensor Stack::forward(const Tensor& embedded, const Source& source, Cache* cache) const {
  const std::int64_t first = cache != nullptr ? cache->length : 0;
  const std::int64_t end = first + embedded.size(1);
  const Tensor bias =
      blocks_[0]->position_bias()(slice(slice(buckets(end, embedded.device()), 0, first, end), 1, 0, end));
  const AttentionOptions own{.attn_mask = is_decoder_ ? Tensor() : source.visible,
                             .is_causal = is_decoder_ && cache == nullptr,
                             .bias = contiguous(permute(bias, {2, 0, 1}))};
  if (cache != nullptr) {
    cache->blocks.resize(blocks_.size());
    cache->length = end;
  }

  Tensor x = dropout(embedded, options_.dropout_rate, is_training());
  for (std::size_t i = 0; i < blocks_.size(); ++i) {
    x = (*blocks_[i])(x, own, source, cache != nullptr ? &cache->blocks[i] : nullptr);
  }
  return dropout(final_norm_(x), options_.dropout_rate, is_training());
}

// Near keys have a bucket each, and far ones share buckets that widen logarithmically. The encoder gives half of its
// buckets to each direction. The arithmetic is FP32, as it was when the published weights were trained.
std::int64_t bucket_of(std::int64_t distance, bool is_decoder, const T5Options& options) {
  const std::int64_t buckets = options.relative_attention_num_buckets / (is_decoder ? 1 : 2);
  const std::int64_t first = !is_decoder && distance > 0 ? buckets : 0;
  const std::int64_t far = is_decoder ? std::max<std::int64_t>(-distance, 0) : std::abs(distance);
  const std::int64_t exact = buckets / 2;
  if (far < exact) return first + far;
  const auto octaves = [exact](std::int64_t at) {
    return std::log(static_cast<float>(at) / static_cast<float>(exact));
  };
  const float share = octaves(far) / octaves(options.relative_attention_max_distance);
  return first + std::min(exact + static_cast<std::int64_t>(share * static_cast<float>(buckets - exact)), buckets - 1);
}

Tensor Initialiser::operator()(std::int64_t rows, std::int64_t columns, std::int64_t inverse_variance) const {
  if (!draws) return alias(empty({}, dtype, Device::cpu()), {rows, columns}, {0, 0});
  return cast(randn({rows, columns}) / std::sqrt(static_cast<double>(inverse_variance)), dtype);
}

void Cache::keep_beams(const Tensor& rows) {
  for (BlockCache& block : blocks) keep_rows(block.self, rows);
}

void Cache::keep_sentences(const Tensor& rows) {
  for (BlockCache& block : blocks) keep_rows(block.cross, rows);
}

std::string activation_of(const nn::T5Options& options) {
  const std::string& kind = options.feed_forward_proj;
  std::string name = options.dense_act_fn.value_or(
      kind == "gated-gelu" ? "gelu_new" : kind.substr(kind.starts_with("gated-") ? 6 : 0));
  if (name == "gelu_pytorch_tanh") return "gelu_new";
  if (name == "swish") return "silu";
  require(name == "relu" || name == "gelu" || name == "gelu_new" || name == "silu",
          "T5: {} must name relu, gelu, gelu_new or silu, got '{}'",
          options.dense_act_fn ? "dense_act_fn" : "feed_forward_proj", name);
  return name;
}

}  // namespace halfstep::detail::t5
