// Images stay channels-last. Weights go to and from whichever blocked layout oneDNN's kernel wants.
#include <algorithm>
#include <vector>

#include "halfstep/kernels/cpu/onednn/onednn.h"
#include "halfstep/kernels/cpu/onednn/plan.h"
#include "halfstep/kernels/cpu/simd/strided_run.h"

namespace halfstep::kernels::cpu::onednn {
namespace {

using Result = Convolution::Result;
using Tag = dnnl::memory::format_tag;

struct ConvolutionPlan {
  Plan convolution;
  Layout x;
  Layout y;
  Layout plain_w;
  Layout blocked_w;
  Plan reorder;  ///< From plain to blocked or, for a weight gradient, back.
};

Layout weight_layout(const Convolution& p, DType dtype, bool plain) {
  dnnl::memory::dims sizes = {p.filters / p.groups, p.channels / p.groups, p.height.kernel, p.width.kernel};
  if (p.groups > 1) sizes.insert(sizes.begin(), p.groups);
  return {sizes, data_type(dtype), plain ? (p.groups > 1 ? Tag::gohwi : Tag::ohwi) : Tag::any};
}

/// oneDNN cannot add to what x holds. Then x comes out elsewhere in FP32, and we add and round.
bool adds_to_x(const Convolution& p) { return p.result == Result::x && p.accumulate; }

/// A weight gradient always comes out in FP32. With `alone` the convolution is for one thread, but not the reorder.
std::optional<ConvolutionPlan> make_plan(const Convolution& p, bool alone) {
  std::optional<OneThread> one_thread(alone);
  const DType w_dtype = p.result == Result::w ? float32 : p.dtype;
  Layout x({p.batch, p.channels, p.height.input, p.width.input}, data_type(p.dtype), Tag::nhwc);
  const Layout y({p.batch, p.filters, p.height.output(), p.width.output()}, data_type(p.dtype), Tag::nhwc);
  const Layout w = weight_layout(p, w_dtype, false);
  const dnnl::memory::dims strides = {p.height.stride, p.width.stride};
  const dnnl::memory::dims gaps = {p.height.dilation - 1, p.width.dilation - 1};
  const dnnl::memory::dims padding = {p.height.padding, p.width.padding};
  constexpr auto direct = dnnl::algorithm::convolution_direct;
  constexpr bool allow_empty = true;

  const dnnl::convolution_forward::primitive_desc forward(engine(), dnnl::prop_kind::forward_training, direct, x,
                                                          weight_layout(p, p.dtype, false), y, strides, gaps, padding,
                                                          padding, attributes(p.accumulate), allow_empty);
  if (!forward) return std::nullopt;
  dnnl::primitive_desc_base description = forward;
  if (p.result == Result::x) {
    if (adds_to_x(p)) x = Layout(x.get_dims(), data_type(float32), Tag::nhwc);
    description = dnnl::convolution_backward_data::primitive_desc(engine(), direct, x, w, y, strides, gaps, padding,
                                                                  padding, forward, attributes(false), allow_empty);
  } else if (p.result == Result::w) {
    description = dnnl::convolution_backward_weights::primitive_desc(engine(), direct, x, w, y, strides, gaps, padding,
                                                                     padding, forward, attributes(false), allow_empty);
  }
  const std::optional<Plan> convolution = plan_if_fit(description, p.dtype);
  if (!convolution) return std::nullopt;
  one_thread.reset();

  const Layout plain = weight_layout(p, w_dtype, true);
  const Layout blocked = p.result == Result::w ? description.diff_weights_desc(0) : description.weights_desc(0);
  const auto [from, to] = p.result == Result::w ? std::pair(blocked, plain) : std::pair(plain, blocked);
  const Plan reorder(dnnl::reorder::primitive_desc(engine(), from, engine(), to, attributes(false)));
  return ConvolutionPlan{*convolution, x, y, plain, blocked, reorder};
}

std::optional<ConvolutionPlan> plan_for(const Convolution& problem, bool alone) {
  return plans().get(std::pair(problem, alone), convolution_plan_bytes, [&] { return make_plan(problem, alone); });
}

struct BlockedWeight {
  explicit BlockedWeight(const Layout& layout) : layout(layout), bytes(static_cast<std::int64_t>(layout.get_size())) {}

  dnnl::memory memory() const { return wrap(layout, bytes.data()); }
  float* floats() const { return reinterpret_cast<float*>(bytes.data()); }

  Layout layout;
  Workspace<std::byte> bytes;
};

/// One convolution, computed in `compute` on slices of the batch.
class Convolver {
 public:
  Convolver(const Convolution& problem, DType compute, void* w, std::shared_ptr<BlockedWeight> weight)
      : problem_(problem), widens_(compute != problem.dtype), w_(w), weight_(std::move(weight)) {}

  const std::shared_ptr<BlockedWeight>& weight() const { return weight_; }

  void run_slice(const ConvolutionPlan& plan, std::int64_t first, std::int64_t images, void* x, void* y) {
    const std::int64_t x_size = images * problem_.x_per_image();
    const std::int64_t y_size = images * problem_.y_per_image();
    const StridedRun stored_x = StridedRun(x, problem_.dtype).from(first * problem_.x_per_image());
    const StridedRun stored_y = StridedRun(y, problem_.dtype).from(first * problem_.y_per_image());
    const bool stages_x = widens_ || adds_to_x(problem_);
    const Workspace<float> wide_x(stages_x ? x_size : 0);
    const Workspace<float> wide_y(widens_ ? y_size : 0);
    if (widens_ && problem_.result != Result::x) widen_array(wide_x.data(), stored_x, x_size);
    if (widens_ && (problem_.result != Result::y || problem_.accumulate)) widen_array(wide_y.data(), stored_y, y_size);
    const dnnl::memory xs = wrap(plan.x, stages_x ? wide_x.data() : stored_x.data());
    const dnnl::memory ys = wrap(plan.y, widens_ ? wide_y.data() : stored_y.data());

    if (problem_.result == Result::y) {
      plan.convolution.run({{DNNL_ARG_SRC, xs}, {DNNL_ARG_WEIGHTS, blocked_weight(plan)}, {DNNL_ARG_DST, ys}});
      if (widens_) round_array(stored_y, wide_y.data(), y_size);
    } else if (problem_.result == Result::x) {
      plan.convolution.run(
          {{DNNL_ARG_DIFF_DST, ys}, {DNNL_ARG_WEIGHTS, blocked_weight(plan)}, {DNNL_ARG_DIFF_SRC, xs}});
      if (adds_to_x(problem_)) add_array(wide_x.data(), stored_x, x_size);
      if (stages_x) round_array(stored_x, wide_x.data(), x_size);
    } else {
      const auto part = std::make_shared<BlockedWeight>(plan.blocked_w);
      plan.convolution.run({{DNNL_ARG_SRC, xs}, {DNNL_ARG_DIFF_DST, ys}, {DNNL_ARG_DIFF_WEIGHTS, part->memory()}});
      add_weight_gradient(part);
    }
  }

  void add_weight_gradient(const std::shared_ptr<BlockedWeight>& part) {
    if (!weight_) {
      weight_ = part;
      return;
    }
    add_array(weight_->floats(), StridedRun(part->floats(), float32),
              static_cast<std::int64_t>(part->layout.get_size() / sizeof(float)));
  }

  /// Writes the weight gradient that the slices have added up.
  void store_weight_gradient(const ConvolutionPlan& plan) const {
    const bool rounds = problem_.dtype != float32;
    const Workspace<float> wide(rounds ? problem_.w_size() : 0);
    plan.reorder.run(
        {{DNNL_ARG_FROM, weight_->memory()}, {DNNL_ARG_TO, wrap(plan.plain_w, rounds ? wide.data() : w_)}});
    if (rounds) round_array(StridedRun(w_, problem_.dtype), wide.data(), problem_.w_size());
  }

 private:
  dnnl::memory blocked_weight(const ConvolutionPlan& plan) {
    if (!weight_ || weight_->layout != plan.blocked_w) {
      weight_ = std::make_shared<BlockedWeight>(plan.blocked_w);
      const Workspace<float> wide(widens_ ? problem_.w_size() : 0);
      if (widens_) widen_array(wide.data(), StridedRun(w_, problem_.dtype), problem_.w_size());
      plan.reorder.run(
          {{DNNL_ARG_FROM, wrap(plan.plain_w, widens_ ? wide.data() : w_)}, {DNNL_ARG_TO, weight_->memory()}});
    }
    return weight_->memory();
  }

  const Convolution& problem_;
  bool widens_;
  void* w_;
  std::shared_ptr<BlockedWeight> weight_;  ///< The weight or, so far, its gradient.
};

/// Images to widen at once: few enough to stay in the cache, yet enough to outweigh reading the weight for each slice.
/// Each of the `shares` gets as many slices.
std::int64_t slice_size(const Convolution& problem, bool widens, std::int64_t shares) {
  const std::int64_t floats = std::max<std::int64_t>(1 << 20, problem.w_size()) * apply_thread_count();
  const std::int64_t all = problem.batch * (problem.x_per_image() + problem.y_per_image());
  return ceil_div(problem.batch, (widens ? ceil_div(all, floats) : 1) * shares);
}

/// Returns false if oneDNN has no fit kernel for `compute`.
bool convolve_in(DType compute, const Convolution& problem, void* x, void* w, void* y, std::shared_ptr<void>* packed) {
  // For a weight gradient, oneDNN's threads spin for each other at every image, and never sleep. On shared cores that
  // costs a time slice each time. So each of our threads takes a share of the images, and works alone.
  std::int64_t shares = splits_by_images(problem, apply_thread_count()) ? apply_thread_count() : 1;
  const auto plan_images = [&](std::int64_t images) {
    Convolution slice = problem;
    slice.dtype = compute;
    slice.batch = images;
    return plan_for(slice, shares > 1);
  };
  std::int64_t slice = slice_size(problem, compute != problem.dtype, shares);
  auto whole = plan_images(slice);
  auto last = plan_images((problem.batch - 1) % slice + 1);
  if (whole && last && whole->blocked_w != last->blocked_w) {  // Slices share one weight, so they must agree on it.
    shares = 1;
    slice = problem.batch;
    whole = last = plan_images(slice);
  }
  if (!whole || !last) return false;

  const auto weight = packed != nullptr ? std::static_pointer_cast<BlockedWeight>(*packed) : nullptr;
  std::vector convolvers(std::min(shares, ceil_div(problem.batch, slice)), Convolver(problem, compute, w, weight));
  share_out(std::ssize(convolvers), [&](std::int64_t share) {
    const OneThread one_thread(shares > 1);
    for (std::int64_t first = share * slice; first < problem.batch; first += shares * slice) {
      const std::int64_t images = std::min(slice, problem.batch - first);
      convolvers[share].run_slice(images == slice ? *whole : *last, first, images, x, y);
    }
  });
  for (std::size_t i = 1; i < convolvers.size(); ++i) convolvers[0].add_weight_gradient(convolvers[i].weight());
  if (problem.result == Result::w) convolvers[0].store_weight_gradient(*whole);
  if (packed != nullptr) *packed = convolvers[0].weight();
  return true;
}

}  // namespace

bool convolve(const Convolution& problem, void* x, void* w, void* y, std::shared_ptr<void>* packed) {
  if (problem.dtype == float64) return false;
  // 16-bit products take channels in pairs. With an odd count, oneDNN pairs the last with whatever follows it in memory
  // and a weight of zero, so a neighbour's infinity would come out as NaN.
  const std::int64_t summed = (problem.result == Result::x ? problem.filters : problem.channels) / problem.groups;
  const bool pairs_up = problem.result == Result::w || summed % 2 == 0;
  return (is_native(problem.dtype) && pairs_up && convolve_in(problem.dtype, problem, x, w, y, packed)) ||
         convolve_in(float32, problem, x, w, y, packed);
}

}  // namespace halfstep::kernels::cpu::onednn
