// A graph holds the numbers and the addresses that its ops were given when it was captured. If a loss takes one from
// outside its batch, and that changes, a replay would not notice.
#pragma once

#include <algorithm>
#include <bit>
#include <set>
#include <vector>

#include "halfstep/autograd/dispatch/observer.h"

namespace halfstep::detail {

struct OutsideInputs {
  /// A first call may make tensors that later ones keep using, so these may have more.
  bool repeat(const OutsideInputs& earlier) const {
    return numbers == earlier.numbers && std::ranges::includes(storages, earlier.storages);
  }

  /// As bits, so that a NaN equals itself.
  std::vector<std::uint64_t> numbers;
  /// By their serial numbers.
  std::set<std::uint64_t> storages;
};

/// Collects what this thread's ops read that is neither `batch` nor the result of an op.
class OutsideWatch final : public Observer {
 public:
  explicit OutsideWatch(const std::vector<Tensor>& batch) { computed({}, batch); }

  const OutsideInputs& seen() const { return seen_; }

  void enter(Op /*op*/, const CastHook* /*hook*/) override {}
  void leave() noexcept override {}
  void visit(const Node& /*node*/, std::span<const Tensor> /*cotangents*/) override {}
  void reads_number(double value) override { seen_.numbers.push_back(std::bit_cast<std::uint64_t>(value)); }

  void computed(std::span<const Tensor> inputs, std::span<const Tensor> outputs) override {
    for (const Tensor& input : inputs) {
      const std::uint64_t serial = input.defined() ? input.impl().storage->serial() : start_;
      if (serial < start_ && !inside_.contains(serial)) seen_.storages.insert(serial);
    }
    for (const Tensor& output : outputs) inside_.insert(output.impl().storage->serial());
  }

 private:
  std::uint64_t start_ = Storage::next_serial();
  std::set<std::uint64_t> inside_;
  OutsideInputs seen_;
};

}  // namespace halfstep::detail
