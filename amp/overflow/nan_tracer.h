// Finds where a NaN or an infinity came from.
//
// The first one in a pass need not be the cause: an attention mask is full of infinities that softmax turns into zeros.
// So each result that is not finite inherits the origin of its inputs, or is an origin itself, and a finite result has
// none. What counts is the origin of the loss or gradient that went wrong. Since the tape keeps tensors as they were,
// that also finds an infinity which the forward pass hid, and the backward pass met again.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "halfstep/autograd/dispatch/observer.h"

namespace halfstep::detail {

/// An op as a model calls it.
struct Site {
  std::string module;
  Op op;
};

struct Origin {
  /// From the least likely to be the cause to the most.
  enum class Kind : std::uint8_t {
    given_infinity,  ///< In a tensor that no op made.
    infinity,        ///< From finite inputs, in FP32 or wider.
    overflow,        ///< The same, in 16 bits.
    nan,             ///< From finite inputs.
    given_nan,
  };

  Kind kind;
  Site site;
  bool in_backward;
  /// Of the tensor.
  Shape shape;
};

class NanTracer final : public Observer {
 public:
  /// That of the latest tensor that `require_finite` refused or, failing that, of the latest that was not finite.
  const std::optional<Origin>& culprit() const { return latest_; }
  /// Throws `NotFinite` unless it is.
  void require_finite(const Tensor& tensor);
  /// For inference, where an argmax or a comparison may hide an overflow, and -inf may be a mask. It throws `NotFinite`
  /// if any op has overflowed, or if `result`, which may be undefined, holds NaN or +inf.
  void require_sound(const Tensor& result);

  void enter(Op op, const CastHook* hook) override;
  void leave() noexcept override { running_.pop_back(); }
  void computed(std::span<const Tensor> inputs, std::span<const Tensor> outputs) override;
  void visit(const Node& node, std::span<const Tensor> cotangents) override;

 private:
  bool in_backward() const { return visited_ && context().in_backward; }
  Origin here(Origin::Kind kind, const Tensor& tensor) const;
  std::optional<Origin> origin_of(const Tensor& tensor) const;
  void note_node(std::span<const Tensor> inputs, const Tensor& output);

  std::vector<Op> running_;
  Site called_{"", Op::leaf};
  std::optional<Site> visited_;
  std::unordered_map<std::uint64_t, Site> sites_;  ///< By the node's place on the tape.
  std::map<std::uint64_t, Origin> origins_;        ///< By the storage's serial number.
  std::optional<Origin> latest_;
  std::optional<Origin> first_overflow_;
};

/// Whether it is undefined, or holds neither NaN nor +inf.
bool is_sound(const Tensor& result);

/// Notices cheaply that an FP16 result was not finite, so that a NanTracer need only run when there is something to
/// find.
class OverflowWatch final : public Observer {
 public:
  /// It waits for the device.
  bool saw_any();

  void enter(Op op, const CastHook* /*hook*/) override { running_.push_back(op); }
  void leave() noexcept override { running_.pop_back(); }
  void computed(std::span<const Tensor> inputs, std::span<const Tensor> outputs) override;
  void visit(const Node& /*node*/, std::span<const Tensor> /*cotangents*/) override {}

 private:
  void check_waiting();

  std::vector<Op> running_;
  /// Small results wait, to be checked together.
  std::vector<Tensor> waiting_;
  std::int64_t waiting_elements_ = 0;
  std::vector<Tensor> checks_;
};

}  // namespace halfstep::detail
