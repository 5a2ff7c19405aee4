// The one interface between ops and hardware. Ops validate everything, allocate every result, and pass on no empty
// problem unless a method allows it. Work may still be running when a method returns.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "halfstep/core/driver.h"
#include "halfstep/kernels/shared/attention.h"
#include "halfstep/kernels/shared/batch_norm.h"
#include "halfstep/kernels/shared/conv_pool.h"
#include "halfstep/kernels/shared/conversion.h"
#include "halfstep/kernels/shared/elementwise/formulas.h"
#include "halfstep/kernels/shared/group_norm.h"
#include "halfstep/kernels/shared/indexing.h"
#include "halfstep/kernels/shared/random.h"
#include "halfstep/kernels/shared/reducers.h"
#include "halfstep/kernels/shared/resample.h"
#include "halfstep/kernels/shared/rows/cross_entropy.h"
#include "halfstep/kernels/shared/rows/layer_norm.h"
#include "halfstep/kernels/shared/rows/softmax.h"
#include "halfstep/kernels/shared/scaling.h"
#include "halfstep/kernels/shared/topk_sampling.h"
#include "halfstep/kernels/shared/updates.h"
#include "halfstep/kernels/view.h"

namespace halfstep::kernels {

/// Work that is the same code on every device: `items()` independent calls.
using PerItemKernel = std::variant<RandomFill, Sequence, Gather, ScatterAdd, MarkLast, Dropout, TopK, Sample,
                                   RunningSum, GroupNorm, FindTaps, Resample, BlockSquares>;

/// Likewise, for each row of a matrix. shared/rows/row_wise.h says how these are written.
using RowWiseKernel = std::variant<LayerNorm, Softmax, CrossEntropy>;

/// A few scalar decisions, made on one thread of the device.
using Decision = std::variant<BeginPass, LiftPass, ChooseOpScale, EndPass, EndStep, JudgeStep, CountStep>;

/// Gives the doubles that `Backend::read_later` was asked for, waiting only for the work that came before that call.
using Reading = std::function<std::vector<double>()>;

/// Launches again the work that was captured.
using Graph = std::function<void()>;

class Backend : public detail::Driver {
 public:
  /// The hardware, then a line for each library.
  virtual std::vector<std::string> describe() const = 0;
  virtual bool is_native(DType dtype) const = 0;
  /// A GPU's `cudaStream_t`.
  virtual void* native_stream() const { return nullptr; }
  virtual Reading read_later(const double* data, std::size_t count) = 0;

  virtual void copy_within(void* to, const void* from, std::size_t bytes) = 0;
  /// Like `copy_from_host`, but it runs beside the work that has been launched, none of which may use `data`.
  virtual void copy_ahead(void* data, const void* host, std::size_t bytes) = 0;

  /// Between these, work is recorded and not run, and whatever involves the host throws. Only a GPU can.
  virtual void begin_capture() = 0;
  virtual Graph end_capture() = 0;

  /// Where kernels report bad labels and indices.
  virtual Fault* fault() = 0;

  /// out = formula(inputs), element by element, computed in `compute` or its widened type. Inputs have out's shape,
  /// with any strides and dtypes, and one of them may be `out`.
  virtual void map(const formula::Any& formula, DType compute, const View& out, std::span<const View> inputs) = 0;

  /// Reduces the dimensions where `out` has size 1, which may be empty, then divides by `divisor` and rounds once.
  virtual void reduce(Reducer reducer, const View& out, const View& x, double divisor) = 0;

  virtual void run(const PerItemKernel& job) = 0;
  virtual void for_each_row(const RowWiseKernel& kernel) = 0;
  /// What `shape.rows_per_sum` must be.
  virtual std::int64_t rows_per_sum(const RowShape& /*shape*/) const { return 32; }
  virtual void decide(const Decision& decision) = 0;

  /// out (B, M, N) = a (B, M, K) b (B, K, N), plus what `out` holds if `accumulate`. `out` is row-major, and each
  /// matrix of `a` and `b` is dense, by rows or by columns. Only on the CPU may there be gaps between the matrices.
  virtual void matmul(const View& out, const View& a, const View& b, bool accumulate) = 0;

  /// `packed`, unless null, is where the back end may keep its own form of `w` for later calls with the same values.
  virtual void convolve(const Convolution& problem, void* x, void* w, void* y, std::shared_ptr<void>* packed) = 0;

  virtual void pool(const Pooling& job) = 0;
  virtual void batch_norm(const BatchNorm& job) = 0;
  /// Whether this job of order 0 would write `gate_bits`.
  virtual bool packs_gate(const BatchNorm& /*job*/) const { return false; }
  virtual void track(const RunningStatistics& job) = 0;
  virtual void attend(const Attention& job) = 0;
  /// Whether that gives the second derivative, for heads of this depth.
  virtual bool attends_twice(DType /*dtype*/, std::int64_t /*depth*/) const { return true; }

  // These take many floating tensors at once, empty ones too. Their pointers are to device memory.

  /// *out = the sum of (factor x)^2. With a factor of 0 that is 0 if all is finite, and otherwise NaN.
  virtual void sum_squares(std::span<const Flat> tensors, double factor, double* out) = 0;
  /// out = *factor in, and *overflowed = 1 if one of those is not finite before it is rounded. Both may be null.
  virtual void convert(std::span<const Conversion> tensors, const double* factor, double* overflowed) = 0;
  /// It writes only the weights' copies unless `step` was judged fit to apply.
  virtual void update(const UpdateRule& rule, std::span<const Parameter> parameters, const StepState* step) = 0;
};

Backend& backend(Device device);

bool has_gpu_driver();
/// Why there is no GPU to use, or nothing if there is one.
std::string why_no_gpu();

}  // namespace halfstep::kernels
