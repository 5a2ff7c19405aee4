// The optimizers' arithmetic, and the verdict that guards it. Both stay on the device.
#pragma once

#include <cmath>
#include <cstdint>
#include <variant>

#include "halfstep/core/element.h"
#include "halfstep/kernels/shared/rows.h"
#include "halfstep/kernels/shared/scaling.h"

namespace halfstep::kernels {

/// An optimizer's record of its latest step: the contents of an FP64 tensor.
struct StepState {
  double steps = 0;  ///< Applied so far.
  double skips_in_a_row = 0;
  double applied = 0;
  double grad_norm = 0;
  double clip_factor = 1;
  double lr = 0;

  // Of its backward passes.
  double trouble = 0;
  double scale = 1;
  /// It was skipped for something that a lower scale will not cure.
  double unexplained = 0;

  // Only for the host to read, so that one copy tells it everything.
  double loss = NAN;
  double next_scale = 1;
  double probe_scale = 0;
  double hessian_trace = 0;
};

/// Decides whether a step is applied, and how much its gradients are clipped.
struct JudgeStep {
  StepState* step;
  const ScalerState* scaler;
  const double* squared_norm;
  const double* other_squares;  ///< May be null. The sum of squares of whatever else the update reads.
  double largest_square;        ///< That the optimizer's state can hold.
  double max_grad_norm;         ///< 0 for none.
  double lr;
  const double* late_lr;  ///< In a graph, it takes the place of `lr`.
  double min_scale;

  HALFSTEP_SHARED void operator()() const {
    step->grad_norm = std::sqrt(*squared_norm);
    step->clip_factor = max_grad_norm > 0 && step->grad_norm > max_grad_norm ? max_grad_norm / step->grad_norm : 1;
    const double clipped = step->grad_norm * step->clip_factor;  // A NaN fails the comparisons too.
    const bool others_fit = other_squares == nullptr || *other_squares <= largest_square;
    step->applied = clipped * clipped <= largest_square && others_fit ? 1 : 0;
    step->trouble = scaler->step_trouble;
    step->scale = scaler->last_scale;
    step->lr = late_lr != nullptr ? *late_lr : lr;
    const bool is_at_floor = !std::isfinite(step->grad_norm) && (step->scale <= 1 || step->scale <= min_scale);
    step->unexplained = step->applied == 0 && (step->trouble == trouble::forward || is_at_floor) ? 1 : 0;
  }
};

struct CountStep {
  StepState* step;
  // Each of these may be null.
  Rows loss;
  const ScalerState* scaler;
  const ScalerState* probe_scaler;

  HALFSTEP_SHARED void operator()() const {
    step->steps += step->applied;
    step->skips_in_a_row = step->applied != 0 ? 0 : step->skips_in_a_row + 1;
    step->loss = loss.data != nullptr ? detail::load<double>(loss.data, loss.dtype, 0) : NAN;
    step->next_scale = scaler != nullptr ? scaler->scale : 1;
    step->probe_scale = probe_scaler != nullptr ? probe_scaler->scale : 0;
  }
};

/// One parameter in a fused update. Its tensors have `dtype`, which is FP32 or FP64, and lie in the weight's order.
struct Parameter {
  void* weight = nullptr;
  DType dtype = DType::float32;
  std::int64_t size = 0;
  const void* gradient = nullptr;
  void* first = nullptr;   ///< Momentum, or the mean gradient.
  void* second = nullptr;  ///< The mean square, of the gradient or of each block's curvature.
  /// Updates so far, then those that had a curvature. They are counted after the update.
  std::int64_t* counts = nullptr;
  double lr_factor = 1;
  double weight_decay = 0;

  // AdaHessian's. A block is `block_length` elements that lie `block_stride` apart, and the last may be short.
  const void* curvature = nullptr;
  std::int64_t block_length = 1;
  std::int64_t block_stride = 1;

  /// Units of work: blocks, which for the other optimizers are single elements.
  HALFSTEP_SHARED std::int64_t items() const { return (size + block_length - 1) / block_length; }

  /// Calls `visitor` with a value of its type.
  template <class Visitor>
  HALFSTEP_SHARED void visit_dtype(const Visitor& visitor) const {
    if (dtype == DType::float64) return visitor(double());
    visitor(float());
  }

  HALFSTEP_SHARED void count_update() const {
    counts[0] += 1;
    counts[1] += curvature != nullptr ? 1 : 0;
  }
};

// Each rule's `bind<T>` does what is common to a parameter's items, and returns the update of one.

struct Sgd {
  double momentum;
  double dampening;
  bool nesterov;

  template <class T>
  HALFSTEP_SHARED auto bind(const Parameter& p, const StepState& step) const {
    const bool is_first = p.counts[0] == 0;
    return [w = static_cast<T*>(p.weight), gradient = static_cast<const T*>(p.gradient),
            velocity = static_cast<T*>(p.first), clip = T(step.clip_factor), lr = T(step.lr * p.lr_factor),
            decay = T(p.weight_decay), mu = T(momentum), gain = T(is_first ? 1 : 1 - dampening),
            ahead = nesterov](std::int64_t i) {
      const T weight = w[i];
      T g = clip * gradient[i] + decay * weight;
      if (velocity != nullptr) {
        const T v = mu * velocity[i] + gain * g;
        velocity[i] = v;
        g = ahead ? g + mu * v : v;
      }
      w[i] = weight - lr * g;
    };
  }
};

/// What a moving average that started at zero must be multiplied by after `count` updates.
HALFSTEP_SHARED double debias(double beta, std::int64_t count) {
  return 1 / (1 - std::pow(beta, static_cast<double>(count)));
}

struct AdamW {
  double beta1;
  double beta2;
  double eps;

  template <class T>
  HALFSTEP_SHARED auto bind(const Parameter& p, const StepState& step) const {
    const std::int64_t t = p.counts[0] + 1;
    return
        [w = static_cast<T*>(p.weight), gradient = static_cast<const T*>(p.gradient), m = static_cast<T*>(p.first),
         v = static_cast<T*>(p.second), clip = T(step.clip_factor), rate = T(step.lr * p.lr_factor * debias(beta1, t)),
         root_debias = T(std::sqrt(debias(beta2, t))), keep = T(1 - step.lr * p.lr_factor * p.weight_decay),
         new1 = T(1 - beta1), old2 = T(beta2), new2 = T(1 - beta2), floor = T(eps)](std::int64_t i) {
          const T g = clip * gradient[i];
          const T mean = m[i] + new1 * (g - m[i]);
          const T square = old2 * v[i] + new2 * g * g;
          m[i] = mean;
          v[i] = square;
          const T change = rate * mean / (std::sqrt(square) * root_debias + floor);
          w[i] = keep * w[i] - change;
        };
  }
};

struct AdaHessian {
  double beta1;
  double beta2;
  double eps;
  double hessian_power;
  double max_update;

  /// The usual case. If `bind` is told so, what it returns has no loop or branch, and the CPU can use vectors.
  bool is_plain(const Parameter& p) const {
    return p.block_length == 1 && p.curvature != nullptr && hessian_power == 1;
  }

  template <class T, bool IsPlain = false>
  HALFSTEP_SHARED auto bind(const Parameter& p, const StepState& step) const {
    const std::int64_t probed = p.counts[1] + (p.curvature != nullptr ? 1 : 0);
    // A parameter that has yet to meet a probe has no step size, and waits for one.
    const double lr = probed > 0 ? step.lr * p.lr_factor : 0;
    return [w = static_cast<T*>(p.weight), gradient = static_cast<const T*>(p.gradient), m = static_cast<T*>(p.first),
            v = static_cast<T*>(p.second), h = static_cast<const T*>(p.curvature), size = p.size,
            length = p.block_length, stride = p.block_stride, clip = T(step.clip_factor),
            rate = T(lr * debias(beta1, p.counts[0] + 1)), longest = T(lr * max_update),
            least_per_gradient = T(step.clip_factor / max_update), debias2 = T(probed > 0 ? debias(beta2, probed) : 1),
            keep = T(1 - lr * p.weight_decay), new1 = T(1 - beta1), old2 = T(beta2), new2 = T(1 - beta2),
            floor = T(eps), power = T(hessian_power)](std::int64_t block) {
      const std::int64_t begin =
          IsPlain ? block : (stride == 1 ? block * length : block / stride * stride * length + block % stride);
      const std::int64_t count = IsPlain ? 1 : (begin + length * stride <= size || stride > 1 ? length : size - begin);
      if (IsPlain || h != nullptr) {
        T sum = 0;
        T least = 0;
        for (std::int64_t k = 0, i = begin; k < count; ++k, i += stride) {
          sum += std::fabs(h[i]);
          least += least_per_gradient * std::fabs(gradient[i]) - floor;
        }
        const T curvature = (sum > least ? sum : least) / T(count);
        v[block] = old2 * v[block] + new2 * curvature * curvature;
      }
      const T root = std::sqrt(v[block] * debias2);
      const T size_of_step = rate / ((IsPlain || power == 1 ? root : std::pow(root, power)) + floor);
      for (std::int64_t k = 0, i = begin; k < count; ++k, i += stride) {
        m[i] += new1 * (clip * gradient[i] - m[i]);
        const T change = size_of_step * m[i];
        w[i] = keep * w[i] - (change > longest ? longest : (change < -longest ? -longest : change));
      }
    };
  }
};

using UpdateRule = std::variant<Sgd, AdamW, AdaHessian>;

}  // namespace halfstep::kernels
