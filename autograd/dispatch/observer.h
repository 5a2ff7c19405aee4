// Lets amp watch a thread's ops and backward passes, to trace them or to find an overflow. With no observer, which is
// the rule, an op pays for a few tests of a null pointer.
#pragma once

#include <span>
#include <utility>

#include "halfstep/autograd/context.h"
#include "halfstep/autograd/tape.h"

namespace halfstep::detail {

/// An observer may read tensors, but must call no op.
class Observer {
 public:
  /// It watches this thread for as long as it lives.
  Observer() : outer_(std::exchange(thread_state().observer, this)) {}
  Observer(const Observer&) = delete;
  Observer& operator=(const Observer&) = delete;
  virtual ~Observer() { thread_state().observer = outer_; }

  /// These bracket each op. Those that it is built from, and its casts, come between.
  virtual void enter(Op op, const CastHook* hook) = 0;
  virtual void leave() noexcept = 0;
  /// The op's tensors, after its casts.
  virtual void reads(std::span<const Tensor> /*inputs*/) {}
  /// A number that a kernel is given in place of a tensor.
  virtual void reads_number(double /*value*/) {}
  /// A kernel, a cast or a view has given `outputs`, which are on the tape by now if they will be.
  virtual void computed(std::span<const Tensor> inputs, std::span<const Tensor> outputs) = 0;
  /// The tape holds on to this until backward.
  virtual void kept(const Tensor& /*tensor*/) {}

  /// What follows works on the gradient of `node`'s outputs: it adds to it or, once that is complete, differentiates
  /// the node. `cotangents` is empty in the first case.
  virtual void visit(const Node& node, std::span<const Tensor> cotangents) = 0;
  /// Whether layers that could share one op should each run their own.
  virtual bool wants_layers_apart() const { return false; }

 private:
  Observer* outer_;
};

inline Observer* observer() { return thread_state().observer; }

}  // namespace halfstep::detail
