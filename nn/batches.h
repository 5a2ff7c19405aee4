#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "halfstep/core/tensor.h"

namespace halfstep::nn {

struct BatchOptions {
  std::int64_t size = 32;
  /// Where each batch is sent. By default it stays with the data.
  std::optional<Device> device = {};
  /// The order comes from the thread's generator.
  bool shuffle = true;
  bool drop_last = false;
};

/// One pass over examples that lie along the first dimension: `for (const auto& [x, y] : batches(images, labels))`.
class Batches {
 public:
  class Iterator {
   public:
    Iterator(const Batches& batches, std::int64_t index) : batches_(&batches), index_(index) {}

    std::pair<Tensor, Tensor> operator*() const { return (*batches_)[index_]; }
    Iterator& operator++() { return *this = {*batches_, index_ + 1}; }
    bool operator==(const Iterator&) const = default;

   private:
    const Batches* batches_;
    std::int64_t index_;
  };

  Batches(Tensor inputs, Tensor targets, const BatchOptions& options);

  std::int64_t size() const;
  std::pair<Tensor, Tensor> operator[](std::int64_t index) const;
  Iterator begin() const { return {*this, 0}; }
  Iterator end() const { return {*this, size()}; }

 private:
  Tensor inputs_;
  Tensor targets_;
  BatchOptions options_;
  Tensor order_;
};

inline Batches batches(const Tensor& inputs, const Tensor& targets, const BatchOptions& options = {}) {
  return {inputs, targets, options};
}

}  // namespace halfstep::nn
