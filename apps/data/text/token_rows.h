// Texts as tokens, and the batches made from them.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "halfstep/apps/data/text/tokenizer.h"
#include "halfstep/core/tensor.h"

namespace halfstep::data {

/// What did not survive tokenizing.
struct TokenLosses {
  TokenLosses& operator+=(const TokenLosses& other);

  std::int64_t truncated = 0;
  std::int64_t with_unknown = 0;
  /// How often each run of characters that the vocabulary lacks was met.
  std::map<std::string, std::int64_t> unknown = {};
  /// Texts of which those are over half.
  std::int64_t mostly_unknown = 0;
};

class TokenRows {
 public:
  /// Encodes `text(i)` for each i below `count`, on all threads. A row that is cut to `max_length` keeps its end token.
  TokenRows(const Tokenizer& tokenizer, std::int64_t count, const std::function<std::string(std::int64_t)>& text,
            std::int64_t max_length);

  std::int64_t size() const { return std::ssize(starts_) - 1; }
  std::int64_t length(std::int64_t row) const { return starts_[row + 1] - starts_[row]; }
  const TokenLosses& losses() const { return losses_; }

  /// int64, (rows, the longest's length), on the CPU. With `rounded` that length goes up to 8, 16, 24, 32, 48, 64, 96
  /// and so on, which suits tensor cores and leaves few shapes.
  Tensor batch(std::span<const std::int64_t> rows, std::int64_t padding, bool rounded = false) const;

 private:
  TokenRows() = default;

  std::vector<std::int32_t> ids_;
  std::vector<std::int64_t> starts_ = {0};
  TokenLosses losses_;
};

}  // namespace halfstep::data
