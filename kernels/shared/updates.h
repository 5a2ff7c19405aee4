// The fused updates. Each has a twin in plain ops, beside its optimizer in optim/.
#pragma once

#include <cmath>
#include <cstdint>
#include <variant>

#include "halfstep/kernels/shared/step_status.h"

namespace halfstep::kernels {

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
