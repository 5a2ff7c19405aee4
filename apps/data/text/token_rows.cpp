#include "halfstep/apps/data/text/token_rows.h"

#include <algorithm>
#include <bit>
#include <future>

namespace halfstep::data {

TokenLosses& TokenLosses::operator+=(const TokenLosses& other) {
  truncated += other.truncated;
  with_unknown += other.with_unknown;
  mostly_unknown += other.mostly_unknown;
  for (const auto& [characters, count] : other.unknown) unknown[characters] += count;
  return *this;
}

TokenRows::TokenRows(const Tokenizer& tokenizer, std::int64_t count,
                     const std::function<std::string(std::int64_t)>& text, std::int64_t max_length) {
  const auto encode_range = [&](std::int64_t begin, std::int64_t end) {
    TokenRows part;
    for (std::int64_t i = begin; i < end; ++i) {
      const std::string whole = text(i);
      auto [ids, unknown] = tokenizer.encode(whole);
      if (std::ssize(ids) > max_length) {
        ids.erase(ids.begin() + max_length - 1, ids.end() - 1);
        ++part.losses_.truncated;
      }
      part.losses_.with_unknown += unknown.empty() ? 0 : 1;
      std::size_t lost = 0;
      for (const std::string& characters : unknown) {
        ++part.losses_.unknown[characters];
        lost += characters.size();
      }
      part.losses_.mostly_unknown += 2 * lost > whole.size() ? 1 : 0;
      part.ids_.insert(part.ids_.end(), ids.begin(), ids.end());
      part.starts_.push_back(std::ssize(part.ids_));
    }
    return part;
  };
  const std::int64_t threads = std::clamp<std::int64_t>(count / 1000, 1, num_threads());
  std::vector<std::future<TokenRows>> parts(threads);
  for (std::int64_t t = 0; t < threads; ++t) {
    parts[t] = std::async(std::launch::async, encode_range, count * t / threads, count * (t + 1) / threads);
  }
  for (std::future<TokenRows>& future : parts) {
    const TokenRows part = future.get();
    for (std::int64_t row = 1; row <= part.size(); ++row) starts_.push_back(std::ssize(ids_) + part.starts_[row]);
    ids_.insert(ids_.end(), part.ids_.begin(), part.ids_.end());
    losses_ += part.losses_;
  }
}

Tensor TokenRows::batch(std::span<const std::int64_t> rows, std::int64_t padding, bool rounded) const {
  std::int64_t width = 0;
  for (const std::int64_t row : rows) width = std::max(width, length(row));
  const auto step = std::max<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(width)) / 2, 8);
  if (rounded) width = (width + step - 1) / step * step;
  std::vector<std::int64_t> ids(rows.size() * width, padding);
  for (std::int64_t i = 0; i < std::ssize(rows); ++i) {
    std::copy_n(ids_.begin() + starts_[rows[i]], length(rows[i]), ids.begin() + i * width);
  }
  return tensor(ids, {std::ssize(rows), width});
}

}  // namespace halfstep::data
