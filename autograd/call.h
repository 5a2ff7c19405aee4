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
#include "halfstep/autograd/raw.h"
#include "halfstep/autograd/tape.h"
#include "halfstep/core/check.h"

namespace halfstep::detail {

class Call {
 public:
  struct Options {
    /// The inputs from this one on may be undefined.
    std::size_t optional_from = SIZE_MAX;
    /// The kernel reads any dtype, so an input needs no wider copy.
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

  /// `kept` if the gradient for `input` may be asked for, which is when what it needs is worth saving.
  unsigned keep_for(std::size_t input, unsigned kept) const {
    return inputs_[input].defined() && inputs_[input].requires_grad() ? kept : keep::nothing;
  }

 private:
  struct HookOff {
    HookOff() = default;
    HookOff(const HookOff&) = delete;
    HookOff& operator=(const HookOff&) = delete;
    ~HookOff() { context().cast_hook = std::move(hook); }

    std::shared_ptr<const CastHook> hook = std::move(context().cast_hook);
  };

  template <class Rule>
  void finish(std::span<const Tensor> outputs, unsigned kept, Rule&& derivative,
              std::initializer_list<Tensor> constants) const {
    if (!is_recorded(inputs_)) return;
    detail::record(op_, inputs_, outputs, kept, std::forward<Rule>(derivative), {constants.begin(), constants.size()});
  }

  void insert_casts(bool kernel_widens);

  HookOff off_;
  Op op_;
  std::vector<Tensor> inputs_;
  DType dtype_ = boolean;
  Device device_;
};

/// The derivative of an op that only changes where or how values are stored.
Gradients pass_through(const Backward& backward);

}  // namespace halfstep::detail
