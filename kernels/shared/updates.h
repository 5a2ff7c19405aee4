// The optimizers' arithmetic, and the verdict that guards it. Both stay on the device.
#pragma once

#include <cmath>
#include <cstdint>
#include <variant>

#include "halfstep/core/element.h"
#include "halfstep/kernels/shared/scaling.h"

namespace halfstep::kernels {

/// An optimizer's record of its latest step: the contents of an FP64 tensor.
struct StepState {
  double steps = 0;  ///< Applied so far.
  double skips_in_a_row = 0;
  double applied = 0;
  double grad_norm = 0;
  double clip_factor = 1;

  // For the message when too many are skipped.
  double trouble = 0;
  double scale = 1;
};

/// Decides whether a step is applied, and how much its gradients are clipped.
struct JudgeStep {
  StepState* step;
  const ScalerState* scaler;
  const double* squared_norm;
  const double* other_check;  ///< May be null. It is 0 when whatever else the update reads is finite.
  double max_grad_norm;       ///< 0 for none.

  HALFSTEP_SHARED void operator()() const {
    step->grad_norm = std::sqrt(*squared_norm);
    step->applied = std::isfinite(step->grad_norm) && (other_check == nullptr || *other_check == 0) ? 1 : 0;
    step->clip_factor = max_grad_norm > 0 && step->grad_norm > max_grad_norm ? max_grad_norm / step->grad_norm : 1;
    step->trouble = scaler->step_trouble;
    step->scale = scaler->last_scale;
  }
};

struct CountStep {
  StepState* step;

  HALFSTEP_SHARED void operator()() const {
    step->steps += step->applied;
    step->skips_in_a_row = step->applied != 0 ? 0 : step->skips_in_a_row + 1;
  }
};

/// One parameter in a fused update. The weight has `dtype`; the rest have its widened type and lie in its order.
struct Parameter {
  void* weight = nullptr;
  DType dtype = DType::float32;
  std::int64_t size = 0;
  const void* gradient = nullptr;
  void* first = nullptr;   ///< Momentum, or the mean gradient.
  void* second = nullptr;  ///< The mean square, of the gradient or of each block's curvature.
  /// Updates so far, then those that had a curvature. They are counted after the update.
  std::int64_t* counts = nullptr;
  double lr = 0;
  double weight_decay = 0;

  // AdaHessian's. A block is `block_length` elements that lie `block_stride` apart, and the last may be short.
  const void* curvature = nullptr;
  std::int64_t block_length = 1;
  std::int64_t block_stride = 1;

  /// Units of work: blocks, which for the other optimizers are single elements.
  HALFSTEP_SHARED std::int64_t items() const { return (size + block_length - 1) / block_length; }

  HALFSTEP_SHARED void count_update() const {
    counts[0] += 1;
    counts[1] += curvature != nullptr ? 1 : 0;
  }
};

// Each rule's `bind<W>` does what is common to a parameter's items, and returns the update of one. W stores the weight.

struct Sgd {
  double momentum;
  double dampening;
  bool nesterov;

  template <class W, class T = detail::Wide<W>>
  HALFSTEP_SHARED auto bind(const Parameter& p, double clip_factor) const {
    const bool is_first = p.counts[0] == 0;
    return [w = static_cast<W*>(p.weight), gradient = static_cast<const T*>(p.gradient),
            velocity = static_cast<T*>(p.first), clip = T(clip_factor), lr = T(p.lr), decay = T(p.weight_decay),
            mu = T(momentum), gain = T(is_first ? 1 : 1 - dampening), ahead = nesterov](std::int64_t i) {
      const T weight = detail::convert<T>(w[i]);
      T g = clip * gradient[i] + decay * weight;
      if (velocity != nullptr) {
        const T v = mu * velocity[i] + gain * g;
        velocity[i] = v;
        g = ahead ? g + mu * v : v;
      }
      w[i] = detail::convert<W>(weight - lr * g);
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

  template <class W, class T = detail::Wide<W>>
  HALFSTEP_SHARED auto bind(const Parameter& p, double clip_factor) const {
    const std::int64_t t = p.counts[0] + 1;
    return [w = static_cast<W*>(p.weight), gradient = static_cast<const T*>(p.gradient), m = static_cast<T*>(p.first),
            v = static_cast<T*>(p.second), clip = T(clip_factor), rate = T(p.lr * debias(beta1, t)),
            root_debias = T(std::sqrt(debias(beta2, t))), keep = T(1 - p.lr * p.weight_decay), new1 = T(1 - beta1),
            old2 = T(beta2), new2 = T(1 - beta2), floor = T(eps)](std::int64_t i) {
      const T g = clip * gradient[i];
      const T mean = m[i] + new1 * (g - m[i]);
      const T square = old2 * v[i] + new2 * g * g;
      m[i] = mean;
      v[i] = square;
      const T change = rate * mean / (std::sqrt(square) * root_debias + floor);
      w[i] = detail::convert<W>(keep * detail::convert<T>(w[i]) - change);
    };
  }
};

struct AdaHessian {
  double beta1;
  double beta2;
  double eps;
  double hessian_power;

  template <class W, class T = detail::Wide<W>>
  HALFSTEP_SHARED auto bind(const Parameter& p, double clip_factor) const {
    const std::int64_t probed = p.counts[1] + (p.curvature != nullptr ? 1 : 0);
    // A parameter that has yet to meet a probe has no step size, and waits for one.
    const double lr = probed > 0 ? p.lr : 0;
    return
        [w = static_cast<W*>(p.weight), gradient = static_cast<const T*>(p.gradient), m = static_cast<T*>(p.first),
         v = static_cast<T*>(p.second), h = static_cast<const T*>(p.curvature), size = p.size, length = p.block_length,
         stride = p.block_stride, clip = T(clip_factor), rate = T(lr * debias(beta1, p.counts[0] + 1)),
         debias2 = T(probed > 0 ? debias(beta2, probed) : 1), keep = T(1 - lr * p.weight_decay), new1 = T(1 - beta1),
         old2 = T(beta2), new2 = T(1 - beta2), floor = T(eps), power = T(hessian_power)](std::int64_t block) {
          const std::int64_t begin = stride == 1 ? block * length : block / stride * stride * length + block % stride;
          const std::int64_t end = begin + length * stride < size ? begin + length * stride : size;
          if (h != nullptr) {
            T sum = 0;
            T count = 0;
            for (std::int64_t i = begin; i < end; i += stride, ++count) sum += std::fabs(h[i]);
            v[block] = old2 * v[block] + new2 * (sum / count) * (sum / count);
          }
          const T root = std::sqrt(v[block] * debias2);
          const T step = rate / ((power == 1 ? root : std::pow(root, power)) + floor);
          for (std::int64_t i = begin; i < end; i += stride) {
            m[i] += new1 * (clip * gradient[i] - m[i]);
            w[i] = detail::convert<W>(keep * detail::convert<T>(w[i]) - step * m[i]);
          }
        };
  }
};

using UpdateRule = std::variant<Sgd, AdamW, AdaHessian>;

}  // namespace halfstep::kernels
