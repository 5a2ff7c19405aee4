// The one path that every op takes:
//
//   const Call call(Op::matmul, {a, b});    // checks the tensors, asks the cast hook, inserts recorded casts
//   ... check shapes; run the kernel on call[0] and call[1] ...
//   return call.record(y, keep::x0 | keep::x1, derivative);
//
// The hook is off while a Call lives, so an op may be built from others without their being cast again.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "halfstep/autograd/context.h"
#include "halfstep/autograd/dispatch/observer.h"
#include "halfstep/autograd/dispatch/raw.h"
#include "halfstep/autograd/tape.h"
#include "halfstep/core/check.h"

namespace halfstep::detail {

class Call {
 public:
  struct Options {
    /// The inputs from this one on may be undefined.
    std::size_t optional_from = SIZE_MAX;
    /// The kernel reads any dtype, so no input needs a copy.
    bool kernel_widens = false;
  };

  Call(Op op, std::vector<Tensor> inputs, Options options);
  Call(Op op, std::vector<Tensor> inputs) : Call(op, std::move(inputs), Options()) {}

  const Tensor& operator[](std::size_t index) const { return inputs_[index]; }
  const std::vector<Tensor>& inputs() const { return inputs_; }
  const char* name() const { return name_of(op_); }

  /// What the op runs in: the hook's choice, or else the widest input's dtype.
  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  kernels::Backend& backend() const { return kernels::backend(device_); }

  void require_floating() const;
  /// For kernels that take a single floating dtype.
  void require_one_dtype() const;

  /// Returns `output`, on the tape if an input is.
  template <class Rule>
  Tensor record(Tensor output, unsigned kept, Rule&& derivative, std::initializer_list<Tensor> constants = {}) const {
    finish({&output, 1}, kept, std::forward<Rule>(derivative), constants);
    return output;
  }

  template <class Rule>
  Gradients record(Gradients outputs, unsigned kept, Rule&& derivative,
                   std::initializer_list<Tensor> constants = {}) const {
    finish(outputs, kept, std::forward<Rule>(derivative), constants);
    return outputs;
  }

  /// Returns an output that is not on the tape.
  Tensor unrecorded(Tensor output) const {
    if (inside_.observer != nullptr) inside_.observer->computed(inputs_, {&output, 1});
    return output;
  }

  /// `kept` if the gradient for `input` may be asked for, which is when what it needs is worth saving.
  unsigned keep_for(std::size_t input, unsigned kept) const {
    return inputs_[input].defined() && inputs_[input].requires_grad() ? kept : keep::nothing;
  }

 private:
  /// The time within the op.
  struct Inside {
    explicit Inside(Op op) {
      if (observer != nullptr) observer->enter(op, hook.get());
    }
    Inside(const Inside&) = delete;
    Inside& operator=(const Inside&) = delete;
    ~Inside() {
      context().cast_hook = std::move(hook);
      if (observer != nullptr) observer->leave();
    }

    std::shared_ptr<const CastHook> hook = std::move(context().cast_hook);
    Observer* observer = detail::observer();
  };

  template <class Rule>
  void finish(std::span<const Tensor> outputs, unsigned kept, Rule&& derivative,
              std::initializer_list<Tensor> constants) const {
    if (is_recorded(inputs_)) {
      detail::record(op_, inputs_, outputs, kept, std::forward<Rule>(derivative),
                     {constants.begin(), constants.size()});
    }
    if (inside_.observer != nullptr) inside_.observer->computed(inputs_, outputs);
  }

  void insert_casts(bool kernel_widens);

  Inside inside_;
  Op op_;
  std::vector<Tensor> inputs_;
  DType dtype_ = boolean;
  Device device_;
};

/// The cast that a Call inserts.
Tensor autocast_copy(const Tensor& input, DType dtype);

/// The derivative of an op that only changes where or how values are stored.
Gradients pass_through(const Backward& backward);

}  // namespace halfstep::detail
